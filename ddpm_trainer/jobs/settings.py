"""Settling a launch's model: its recipe, its loss network, and what to tell the user of both."""

from dataclasses import replace

from ddpm_trainer.config import formulas
from ddpm_trainer.config.formulas import Counts
from ddpm_trainer.config.head_start import refuse_contradicted_head_start
from ddpm_trainer.config.inheritance import refuse_unlike_its_base
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import PerceptualOptions
from ddpm_trainer.config.recipe import (
    Choice,
    RecipeOptions,
    choose_recipe,
    recipe_names,
    values_of,
    with_library_recipe,
    with_recipe,
)
from ddpm_trainer.config.section import flag, select
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights import head_start
from ddpm_trainer.weights.load import Base
from ddpm_trainer.weights.loss_network import open_loss_network

_FROM_A_RECIPE = ("mixture_clusters", "mixture_steps", "sampler", "channels")
"""The settings that others need, and that are open until the data has been read."""

_FOR_OUR_NETWORKS = ("from_", "recipe", "perceptual", "activation_checkpointing")

_MOST_GATED_TOKENS = 1024  # a gate has weights for each pair of tokens
_LARGEST_QUICK_SIDE = 64
_FEWEST_EXAMPLES_AT_A_LARGE_SIZE = 50_000  # with fewer, a run at 64 x 64 does as well even when it is enlarged


class _NoLossNetwork(TrainerError):
    """The frozen network of the perceptual losses cannot be had."""


def refuse_early(context: RunContext) -> None:
    """Raise for what is already known to be wrong. Reading the data may take minutes."""
    options = context.options
    needless = [key for key in _FOR_OUR_NETWORKS if options.typed.flat.get(key)]
    if needless and ModelSpec(options.merged).own_network:
        raise TrainerError(f"{flag(needless[0])} cannot go with a network of your own.")
    options.merged.refuse_meaningless(options.typed, options.sections, pending=_FROM_A_RECIPE)
    context.refuse_given_changes()
    refuse_contradicted_head_start(options)
    asked = options.typed.section(RecipeOptions)
    if asked.perceptual and asked.recipe:
        raise TrainerError("--perceptual chooses a recipe, so it cannot go with --recipe.")


def resolve_model(context: RunContext, dataset: Dataset, base: Base | None) -> tuple[RunContext, ModelSpec]:
    """Return the context with all its defaults, and the model. The options must hold what was found in the data."""
    training, distributed = dataset.training, context.distributed
    counts = Counts(len(training), len(training.independent))
    of_base = base.model.spec if base else None
    if context.start.resume:
        spec = with_loss_network(context, _model_in(context.options, of_base))
        _warn_if_outgrown(context, counts, spec)
    else:
        context, spec, choice = _new_model(context, counts, of_base)
        distributed.say(f"Recipe: {choice.name}, for {choice.reason}")
        _check_a_new_network(context, counts, spec)
    stated = context.options.section(RecipeOptions).perceptual
    if (context.start.resume or base) and stated not in (None, spec.perceptual is not None):
        distributed.warn(
            "--perceptual and --no-perceptual concern only a run from scratch, so this one keeps the losses that it "
            "has. With --from, --feature-loss and --critic-loss change them."
        )
    return context, spec


def resolve_own_model(context: RunContext) -> tuple[RunContext, ModelSpec]:
    """Likewise for a user's network, which has the defaults of `Diffusion`."""
    options = with_library_recipe(context.options, on_cpu=context.distributed.on_cpu)
    spec = with_loss_network(context, _model_in(options, base=None))
    return replace(context, options=options.with_defaults(formulas.training_of(spec, options.merged))), spec


