"""Checkpoints from denoising-diffusion-pytorch's Trainer, which have our five main keys and no others of ours."""

import re
from dataclasses import asdict
from pathlib import Path

from torch import nn

from ddpm_trainer.storage.checkpoints import Checkpoint, RunMetadata

_THEIR_EMA_DECAY = 0.995  # their default; the file does not say


def adopt(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Return their checkpoint with settings and metadata. Their Adam is AdamW without decay, at a constant rate."""
    group = checkpoint["opt"]["param_groups"][0]
    settings = {
        "optimizer": "adamw",
        "betas": list(group["betas"]),
        "lr": group["lr"],
        "lr_schedule": "constant",
        "warmup_steps": 0,
        "ema_decay": _THEIR_EMA_DECAY,
    }
    numbered = re.fullmatch(r"model-([0-9]+)\.pt", path.name)
    milestone = int(numbered[1]) if numbered else 0
    metadata = RunMetadata(milestone=milestone, first_own_milestone=milestone + 1)
    return checkpoint | {"settings": settings, "run": asdict(metadata), "health": {}, "images": {}}


def drop_frozen(checkpoint: Checkpoint, model: nn.Module, optimized: int) -> None:
    """Take the frozen parameters out of their optimizer's list, if ours holds fewer (`optimized`) than the model."""
    group = checkpoint["opt"]["param_groups"][0]
    parameters = list(model.parameters())
    if len(group["params"]) == len(parameters) != optimized:
        pairs = zip(group["params"], parameters, strict=True)
        group["params"] = [index for index, parameter in pairs if parameter.requires_grad]
