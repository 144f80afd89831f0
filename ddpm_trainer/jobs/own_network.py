"""What `train --network FILE.py:CLASS` does otherwise than for one of our networks. It has `Diffusion`'s defaults."""

from dataclasses import replace

from ddpm_trainer.config import formulas
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.config.recipe import with_library_recipe
from ddpm_trainer.config.section import flag
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.jobs.settings import with_loss_network
from ddpm_trainer.models.network_file import NetworkFile
from ddpm_trainer.training.run import RunContext

_FOR_OUR_NETWORKS = ("from_", "recipe", "perceptual", "activation_checkpointing")


def with_own_network(context: RunContext) -> tuple[RunContext, NetworkFile | None]:
    """Return any network that the command names, and the context with that kind of model."""
    options, resume = context.options, context.start.resume
    *files, flags = options.given
    if any("network_file" in layer.flat for layer in files):
        raise TrainerError("A config file cannot name code to run. Give --network FILE.py:CLASS in the command.")
    if (text := flags.section(NetworkOptions).network_file) is None:
        if resume and not ModelSpec(resume.settings.layer).is_built_in:
            name = ModelSpec(resume.settings.layer).own_network
            what, how = ("network", f"--network FILE.py:{name}") if name else ("module", "Trainer")
            raise TrainerError(
                f"{resume.path} is of a {what} of your own. Continue it with {how}, or choose another --out."
            )
        return context, None

    network = NetworkFile.named(text)
    if needless := [key for key in _FOR_OUR_NETWORKS if options.typed.flat.get(key)]:
        raise TrainerError(f"{flag(needless[0])} cannot go with a network of your own.")
    options = options.with_found({"kind": "own-network", "own_network": network.name})
    return replace(context, options=options), network


def resolve_own_model(context: RunContext) -> tuple[RunContext, ModelSpec]:
    """Return the context with all its defaults, and the model. The options must hold what was found in the data."""
    options = with_library_recipe(context.options, on_cpu=context.distributed.on_cpu)
    spec = with_loss_network(context, ModelSpec.of(options.merged))
    Layer(options.merged.flat | spec.settings.flat).refuse_meaningless(options.typed, options.sections)
    return replace(context, options=options.with_defaults(formulas.training_of(spec, options.merged))), spec
