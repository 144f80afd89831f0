"""A model from a run, a checkpoint, an export or a diffusers pipeline."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ddpm_trainer.config.section import Values
from ddpm_trainer.config.toml import read_toml, refuse_newer
from ddpm_trainer.core.console import warn
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.core.randomness import keeping_globals
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.pretrained.pipelines import load_pipeline
from ddpm_trainer.storage.checkpoints import Checkpoint, load_weights, weights_of
from ddpm_trainer.storage.run_folder import RunFolder, open_checkpoint
from ddpm_trainer.weights.build import build_model, needs_base

EXPORT_NAME, METADATA_KEY = "model.safetensors", "ddpm_trainer"


class Opened(NamedTuple):
    model: DiffusionModel
    place: str
    """Where to find the same weights again: for a run, the file that is its newest now."""
    checkpoint: Checkpoint | None = None


def load(source: str | os.PathLike[str], *, ema: bool = True, device: str | torch.device = "cpu") -> DiffusionModel:
    """A model to call `sample` on. `ema=False` takes a checkpoint's live weights in place of their average."""
    with keeping_globals():  # building a network draws weights
        model = open_model(os.fspath(source), ema).model
    return model.to(device).eval()


def open_model(source: str, ema: bool = True) -> Opened:
    path, checkpoint = Path(source).expanduser().absolute(), None
    if is_hub_model(source):
        return Opened(load_pipeline(source), source)
    if (path / "model_index.json").exists():
        return Opened(load_pipeline(str(path)), str(path))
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
    base = find_base(settings, path) if needs_base(settings) else None
    model = build_model(settings | ({"base": base.settings["base"]} if base else {}), base)
    load_weights(model, weights, path)
    return Opened(model, str(path), checkpoint)


def open_base(source: str) -> DiffusionModel:
    """A model to build on, with any adapter merged, and with its place and fingerprint in its settings."""
    model, place, _ = open_model(source)
    merge_lora(model)
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().contiguous().numpy().data)
    model.settings |= {"base": place, "base_fingerprint": digest.hexdigest()[:32]}
    return model


def find_base(tuned: Values, checkpoint: Path) -> DiffusionModel:
    """The base of a fine-tune: the folder's own copy, or where its config or the checkpoint last saw it."""
    folder, places = RunFolder(checkpoint.absolute().parent), []
    if checkpoint.name != folder.base.name:  # that copy may be a fine-tune too, but is not its own base
        places += [str(folder.base)] if folder.base.exists() else []
        with suppress(TrainerError, KeyError):
            places.append(read_toml(folder.config)["base"])
    places = [place for place in places if place != str(checkpoint.absolute())]
    for place in dict.fromkeys([*places, tuned["base"]]):
        try:
            base = open_base(place)
        except TrainerError as error:
            fault = f"This run needs its base model; if that has moved, launch train with its new --from. {error}"
            continue
        if base.settings["base_fingerprint"] == tuned["base_fingerprint"]:
            return base
        fault = f"The base model at {place} is no longer the one that this run was trained on."
    raise TrainerError(fault)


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
