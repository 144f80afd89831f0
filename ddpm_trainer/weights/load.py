"""Loading a model from a run, a checkpoint, an export or a diffusers pipeline."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from ddpm_trainer.config.fine_tuning import BaseSpec
from ddpm_trainer.config.model import describes_a_model, required_base, resolve_model
from ddpm_trainer.core.console import warn
from ddpm_trainer.core.locations import is_hub_model, split_revision
from ddpm_trainer.core.randomness import keeping_globals
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.perceptual import without_auxiliaries
from ddpm_trainer.pretrained.families.base import PipelineBackbone
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.pretrained.pipelines import load_pipeline
from ddpm_trainer.pretrained.placement import ready_to_sample
from ddpm_trainer.pretrained.single_file import read_header
from ddpm_trainer.storage.checkpoints import Checkpoint, load_weights, settings_of, weights_of
from ddpm_trainer.storage.exports import EXPORT_NAME, read_export
from ddpm_trainer.storage.hub import download_export
from ddpm_trainer.storage.run_folder import RunFolder, open_checkpoint
from ddpm_trainer.weights.build import build_model

PIPELINE_INDEX = "model_index.json"

_EXPORT_MARK = "ddpm_trainer"  # in the metadata of our own .safetensors files
_FINGERPRINT_DIGITS = 32


class LoadedModel(NamedTuple):
    """A model, and where it came from."""

    model: DiffusionModel
    location: str
    """Where to find the same weights again. For a run folder, this is the checkpoint that is its newest now."""
    checkpoint: Checkpoint | None = None


class Base(NamedTuple):
    """A model to fine-tune, with any adapter of its own merged."""

    model: DiffusionModel
    spec: BaseSpec


def load(source: str | os.PathLike[str], *, ema: bool = True, device: str | torch.device = "cpu") -> DiffusionModel:
    """Return a model to call `sample` on. `ema=False` takes a checkpoint's live weights in place of their EMA."""
    with keeping_globals():  # building a network draws weights
        return ready_to_sample(open_model(os.fspath(source), ema=ema).model, device)


def open_model(source: str, *, ema: bool = True, config: str | None = None) -> LoadedModel:
    """Return the model at a source, on the CPU and in evaluation mode. `config` is --base-config."""
    path = Path(source).expanduser().absolute()
    if path.suffix == ".ckpt" and path.is_file():
        raise TrainerError(f"{path} is a pickle, which can run code as it loads. Use the model's .safetensors file.")
    if is_hub_model(source) and (downloaded := download_export(*split_revision(source))):
        source, path = str(downloaded), downloaded
    is_single_file = path.suffix == ".safetensors" and _EXPORT_MARK not in read_header(path).metadata
    if is_single_file or is_hub_model(source) or (path / PIPELINE_INDEX).exists():
        model = load_pipeline(source if is_hub_model(source) else str(path), config)
        assert isinstance(model.backbone, PipelineBackbone)
        return LoadedModel(model, model.backbone.family.source)
    if (path / EXPORT_NAME).exists():
        path /= EXPORT_NAME

    checkpoint = None
    if path.suffix == ".safetensors":
        settings, weights = read_export(path)
    else:
        (path, checkpoint), warnings = open_checkpoint(path)
        for warning in warnings:
            warn(warning)
        settings, weights = settings_of(checkpoint), without_auxiliaries(weights_of(checkpoint, ema=ema))
    if not describes_a_model(settings):
        raise TrainerError(
            f"{path} is of a network or a module of your own, so only your code can build it. "
            "For a run of Diffusion, call load(RUN, network=YourNetwork())."
        )

    if required := required_base(settings):
        base = find_base(required, path)
        model = build_model(resolve_model(settings, base.model.spec).with_base_at(base.spec.location), base.model)
    else:
        model = build_model(resolve_model(settings, base=None))
    load_weights(model, weights, path)
    return LoadedModel(model.eval(), str(path), checkpoint)


def open_base(source: str, config: str | None = None) -> Base:
    """Return the model at a source as a base, with a fingerprint of its weights."""
    opened = open_model(source, config=config)
    model = merge_lora(opened.model)
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().contiguous().numpy().data)
    schedule = model.backbone.family.schedule_hash if isinstance(model.backbone, PipelineBackbone) else None
    return Base(model, BaseSpec(source, opened.location, digest.hexdigest()[:_FINGERPRINT_DIGITS], schedule, config))


def find_base(wanted: BaseSpec, checkpoint: Path) -> Base:
    """Return the base of the fine-tune in a checkpoint or an export, from the first place that still has it."""
    for location in _places_of_base(wanted, checkpoint.absolute()):
        try:
            base = open_base(location, wanted.config)
        except TrainerError as error:
            fault = f"This run needs its base model; if that has moved, launch train with its new --from. {error}"
            continue
        if base.spec.fingerprint == wanted.fingerprint:
            refuse_another_schedule(wanted, base.spec)
            return base
        fault = f"The base model at {location} is no longer the one that this run was trained on."
    raise TrainerError(fault)


def refuse_another_schedule(wanted: BaseSpec, found: BaseSpec) -> None:
    """Raise if a base has the weights that a run was trained on, but its configs now give another noise schedule."""
    if wanted.schedule and found.fingerprint == wanted.fingerprint and found.schedule != wanted.schedule:
        raise TrainerError(
            f"The noise schedule or prediction type of {found.location} is no longer the one that this run was "
            "trained with. Restore its scheduler_config.json, or start a new run with another --out."
        )


def _places_of_base(wanted: BaseSpec, checkpoint: Path) -> list[str]:
    """Return the folder's own copy, and then where its config and the checkpoint last saw the base."""
    folder = RunFolder(checkpoint.parent)
    places = []
    if checkpoint != folder.base:  # that copy may be a fine-tune too, but is not its own base
        if folder.base.exists():
            places.append(str(folder.base))
        with suppress(TrainerError):
            places.append(folder.base_in_config())
    elsewhere = [place for place in places if place and place != str(checkpoint)]
    return list(dict.fromkeys([*elsewhere, wanted.location]))