def _new_model(context: RunContext, counts: Counts, base: ModelSpec | None) -> tuple[RunContext, ModelSpec, Choice]:
    """Return a new run's model. Only if nobody has asked for its perceptual losses can it do without their network."""
    options, on_cpu = context.options, context.distributed.on_cpu
    asked = options.section(RecipeOptions)

    def choose(*, perceptual: bool | None) -> Choice:
        return choose_recipe(ModelSpec(options.merged), counts.independent, base, on_cpu=on_cpu, perceptual=perceptual)

    def under(choice: Choice) -> tuple[RunContext, ModelSpec, Choice]:
        settled = replace(context, options=with_recipe(options, choice.name, counts, base, on_cpu=on_cpu))
        spec = with_loss_network(settled, _model_in(settled.options, base))
        if spec.network.head_start and not base:
            spec = spec.but(head_start_fingerprint=head_start.fingerprint())
        return settled, spec, choice

    try:
        return under(Choice(asked.recipe, "this run by name") if asked.recipe else choose(perceptual=asked.perceptual))
    except _NoLossNetwork as error:
        if base or asked.recipe or asked.perceptual or any(select(options.merged.flat, PerceptualOptions).values()):
            raise
        context.distributed.warn(
            f"{error.__cause__} This run trains without the perceptual losses, and will be less sharp."
        )
        return under(choose(perceptual=False)._replace(reason="want of the perceptual losses' network"))


def _model_in(options: Layers, base: ModelSpec | None) -> ModelSpec:
    spec = ModelSpec.of(options.merged)
    Layer(options.merged.flat | spec.settings.flat).refuse_meaningless(options.typed, options.sections)
    if base:
        refuse_unlike_its_base(spec, base)
    return spec


def with_loss_network(context: RunContext, spec: ModelSpec) -> ModelSpec:
    """Return the model with the very weights of any loss network noted in it."""
    if (wanted := spec.perceptual) is None:
        return spec
    try:
        found = context.distributed.on_main(lambda: open_loss_network(wanted)[1])
    except TrainerError as error:
        advice = "Give --loss-network a folder with its model.safetensors."
        if spec.base and not context.start.resume:
            advice += " To train without them, give --feature-loss 0 --critic-loss 0."
        raise _NoLossNetwork(f"The perceptual losses need their network. {error} {advice}") from error
    return spec.but(
        loss_network_revision=found.loss_network_revision, loss_network_fingerprint=found.loss_network_fingerprint
    )


def _check_a_new_network(context: RunContext, counts: Counts, spec: ModelSpec) -> None:
    """Refuse a gate that would be huge, and say so if a CPU cannot learn images of this size in its time."""
    network, side = spec.network, spec.diffused.side
    if spec.base:
        return
    if network.token_mixer == "gate" and network.depth:
        tokens = (side / network.patch_size / 2 ** (len(network.widths) - 1)) ** 2
        if tokens > _MOST_GATED_TOKENS:
            raise TrainerError(
                f"These sizes leave {tokens:,.0f} tokens, and a gate takes {_MOST_GATED_TOKENS:,} at most. "
                "Give more --widths, a larger --patch-size, or --token-mixer attention."
            )
    if context.distributed.on_cpu and side > _LARGEST_QUICK_SIDE and not spec.conditioning.inputs:
        settings = context.options.merged
        budget = formulas.budget_of(settings, counts, settings.flat["batch_size"])
        if budget.examples < _FEWEST_EXAMPLES_AT_A_LARGE_SIZE:
            context.distributed.warn(
                f"This run sees only about {float(f'{budget.examples:.2g}'):,.0f} examples, which is too few for this "
                f"image size. Train for longer, or begin at --image-size {_LARGEST_QUICK_SIDE} and go on from that run "
                "with --from."
            )


def _warn_if_outgrown(context: RunContext, counts: Counts, spec: ModelSpec) -> None:
    """Say so if this launch lengthens a short trial beyond what its network was sized for."""
    if spec.base or spec.network.head_start or context.start.stored.section(RecipeOptions).recipe not in recipe_names():
        return

    def wider(options: Layers) -> list[int] | None:
        values = values_of(str(options.section(RecipeOptions).recipe), on_cpu=context.distributed.on_cpu)
        settings = Layer(values | options.merged.flat)
        budget = formulas.budget_of(settings, counts, values["batch_size"])
        *smaller, now = (formulas.sizes(settings, n / 4)["widths"] for n in range(4, round(4 * budget.growth) + 1))
        return now if list(spec.network.widths) in smaller and list(spec.network.widths) != now else None

    if (widths := wider(context.options)) and widths != wider(replace(context.options, given=())):
        context.distributed.warn(
            f"This run keeps the network that was sized for its first length. A new run of this length gets "
            f"--widths {','.join(map(str, widths))}; for that, choose another --out."
        )
