"""What every job with a diffusion model has: its losses, its first guess, its validation and its callbacks."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.recipe import RecipeOptions
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.scores import FeatureOptions, MilestoneScoreOptions
from ddpm_trainer.config.section import without
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.stream import FixedBatches
from ddpm_trainer.evaluation.copies import Originals, is_watched
from ddpm_trainer.jobs.callbacks import KeepGuide, MilestoneScores, RealImages, SampleWatch
from ddpm_trainer.jobs.data import MOST_VALIDATED
from ddpm_trainer.jobs.first_guess import fit_hidden_classes, prepare_first_guess
from ddpm_trainer.jobs.overfitting import WarpRegulator
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import sample_grid
from ddpm_trainer.training.callbacks.base import Callback
from ddpm_trainer.training.callbacks.standard import SampleGrids
from ddpm_trainer.training.preparation import Job
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights.build import add_perceptual_losses
from ddpm_trainer.weights.head_start import take_head_start
from ddpm_trainer.weights.load import Base
from ddpm_trainer.weights.loss_network import open_loss_network

_VALIDATION_BATCH = 16
_VALIDATION_BATCH_FOR_SMALL_IMAGES = 64
_SMALL_SIDE = 32

_SHOWN_IF_ON = {
    "dropout": "dropout",
    "augment": "augment",
    "feature_loss": "feature loss",
    "critic_loss": "critic",
    "repa_loss": "REPA",
    "hidden_classes": "hidden classes",
}


def diffusion_job(context: RunContext, model: DiffusionModel, dataset: Dataset, base: Base | None) -> Job:
    """Return the job of a composed model, and say what that is. A resumed run's weights are loaded later."""
    options, distributed, spec = context.options, context.distributed, model.spec
    seed, originals = options.section(ScheduleOptions).seed, Originals(dataset.training)
    if spec.perceptual:
        features, _ = open_loss_network(spec.perceptual)
        model = add_perceptual_losses(model, features.to(distributed.device), seed)
    distributed.say(_describe(spec))
    if context.start.resume is None:
        if spec.network.head_start and base is None:
            take_head_start(model)
        prepare_first_guess(model, dataset, originals, base.model.spec if base else None, distributed)
    model = model.to(distributed.device)
    if context.start.resume is None:
        fit_hidden_classes(model, dataset)

    settings = options.section(RecipeOptions).stored() | dataset.spec.stored()
    settings |= without(spec.settings.flat, *settings)  # both know the images' form
    settings |= options.section(MilestoneScoreOptions).stored() | options.section(FeatureOptions).stored()
    at_once = _VALIDATION_BATCH if spec.diffused.side > _SMALL_SIDE else _VALIDATION_BATCH_FOR_SMALL_IMAGES
    job = Job(
        context,
        model,
        dataset.stream,
        Layer(settings),
        groups={name: list(module.parameters()) for name, module in model.groups().items()},
        auxiliaries=spec.perceptual.auxiliary_rates if spec.perceptual else {},
        validation=FixedBatches(dataset.held_out, MOST_VALIDATED, at_once, seed) if dataset.held_out else None,
        callbacks=_callbacks(context, model, dataset, originals),
        base_checkpoint=_base_to_copy(context, spec, base),
        images=dataset.manifest.entries,
        held_out=dataset.held_out_fingerprint,
    )
    if spec.conditioning.augment != "auto":
        return job
    regulator = WarpRegulator(model, dataset, distributed)
    return replace(job, adapt=regulator.before_step, callbacks=[*job.callbacks, regulator])


def _describe(spec: ModelSpec) -> str:
    phrases = []
    if spec.kind == "network":
        phrases.append(f"{spec.network.network} {','.join(map(str, spec.network.widths))}")
    if spec.autoencoder and not spec.is_pipeline:
        phrases.append("in latents of {2}x{1}x{0}".format(*spec.diffused.shape))
    if spec.base:
        phrases.append(f"from {spec.base.base}")
    elif spec.network.head_start:
        phrases.append("from the head start")
    if spec.lora:
        phrases.append(f"LoRA of rank {spec.lora.lora_rank}")
    phrases.append(f"objective {spec.objective.objective}")
    shown = {name: value for key, name in _SHOWN_IF_ON.items() if (value := spec.settings.flat.get(key))}
    phrases += [f"{name} {value if value == 'auto' else format(value, 'g')}" for name, value in shown.items()]
    after = " after the mixture's" if spec.sampling.mixture_steps else ""
    phrases.append(f"sampled by {spec.sampling.sampler} in {spec.sampling.sample_steps} step(s){after}")
    return f"Model: {', '.join(phrases)}"


def _base_to_copy(context: RunContext, spec: ModelSpec, base: Base | None) -> Path | None:
    """Return the base's checkpoint, if the run cannot do without it and is new to its folder.

    Where it is now, it may be pruned or overwritten.
    """
    resume = context.start.resume
    is_new_here = resume is None or resume.imported
    if base and spec.required_base and is_new_here and base.spec.base.endswith(".pt"):
        return Path(base.spec.base)
    return None


def _callbacks(context: RunContext, model: DiffusionModel, dataset: Dataset, originals: Originals) -> list[Callback]:
    callbacks: list[Callback] = [SampleGrids(partial(_sample_grid, model, dataset)), KeepGuide()]
    callbacks.append(RealImages(dataset.training))
    options = context.options
    cache_dir = options.section(ReadingOptions).cache_dir
    if is_watched(model.spec):
        callbacks.append(SampleWatch(model, dataset, originals, cache_dir))
    if count := options.section(MilestoneScoreOptions).score_samples:
        features, cache = options.section(FeatureOptions).features, Path(cache_dir or default_cache_dir())
        # Only the main process scores, so only it loads the features' network. If that fails, all processes do.
        context.distributed.on_main(lambda: callbacks.append(MilestoneScores(count, features, model, dataset, cache)))
    return callbacks


def _sample_grid(model: DiffusionModel, dataset: Dataset, count: int, seed: int) -> Image.Image:
    return sample_grid(model, count, seed, examples=FixedBatches(dataset.held_out or dataset.training, count))
