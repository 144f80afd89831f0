"""Checkpoints from denoising-diffusion-pytorch's Trainer, which have our five main keys and no others of ours."""

import re
from dataclasses import asdict
from pathlib import Path

from torch import nn

from ddpm_trainer.storage.checkpoints import Checkpoint
from ddpm_trainer.training.state import RunMetadata

_THEIR_EMA_DECAY = 0.995  # their default; the file does not say


def is_foreign(checkpoint: Checkpoint) -> bool:
    return "format_version" not in checkpoint


def adopt(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Add the settings and the record. Their Adam is AdamW without decay, at a constant rate."""
    group = checkpoint["opt"]["param_groups"][0]
    number = int(match[1]) if (match := re.fullmatch(r"model-([0-9]+)\.pt", path.name)) else 0
    settings = {
        "optimizer": "adamw",
        "betas": list(group["betas"]),
        "lr": group["lr"],
        "lr_schedule": "constant",
        "warmup_steps": 0,
        "ema_decay": _THEIR_EMA_DECAY,
    }
    return checkpoint | {
        "settings": settings,
        "run": asdict(RunMetadata(milestone=number, first_own_milestone=number + 1)),
    }


def drop_frozen(checkpoint: Checkpoint, model: nn.Module, optimized: int) -> None:
    """Their optimizer lists frozen parameters too."""
    group, parameters = checkpoint["opt"]["param_groups"][0], list(model.parameters())
    if len(group["params"]) == len(parameters) != optimized:
        group["params"] = [index for index, each in zip(group["params"], parameters, strict=True) if each.requires_grad]
