"""Where a pipeline's frozen weights are kept, and in what precision."""

import torch

from ddpm_trainer.config.fine_tuning import BasePrecision
from ddpm_trainer.core.devices import is_ampere_or_later
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.base import Family, PipelineBackbone

DTYPES: dict[BasePrecision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def precision_for(device: torch.device, mixed_precision: str | None = None) -> BasePrecision:
    """Return the precision that suits Stable Diffusion's frozen weights on a device, under any that the user named."""
    if device.type != "cuda" or mixed_precision == "no":
        return "fp32"  # most CPUs only emulate the others
    if mixed_precision:
        return "fp16" if mixed_precision == "fp16" else "bf16"
    return "bf16" if is_ampere_or_later(device) else "fp16"


def set_precision(family: Family, precision: BasePrecision) -> None:
    """Put the frozen weights of the denoiser and the text encoders in this precision, and the others in fp32.

    The autoencoder is always in fp32, since SDXL's overflows in fp16.
    """
    for module in (family.pipeline.unet, *family.text_encoders.values()):
        for parameter in module.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else DTYPES[precision])


def ready_to_sample(model: DiffusionModel, device: torch.device | str) -> DiffusionModel:
    """Return a loaded model on the device. Stable Diffusion gets the precision that suits it there."""
    if isinstance(model.backbone, PipelineBackbone) and (family := model.backbone.family).text_encoders:
        dtype = DTYPES[precision_for(torch.device(device))]
        for module in (family.pipeline.unet, *family.text_encoders.values()):
            module.to(dtype)
    return model.to(device)
