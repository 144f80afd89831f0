"""`ddpm-trainer train`: read the data, build the model, and hand both to `Trainer` as a user's program would."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import nn

from ddpm_trainer.commands.callbacks import KeepGuide, MilestoneScores
from ddpm_trainer.commands.first_guess import fit_mixture, fit_regression
from ddpm_trainer.commands.fitting import fit_to_device
from ddpm_trainer.commands.latents import find_autoencoder
from ddpm_trainer.commands.model_choice import resolve_spec
from ddpm_trainer.commands.real_images import RealImages
from ddpm_trainer.commands.run_folder import choose_run_folder
from ddpm_trainer.commands.text_to_image import compute_once, settle_options, text_to_image_family
from ddpm_trainer.commands.training_data import open_data, with_images_of
from ddpm_trainer.commands.watches import SampleWatch
from ddpm_trainer.config.autoencoder import AutoencoderOptions
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.defaults import (
    DataFacts,
    loop_defaults,
    outgrown_widths,
    planned_examples,
    validation_batch_size,
)
from ddpm_trainer.config.evaluation import resolve_scoring
from ddpm_trainer.config.fine_tuning import FineTuningOptions
from ddpm_trainer.config.inheritance import inherit, must_be_stretched, with_base
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.model import ModelSpec, describes_a_model, required_base
from ddpm_trainer.config.networks import MixtureSpec, NetworkSpec
from ddpm_trainer.config.photographs import COST_OF_AN_EXAMPLE
from ddpm_trainer.config.run import JobSpec
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.core.batch import Batch, Stream
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.captioned import CaptionedBatches
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.stream import FixedBatches
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.evaluation.copying import is_watched
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.input_residual import InputResidual
from ddpm_trainer.models.sampling import sample_grid
from ddpm_trainer.training.callbacks.base import Callback
from ddpm_trainer.training.callbacks.grids import SampleGrids
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.training.trainer import Hook, Trainer
from ddpm_trainer.weights.build import add_perceptual_loss, build_model
from ddpm_trainer.weights.load import Base, find_base, open_base, refuse_another_schedule
from ddpm_trainer.weights.loss_network import open_loss_network
from ddpm_trainer.weights.places import Whereabouts

_MOST_VALIDATED = 256

_LARGEST_QUICK_SIDE = 64
_FEWEST_EXAMPLES_AT_A_LARGE_SIZE = 50_000  # with fewer, a run at 64 x 64 does as well even when it is enlarged


class Job(NamedTuple):
    """What `Trainer` is given, to train a diffusion model on our data."""

    model: DiffusionModel
    stream: Stream
    context: RunContext
    groups: dict[str, list[nn.Parameter]]
    validation: Iterable[Batch] | None
    callbacks: list[Callback]


def build_trainer(request: Layers, hooks: Iterable[Hook] = ()) -> Trainer:
    """Return the trainer of a launch, with its data and its model. Nothing is written but the data's cache."""
    context = RunContext.open(choose_run_folder(request), request)
    _refuse_a_users_module(context)
    base, options = _open_base(context)
    family = text_to_image_family(base.model) if base else None
    context, lora_file = settle_options(replace(context, options=options), family)
    context.refuse_given_changes()  # before the data is read, which may take minutes

    autoencoder = None if family else find_autoencoder(context)
    dataset, text_data, facts = open_data(context, base, family, autoencoder)
    seed = options.section(ScheduleOptions).seed
    spec = resolve_spec(context, facts, base.model.spec if base else None)
    model = build_model(spec, base.model if base else None, seed, autoencoder)
    if family and text_data:  # both steps want the model on the CPU, and the device to themselves
        text_data = compute_once(context, model, text_data, lora_file)
        context = fit_to_device(context, model, family, facts)

    job = prepare_job(context, model, dataset, text_data.stream if text_data else dataset.stream, facts, base)
    validation = job.validation
    if text_data and text_data.held_out:
        validation = CaptionedBatches(text_data.held_out, _MOST_VALIDATED, validation_batch_size(spec), seed)
    hooks_and_callbacks: list[Hook | Callback] = [*job.callbacks, *hooks]
    return Trainer(
        job.model, job.stream, out=job.context, groups=job.groups, validation=validation, hooks=hooks_and_callbacks
    )


