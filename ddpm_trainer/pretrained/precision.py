"""The precision in which a base's frozen weights are kept, and their way from the disk to the device."""

import torch
from torch import nn

from ddpm_trainer.config.fine_tuning import BasePrecision
from ddpm_trainer.core.devices import is_ampere_or_later
from ddpm_trainer.errors import import_extra
from ddpm_trainer.pretrained.families.base import linear_layers_in_blocks

DTYPES: dict[BasePrecision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def precision_for(device: torch.device, mixed_precision: str | None = None) -> BasePrecision:
    """Return the precision that suits a text-to-image model's frozen weights on a device, under any that is named."""
    if device.type != "cuda" or mixed_precision == "no":
        return "fp32"  # most CPUs only emulate the others
    if mixed_precision:
        return "fp16" if mixed_precision == "fp16" else "bf16"
    return "bf16" if is_ampere_or_later(device) else "fp16"


def cast(module: nn.Module, frozen: torch.dtype, trained: torch.dtype, device: torch.device | None = None) -> None:
    """Put the weights in these precisions, and on any device. One at a time, so that the host holds no copy."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(device, trained if parameter.requires_grad else frozen)


def quantize(denoiser: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Put the frozen linear layers of a denoiser's blocks on the device in 4 bits, to compute in `dtype`.

    That is QLoRA's NF4 (Dettmers et al., 2023, arXiv 2305.14314). The few layers outside the blocks stay as they are.
    """
    bitsandbytes = import_extra("bitsandbytes", "quantize")
    for path, layer in linear_layers_in_blocks(denoiser).items():
        if type(layer) is not nn.Linear or "lora_" in path:  # it is quantized already, or is an adapter's
            continue
        has_bias = layer.bias is not None
        small = bitsandbytes.nn.Linear4bit(layer.in_features, layer.out_features, has_bias, dtype, device="meta")
        small.weight = bitsandbytes.nn.Params4bit(layer.weight.data.to(dtype), quant_type="nf4", module=small)
        small.bias = layer.bias
        small.support_avx512bf16_for_cpu = False  # which would repack the weights to sample, and change later steps
        denoiser.set_submodule(path, small.to(device))  # it is quantized as it arrives
