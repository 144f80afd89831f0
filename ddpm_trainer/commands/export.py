"""`ddpm-trainer export`: a run's weights for other tools, with a card that is true of them."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ddpm_trainer.commands.export_checks import Checked, open_checked
from ddpm_trainer.config.commands import WeightOptions
from ddpm_trainer.config.export import CardOptions, ExportOptions
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.console import ProgressBar, say
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.images import from_pixels, to_grid
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import is_watched
from ddpm_trainer.export.card import Card, write_card
from ddpm_trainer.export.formats import (
    FORMATS_WITH_OUR_SAMPLERS,
    TRACED_FORMATS,
    appearing_whole,
    ready_to_write,
    refuse_a_used_folder,
    write_model,
)
from ddpm_trainer.export.web_page import PAGE_NAME, write_page
from ddpm_trainer.export.web_runtime import fetch_runtime
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import Model, SampleRequest, sample_batch, sample_grid
from ddpm_trainer.pretrained.pipelines import ready_to_sample
from ddpm_trainer.storage.checkpoints import MissingCheckpoint, despite_pruning
from ddpm_trainer.storage.layout import RunFolder, step_of
from ddpm_trainer.storage.summary import Summary, summarise
from ddpm_trainer.weights.load import LoadedModel

_PICTURES = 25
_PICTURES_FROM_A_PIPELINE = 4


def export_run(flags: Layer, out: Path) -> None:
    """Write the chosen weights and their card."""
    options, weights = flags.section(ExportOptions), flags.section(WeightOptions)
    sampling, about = flags.section(SamplingOptions), flags.section(CardOptions)
    kind = options.format
    if (keys := sampling.given_keys()) and kind not in FORMATS_WITH_OUR_SAMPLERS:
        raise TrainerError(f"--format {kind} holds none of our samplers, so {flag(keys[0])} does not apply.")
    flags.refuse_meaningless(flags, (ExportOptions,))
    refuse_a_used_folder(out)
    runtime = fetch_runtime(options.runtime_from) if options.offline or options.runtime_from else {}
    checked, training = despite_pruning(lambda: _open(flags))

    with appearing_whole(out.resolve()) as folder:
        model = ready_to_write(checked.opened.model, kind)
        card = Card(about, _provenance(checked.opened, weights), training, checked.note)
        if kind in TRACED_FORMATS:
            say("Tracing the model for ONNX, which can take a few minutes for a large one.")
        if kind == "web":
            write_page(model, card, runtime, folder)
        snippet = "" if kind == "web" else write_model(model, kind, folder)
        if kind != "safetensors" and model.spec.lora:  # only our own sampler can switch an adapter off
            model = model.with_spec(model.spec.but(domain_guidance=1.0))
        is_as_in_grids = (
            weights.is_tracked_ema and not keys and model.spec.sampling == checked.opened.model.spec.sampling
        )
        picture = _picture(model, checked, training if is_as_in_grids else None, pictures=about.pictures)
        write_card(replace(card, picture=picture), model.spec, kind, snippet, folder)
    upload = shlex.join(["hf", "upload", "OWNER/NAME", str(options.out)])
    if kind == "web":
        say(f"Open {out / PAGE_NAME} in a browser. To share it as a Hugging Face Space: {upload} --repo-type space")
    else:
        say(f"Wrote {options.out}; its README.md shows how to load it. To share it on the Hugging Face Hub: {upload}")


def _open(flags: Layer) -> tuple[Checked, Summary | None]:
    """Return the model, and the summary of any checkpoint without what was measured on other weights."""
    checked, weights = open_checked(flags), flags.section(WeightOptions)
    if checked.opened.checkpoint is None:
        return checked, None
    summary = summarise(Path(checked.opened.location))
    if summary.step != checked.opened.checkpoint["step"]:
        raise MissingCheckpoint(f"{summary.path} was replaced while it was being checked. Name a milestone.")
    scored = [summary.scores.get(key) for key in ("weights", "ema_length", "autoguidance")]
    return checked, replace(
        summary,
        held_out=summary.held_out if weights.is_tracked_ema else {},
        scores=summary.scores if scored == [weights.weights, weights.ema_length, 1] else {},
    )


def _provenance(opened: LoadedModel, weights: WeightOptions) -> str:
    if opened.checkpoint is None:
        is_public = is_hub_model(opened.location)
        return (
            f"These are the weights of {opened.location}."
            if is_public
            else "These are the weights of a model that was already trained."
        )
    kind = "averaged (EMA)" if weights.weights == "ema" else "live"
    length = f", at an EMA length of {weights.ema_length:g}" if weights.ema_length else ""
    return f"These are the {kind} weights of step {opened.checkpoint['step']:,}{length}."


def _picture(
    model: DiffusionModel, checked: Checked, training: Summary | None, *, pictures: bool | None
) -> Image.Image | None:
    """Return the card's picture. `training` is given if its grid is of these weights and this sampler."""
    if pictures is False:
        return None
    conditioning = model.spec.conditioning
    if not pictures and checked.new_samples is not None and len(checked.new_samples):
        return to_grid(from_pixels(checked.new_samples[:_PICTURES]))
    if not pictures and checked.note.share != 0 and (checked.note.share or is_watched(model.spec)):
        say("The card has no picture, since it might show a training image. --pictures puts one in.")
        return None
    if not pictures and conditioning.inputs:
        say("The card has no picture, since this model's grids show real images. --pictures puts one in.")
        return None
    if not pictures and (text := conditioning.text) and not text.preview_prompts:
        # A fine-tune draws a training caption's own picture, or nearly.
        return _sample_pictures(model.with_spec(model.spec.but(preview_prompts=text.public_prompts or [""])))
    return (_grid_of(training) if training else None) or _sample_pictures(model)


def _grid_of(training: Summary) -> Image.Image | None:
    """Return the grid that training sampled from this checkpoint, if it is there."""
    assert training.saved is not None
    path = RunFolder(training.path.parent).grid(training.saved.run.get("milestone", 0))
    with suppress(OSError), Image.open(path, formats=["PNG"]) as grid:
        return grid.copy() if step_of(grid) == training.step else None
    return None


def _sample_pictures(model: DiffusionModel) -> Image.Image | None:
    """Return a new grid, unless the model needs inputs, which only its data has."""
    if model.spec.conditioning.inputs:
        return None
    say("Sampling the card's pictures; --no-pictures leaves them out.")
    model = ready_to_sample(model, Distributed(LaunchOptions().timeout).device, model.spec.conditioning.previews())
    count = _PICTURES_FROM_A_PIPELINE if model.spec.is_pipeline else _PICTURES
    return sample_grid(model, count, seed=0, examples=(), draw=_sample_with_progress)


def _sample_with_progress(model: Model, request: SampleRequest) -> Tensor:
    batches = []
    with ProgressBar("sampling", request.count, "image") as bar:
        for indices in request.batches():
            batches.append(sample_batch(model, request, indices)[-1])
            bar.advance(len(batches[-1]))
    return torch.cat(batches)