def prepare_job(
    context: RunContext, model: DiffusionModel, dataset: Dataset, stream: Stream, facts: DataFacts, base: Base | None
) -> Job:
    """Return a composed model with all that training adds to it. A user's `Diffusion` comes this way too."""
    options = context.options
    originals = Originals(dataset.training)
    model = _ready_model(context, model, dataset, originals, facts, base)
    job = JobSpec(dataset.spec, model.spec, resolve_scoring(options))
    defaults = loop_defaults(model.spec, facts, on_cpu=context.distributed.on_cpu, is_resized=_is_resized(model, base))
    context = replace(context, job=job, defaults=defaults, base_checkpoint=_base_to_copy(context, model.spec, base))
    validation = _validation(dataset, model.spec, options.section(ScheduleOptions).seed)
    callbacks = _callbacks(context, job, model, dataset, originals)
    return Job(model, stream, with_images_of(context, dataset), _parameter_groups(model), validation, callbacks)


def _refuse_a_users_module(context: RunContext) -> None:
    resume = context.start.resume
    if resume and not describes_a_model(resume.settings.layer):
        raise TrainerError(
            f"{resume.path} is of a module of your own. Continue it with Trainer, or choose another --out."
        )


def _open_base(context: RunContext) -> tuple[Base | None, Layers]:
    """Return the model to build on, if one is needed, and the launch's options with what they inherit from it."""
    resume, stored = context.start.resume, context.start.stored
    stored_source = stored.section(FineTuningOptions).from_
    source = context.request.section(FineTuningOptions).from_ or stored_source
    config = context.options.section(FineTuningOptions).base_config
    vae = context.options.section(AutoencoderOptions).vae
    if resume and source == stored_source:
        # A requeued job: its own checkpoint has the weights, or names the very file that it began from.
        required, where = required_base(stored), Whereabouts(base_config=config, vae=vae, is_a_hint=True)
        base = find_base(required, resume.path, where) if required else None
        return base, inherit(context.options, base.model.spec if base else None)
    if source is None:
        return None, inherit(context.options, None)
    base = open_base(source, config, vae)
    if resume and (required := required_base(stored)):
        refuse_another_schedule(required, base.spec)
    return base, with_base(inherit(context.options, base.model.spec), base.spec)


def _ready_model(
    context: RunContext,
    model: DiffusionModel,
    dataset: Dataset,
    originals: Originals,
    facts: DataFacts,
    base: Base | None,
) -> DiffusionModel:
    """Return the model on its device, and say what it is. A resumed run's weights are loaded later, by `Trainer`."""
    options, distributed = context.options, context.distributed
    resuming = context.start.resume is not None
    seed = options.section(ScheduleOptions).seed
    spec = model.spec
    if spec.perceptual:
        features, _ = open_loss_network(spec.perceptual.network)
        model = add_perceptual_loss(model, features.to(distributed.device), seed)
    distributed.say(_describe(spec))
    if resuming:
        _warn_if_outgrown(context, facts, spec)
    elif base is None and isinstance(spec.backbone, NetworkSpec):
        _warn_if_too_short(context, facts, spec)

    if spec.mixture and not resuming and (base is None or _is_resized(model, base)):
        seconds = fit_mixture(model, dataset, originals)
        distributed.say(f"Mixture: {spec.mixture.clusters} clusters, fitted in {seconds:.1f} s")
    elif spec.mixture and not resuming:
        _warn_of_a_bases_mixture(context, spec.mixture)
    elif isinstance(model.backbone, InputResidual) and not resuming and base is None:
        fit_regression(model, dataset)
    return model.to(distributed.device)


def _warn_of_a_bases_mixture(context: RunContext, mixture: MixtureSpec) -> None:
    warn = context.distributed.warn
    if mixture.first:
        warn("The base's images will decide layout and colour. For other ones, give --no-mixture-first.")
    if not mixture.screened:
        warn("The base's mixture may hold some of its images. `export` needs the base's run and data to check that.")


def _is_resized(model: DiffusionModel, base: Base | None) -> bool:
    return base is not None and must_be_stretched(base.model.spec, model.spec.image.image_size)


