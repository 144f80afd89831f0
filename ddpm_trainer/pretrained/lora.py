"""Low-rank adapters (Hu et al., 2021, arXiv 2106.09685), through peft."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from ddpm_trainer.config.fine_tuning import CLIP_PROJECTIONS, LoraOptions
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.base import PipelineBackbone, adapted_layers

_ATTENTION_PROJECTIONS = (
    *("to_q", "to_k", "to_v", "to_out.0"),  # diffusers
    *CLIP_PROJECTIONS,
    *("qkv", "attention.query", "attention.key", "attention.value", "project"),  # our own networks
)


def add_lora(model: DiffusionModel, spec: LoraOptions) -> None:
    """Add adapters to each of the model's parameter groups, and freeze everything else."""
    peft = import_extra("peft", "pretrained")
    model.requires_grad_(requires_grad=False)
    family = model.backbone.family if isinstance(model.backbone, PipelineBackbone) else None
    in_blocks = family.block_layers() if family and not spec.lora_targets else None
    unused = set(spec.lora_targets or ())
    for name, module in model.groups().items():
        targets = in_blocks or _paths_in(module, spec.lora_targets or _ATTENTION_PROJECTIONS, group=name)
        unused = {ending for ending in unused if not any(_ends_in(path, ending) for path in targets)}
        # As a pattern, since peft takes a list's entries for endings, and one path may be the end of another.
        config = peft.LoraConfig(
            r=spec.lora_rank, lora_alpha=spec.lora_alpha, target_modules="|".join(map(re.escape, targets))
        )
        peft.inject_adapter_in_model(config, module)
        for layer in adapted_layers(module).values():  # peft gives them their layer's dtype, which may be half
            layer.lora_A.float()
            layer.lora_B.float()
    for module in family.unused_modules() if family else ():
        module.requires_grad_(requires_grad=False)
    if unused:
        raise TrainerError(f"No linear or convolutional layer's name ends in {min(unused)}, from --lora-targets.")


def _ends_in(path: str, ending: str) -> bool:
    return f".{path}".endswith(f".{ending}")


def _paths_in(module: nn.Module, endings: Sequence[str], group: str) -> list[str]:
    """Return the paths of the layers whose names end so, of which there must be one."""
    paths = [path for path, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    targets = [path for path in paths if any(_ends_in(path, ending) for ending in endings)]
    if not targets:
        listed = ", ".join(sorted(set(map(ending_of, paths))))
        raise TrainerError(f"No layer of the group {group!r} matches --lora-targets. Its layers end in {listed}.")
    return targets


def merge_lora(model: DiffusionModel) -> DiffusionModel:
    """Fold any adapters into the weights, and return a plain model under plain names. `model` is used up."""
    if model.spec.lora is None:
        return model
    adapted_layer = import_extra("peft.tuners.lora", "pretrained").LoraLayer
    module: Any
    for module in list(model.modules()):
        for name, layer in list(module.named_children()):
            if isinstance(layer, adapted_layer):
                layer.float().merge()
                setattr(module, name, layer.get_base_layer())
        vars(module).pop("peft_config", None)
    for module in model.groups().values():
        module.requires_grad_()
    return model.with_spec(model.spec.but(lora_rank=None))


def ending_of(path: str) -> str:
    """Return the last word of a layer's path, with any number after it, as in to_out.0."""
    return re.findall(r"\w+(?:\.\d+)?", path)[-1]
