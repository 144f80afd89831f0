"""A model from a run, a checkpoint, an export or a diffusers pipeline."""

import hashlib
import json
import os
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ddpm_trainer.building import build_model, needs_base
from ddpm_trainer.checkpoints import load_weights, weights_of
from ddpm_trainer.config_files import refuse_newer
from ddpm_trainer.console import warn
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.model import DiffusionModel
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.pretrained.pipelines import load_pipeline
from ddpm_trainer.run_folder import open_checkpoint
from ddpm_trainer.settings import Values

EXPORT_NAME, METADATA_KEY = "model.safetensors", "ddpm_trainer"


def load(source: str | os.PathLike[str], *, ema: bool = True, device: str | torch.device = "cpu") -> DiffusionModel:
    """A model to call `sample` on. `ema=False` takes a checkpoint's live weights in place of their average."""
    with torch.random.fork_rng(devices=[]):  # building a network draws weights
        model, _ = open_model(os.fspath(source), ema)
    return model.to(device).eval()


def is_hub_name(source: str) -> bool:
    """owner/name, unless there is a folder called owner: then it is a path, if perhaps a misspelt one."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not Path(source).parent.exists()


def open_model(source: str, ema: bool = True) -> tuple[DiffusionModel, str]:
    """Also returns where to find the same weights again: for a run, the file that is its newest now."""
    path = Path(source).expanduser().absolute()
    if is_hub_name(source) and not source.startswith("results/") and not source.endswith((".pt", ".safetensors")):
        return load_pipeline(source), source
    if (path / "model_index.json").exists():
        return load_pipeline(str(path)), str(path)
    path = path / EXPORT_NAME if (path / EXPORT_NAME).exists() else path
    if path.suffix == ".safetensors":
        settings, weights = _read_export(path)
    else:
        path, checkpoint, warnings = open_checkpoint(path)
        for warning in warnings:
            warn(warning)
        settings, weights = checkpoint.get("settings", {}), weights_of(checkpoint, ema)
    if "objective" not in settings:
        raise TrainerError(f"{path} is of a module of your own, so only your code can build it. See docs/library.md.")
    model = build_model(settings, open_base(settings["base"], settings) if needs_base(settings) else None)
    load_weights(model, weights, path)
    return model, str(path)


def open_base(source: str, tuned: Values | None = None) -> DiffusionModel:
    """A model to build on, with any adapter merged. If it is the base of `tuned`, it must be the same as it was."""
    try:
        model, place = open_model(source)
    except TrainerError as error:
        if tuned is None:
            raise
        raise TrainerError(f"This run needs its base model; if that has moved, train with --from. {error}") from error
    merge_lora(model)
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().contiguous().numpy().data)
    model.settings |= {"base": place, "base_fingerprint": digest.hexdigest()[:32]}
    if tuned and tuned["base_fingerprint"] != model.settings["base_fingerprint"]:
        raise TrainerError(f"The base model at {place} is no longer the one that this run was trained on.")
    return model


def _read_export(path: Path) -> tuple[Values, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[METADATA_KEY])
            refuse_newer(description["format_version"], path)
            return description["settings"], {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except KeyError:
        raise TrainerError(
            f"{path} was not written by `ddpm-trainer export`. Give a pipeline's whole folder."
        ) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise TrainerError(f"Cannot read {path}: {first_line(error)}.") from error