def _warn_if_too_short(context: RunContext, facts: DataFacts, spec: ModelSpec) -> None:
    """Say so if a new network on a CPU cannot learn images of this size in the time that it has."""
    if not context.distributed.on_cpu or spec.diffused.side <= _LARGEST_QUICK_SIDE or spec.conditioning.inputs:
        return
    schedule = context.options.section(ScheduleOptions)
    examples = planned_examples(schedule, facts, perceptual=spec.perceptual is not None, on_cpu=True)
    worth = COST_OF_AN_EXAMPLE if spec.perceptual else 1
    if worth * examples < _FEWEST_EXAMPLES_AT_A_LARGE_SIZE:
        context.distributed.warn(
            f"This run sees only about {float(f'{examples:.2g}'):,.0f} examples, which is too few for this image size. "
            f"Train for longer, or begin at --image-size {_LARGEST_QUICK_SIDE} and go on from that run with --from."
        )


def _warn_if_outgrown(context: RunContext, facts: DataFacts, spec: ModelSpec) -> None:
    """Say so if this launch lengthens a short trial beyond what its network was sized for."""
    before, now = (
        outgrown_widths(options, facts, spec, on_cpu=context.distributed.on_cpu)
        for options in (replace(context.options, given=()), context.options)
    )
    if now and now != before:
        context.distributed.warn(
            f"This run keeps the network that was sized for its first length. A new run of this length gets "
            f"--widths {','.join(map(str, now))}; for that, choose another --out."
        )


def _describe(spec: ModelSpec) -> str:
    phrases = []
    if isinstance(spec.backbone, NetworkSpec):
        phrases.append(f"{spec.backbone.name} {','.join(map(str, spec.backbone.widths))}")
    if spec.autoencoder:
        phrases.append("in latents of {1}x{2}x{0}".format(*spec.diffused.shape))
    if spec.base:
        phrases.append(f"from {spec.base.location}")
    if spec.lora:
        phrases.append(f"LoRA of rank {spec.lora.rank}")
    phrases.append(f"objective {spec.objective.name}")
    if isinstance(spec.backbone, NetworkSpec) and spec.backbone.dropout:
        phrases.append(f"dropout {spec.backbone.dropout:g}")
    if spec.conditioning.augment:
        phrases.append(f"augment {spec.conditioning.augment:g}")
    if losses := spec.perceptual:
        weights = {"feature loss": losses.feature_weight, "critic": losses.critic_weight, "REPA": losses.repa_weight}
        phrases += [f"{name} {weight:g}" for name, weight in weights.items() if weight]
    after = " after the mixture's" if spec.sampling.mixture_steps else ""
    phrases.append(f"sampled by {spec.sampling.sampler} in {spec.sampling.sample_steps} steps{after}")
    return f"Model: {', '.join(phrases)}"


def _base_to_copy(context: RunContext, spec: ModelSpec, base: Base | None) -> Path | None:
    """Return the base's checkpoint, if the run cannot do without it and is new to its folder.

    Where it is now, it may be pruned or overwritten.
    """
    resume = context.start.resume
    is_new_here = resume is None or resume.imported
    if base and spec.needs_base and is_new_here and base.spec.location.endswith(".pt"):
        return Path(base.spec.location)
    return None


def _parameter_groups(model: DiffusionModel) -> dict[str, list[nn.Parameter]]:
    return {name: list(module.parameters()) for name, module in model.groups().items()}


def _validation(dataset: Dataset, spec: ModelSpec, seed: int) -> FixedBatches | None:
    if dataset.held_out is None:
        return None
    return FixedBatches(dataset.held_out, _MOST_VALIDATED, validation_batch_size(spec), seed)


def _callbacks(
    context: RunContext, job: JobSpec, model: DiffusionModel, dataset: Dataset, originals: Originals
) -> list[Callback]:
    callbacks: list[Callback] = [SampleGrids(partial(_sample_grid, model, dataset)), KeepGuide()]
    callbacks.append(RealImages(dataset.training))
    cache_dir = context.options.section(ReadingOptions).cache_dir
    if is_watched(model.spec):
        callbacks.append(SampleWatch(model, dataset, originals, cache_dir))
    if job.scoring.score_samples:
        cache = Path(cache_dir or default_cache_dir())
        # Only the main process scores, so only it loads the features' network. If that fails, all processes do.
        context.distributed.on_main(lambda: callbacks.append(MilestoneScores(job.scoring, model, dataset, cache)))
    return callbacks


def _sample_grid(model: DiffusionModel, dataset: Dataset, count: int, seed: int) -> Image.Image:
    return sample_grid(model, count, seed, examples=FixedBatches(dataset.held_out or dataset.training, count))
