"""Low-rank adapters (Hu et al., 2021, arXiv 2106.09685), through peft."""

import re
from typing import Any

from torch import nn

from ddpm_trainer.config.fine_tuning import FineTuningSettings
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel

_ATTENTION = [
    *("to_q", "to_k", "to_v", "to_out.0"),  # diffusers
    *("q_proj", "k_proj", "v_proj", "out_proj"),  # CLIP
    *("qkv", "attention.query", "attention.key", "attention.value", "project"),  # our own networks
]


def add_lora(model: DiffusionModel, settings: FineTuningSettings) -> None:
    """Freezes everything else."""
    peft = import_extra("peft", "pretrained")
    model.requires_grad_(False)
    unused = set(settings.lora_targets or ())
    for name, part in model.named_parts():
        layers = [f".{path}" for path, layer in part.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        targets = [
            end for end in settings.lora_targets or _ATTENTION if any(each.endswith(f".{end}") for each in layers)
        ]
        if not targets:
            examples = ", ".join(sorted({re.findall(r"\w+(?:\.\d+)?", each)[-1] for each in layers}))
            raise TrainerError(f"No layer of the group {name!r} matches --lora-targets. Its layers end in {examples}.")
        unused -= set(targets)
        config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)
        peft.inject_adapter_in_model(config, part)
    if unused:
        raise TrainerError(f"No linear or convolutional layer's name ends in {min(unused)}, from --lora-targets.")


def merge_lora(model: DiffusionModel) -> None:
    """Fold any adapters into the weights, which leaves a plain model under plain names."""
    if "lora_rank" not in model.settings:
        return
    adapted = import_extra("peft.tuners.lora", "pretrained").LoraLayer
    module: Any
    for module in list(model.modules()):
        for name, layer in list(module.named_children()):
            if isinstance(layer, adapted):
                layer.merge()
                setattr(module, name, layer.get_base_layer())
        vars(module).pop("peft_config", None)
    model.settings = {key: value for key, value in model.settings.items() if not key.startswith("lora_")}
    if "network" in model.settings:
        model.saves_frozen_weights = True
    for _, part in model.named_parts():
        part.requires_grad_(True)
