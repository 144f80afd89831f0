"""Settling which model `ddpm-trainer train` trains, which can depend on whether a frozen network is to be had."""

from dataclasses import replace
from functools import partial

from ddpm_trainer.config.defaults import DataFacts, gets_photograph_defaults, resolve_model_to_train
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.perceptual import PerceptualOptions
from ddpm_trainer.config.photographs import names_a_perceptual_loss
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights.loss_network import open_loss_network

_GIVE_THE_NETWORK = "Give --loss-network a folder with its model.safetensors."
_DO_WITHOUT = "To train without them, give --feature-loss 0 --critic-loss 0."


def resolve_spec(context: RunContext, facts: DataFacts, base: ModelSpec | None) -> ModelSpec:
    """Return the launch's model, with the very weights of any loss network noted in it.

    A new run that only has the perceptual losses by default does without them if their network cannot be had. Any
    other run stops, since it must never train on another loss than it was meant to.
    """
    options, distributed = context.options, context.distributed
    resuming = context.start.resume is not None
    resolve = partial(
        resolve_model_to_train,
        options,
        facts,
        base,
        resuming=resuming,
        on_cpu=distributed.on_cpu,
        gpu_memory=distributed.gpu_memory,
    )
    is_new = not resuming and base is None
    by_default = is_new and gets_photograph_defaults(options, facts)
    spec = resolve(perceptual=by_default)
    perceptual, stated = spec.perceptual, options.section(PerceptualOptions).perceptual
    if not is_new and stated not in (None, perceptual is not None):
        distributed.warn(
            "--perceptual and --no-perceptual concern only a run from scratch, so this one keeps the losses that it "
            "has. With --from, --feature-loss and --critic-loss change them."
        )
    if perceptual is None:
        return spec
    try:
        found = distributed.on_main(lambda: open_loss_network(perceptual.network)[1])
    except TrainerError as error:
        if not by_default or names_a_perceptual_loss(options):
            ways_on = _GIVE_THE_NETWORK if resuming or is_new else f"{_GIVE_THE_NETWORK} {_DO_WITHOUT}"
            raise TrainerError(f"The perceptual losses need their network. {error} {ways_on}") from error
        distributed.warn(f"{error} This run trains without the perceptual losses, and will be less sharp.")
        return resolve(perceptual=False)
    return replace(spec, perceptual=replace(perceptual, network=found))
