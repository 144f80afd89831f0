"""The spec of a whole model: enough to build it again, and the one place where its kind is read from stored keys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ddpm_trainer.config.autoencoder import AutoencoderOptions, AutoencoderSpec, resolve_autoencoder
from ddpm_trainer.config.conditioning import ConditioningSpec, resolve_conditioning
from ddpm_trainer.config.data import ImageSpec, ReadingOptions, UsageOptions, resolve_image
from ddpm_trainer.config.fine_tuning import (
    BaseSpec,
    FineTuningOptions,
    LoraSpec,
    ReplacementVae,
    resolve_base,
    resolve_lora,
)
from ddpm_trainer.config.flat import FlatSettings, flatten, given_in, plain, without
from ddpm_trainer.config.inputs import describe_inputs
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.network_sizes import Budget, resolve_network
from ddpm_trainer.config.networks import (
    MixtureSpec,
    NetworkOptions,
    NetworkSpec,
    PipelineSpec,
    TransformerSpec,
    UNetSpec,
    backbone_to_flat,
    resolve_mixture,
)
from ddpm_trainer.config.objectives import (
    ObjectiveOptions,
    ObjectiveSpec,
    PretrainedDdpmSpec,
    objective_to_flat,
    resolve_objective,
)
from ddpm_trainer.config.own_network import OwnNetworkOptions, OwnNetworkSpec
from ddpm_trainer.config.perceptual import PerceptualOptions, PerceptualSpec, resolve_perceptual
from ddpm_trainer.config.sampling import SamplingOptions, SamplingSpec, resolve_sampling
from ddpm_trainer.core.locations import public_name
from ddpm_trainer.errors import TrainerError

_PRIVATE_KEYS = ("from_", "from_lora", "class_data", "condition_data", "val_condition_data", "preview_captions")
_MODEL_KEYS = ("base", "base_config", "vae")


@dataclass(frozen=True)
class ModelSpec:
    """A diffusion model, without its weights."""

    image: ImageSpec
    backbone: NetworkSpec | OwnNetworkSpec | PipelineSpec
    mixture: MixtureSpec | None
    objective: ObjectiveSpec
    conditioning: ConditioningSpec
    perceptual: PerceptualSpec | None
    sampling: SamplingSpec
    """How it samples unless it is told otherwise."""
    base: BaseSpec | None
    lora: LoraSpec | None
    autoencoder: AutoencoderSpec | None = None
    """That of one of our own networks. A pipeline's is a part of its base."""

    @property
    def diffused(self) -> ImageSpec:
        """The form of what one of our own networks denoises: the images, or their latents."""
        return self.autoencoder.latents_of(self.image) if self.autoencoder else self.image

    @property
    def is_pipeline(self) -> bool:
        """Whether it is a diffusers pipeline's, and not one of our own networks."""
        return isinstance(self.backbone, PipelineSpec)

    @property
    def needs_base(self) -> bool:
        """Whether its checkpoints hold only the tensors that train, and take the rest from the base."""
        return self.base is not None and (self.lora is not None or self.is_pipeline)

    @property
    def separate_autoencoder(self) -> AutoencoderSpec | ReplacementVae | None:
        """The autoencoder of --vae, which neither its checkpoints nor its base hold."""
        return self.autoencoder or (self.base.autoencoder if self.base else None)

    def sampling_with(self, options: SamplingOptions) -> SamplingSpec:
        """Return how to sample, with these options laid over the model's own."""
        layers = Layers((SamplingOptions,), given=(Layer(given_in(options)),), stored=Layer(flatten(self.sampling)))
        chosen = (
            _without_clipping(layers.section(SamplingOptions)) if self.autoencoder else layers.section(SamplingOptions)
        )
        return resolve_sampling(chosen, self.objective, self.mixture, self.conditioning)

    def with_base_at(self, location: str, config: str | None) -> "ModelSpec":
        """Return this spec with the place where its base has been found."""
        return replace(self, base=self.base and replace(self.base, location=location, config=config))

    def to_flat(self) -> FlatSettings:
        return (
            flatten(self.image)
            | (self.base.to_flat() if self.base else {})
            | (self.lora.to_flat() if self.lora else {})
            | (self.autoencoder.to_flat() if self.autoencoder else {})
            | self.conditioning.to_flat()
            | objective_to_flat(self.objective)
            | (self.perceptual.to_flat() if self.perceptual else {})
            | self._backbone_to_flat()
            | flatten(self.sampling)
        )

    def _backbone_to_flat(self) -> FlatSettings:
        if isinstance(self.backbone, OwnNetworkSpec):
            return self.backbone.to_flat(self.mixture)
        return backbone_to_flat(self.backbone, self.mixture)

    def as_layer(self) -> Layer:
        """Return the settings that it would be stored with."""
        return Layer(self.to_flat())

    def to_exported_flat(self) -> FlatSettings:
        """Return the stored settings without captions or paths. A model on this machine goes by its last name."""
        is_local = self.perceptual is not None and self.perceptual.network.revision is None
        settings = without(self.to_flat(), *_PRIVATE_KEYS, *(["loss_network"] if is_local else []))
        return settings | {key: public_name(settings[key]) for key in _MODEL_KEYS if key in settings}

    def as_public_table(self) -> Mapping[str, object]:
        """Return the settings by name, for a model card."""
        settings = without(self.to_exported_flat(), "base_fingerprint", "base_schedule", "repeats_fingerprint")
        return {key: value for key, value in settings.items() if value != []}


def resolve_model(
    settings: Layer, base: ModelSpec | None, *, budget: Budget = Budget.SHORT, on_cpu: bool = True
) -> ModelSpec:
    """Return the model that the settings describe, on top of `base` if there is one.

    The settings are those of a checkpoint or an export, or a launch's together with what was found in its data.
    `budget` and `on_cpu` choose the sizes that they leave out.
    """
    tuning = settings.section(FineTuningOptions)
    lora = resolve_lora(tuning, has_base=base is not None)
    image = resolve_image(settings.section(ReadingOptions))
    conditioning = resolve_conditioning(settings, takes_prompts=bool(base and base.conditioning.text))
    network_options = settings.section(NetworkOptions)
    objective_options = settings.section(ObjectiveOptions)
    perceptual = resolve_perceptual(settings.section(PerceptualOptions))
    sampling_options = settings.section(SamplingOptions)
    autoencoder = resolve_autoencoder(settings.section(AutoencoderOptions))
    base_spec = resolve_base(tuning)
    if base:
        _refuse_other_inputs(base, conditioning)
    if conditioning.augment:
        _refuse_warps(base, conditioning, has_lora=lora is not None)

    backbone: NetworkSpec | OwnNetworkSpec | PipelineSpec
    objective: ObjectiveSpec
    if base and isinstance(base.objective, PretrainedDdpmSpec):
        if settings.section(UsageOptions).class_conditional or network_options.dropout:
            raise TrainerError("--class-conditional and --dropout cannot be added to a diffusers model.")
        if perceptual:
            raise TrainerError("--feature-loss, --critic-loss and --repa-loss cannot be added to a diffusers model.")
        base_spec = base_spec and replace(base_spec, autoencoder=required_autoencoder(settings))
        backbone = PipelineSpec(network_options.activation_checkpointing)
        objective = replace(base.objective, min_snr=objective_options.min_snr)
    else:
        diffused = autoencoder.latents_of(image) if autoencoder else image
        own = settings.section(OwnNetworkOptions).own_network
        backbone = OwnNetworkSpec(own) if own else resolve_network(network_options, diffused, budget, on_cpu=on_cpu)
        objective = resolve_objective(objective_options, diffused.side)
    if perceptual and perceptual.repa_weight and not isinstance(backbone, UNetSpec | TransformerSpec):
        raise TrainerError("--repa-loss works on tokens, which only --network unet and transformer have.")
    if autoencoder:
        sampling_options = _without_clipping(sampling_options)

    mixture = resolve_mixture(network_options)
    sampling = resolve_sampling(sampling_options, objective, mixture, conditioning)
    return ModelSpec(
        image=image,
        backbone=backbone,
        mixture=mixture,
        objective=objective,
        conditioning=conditioning,
        perceptual=perceptual,
        sampling=sampling,
        base=base_spec,
        lora=lora,
        autoencoder=autoencoder,
    )


def refuse_pixel_settings(settings: Layer) -> None:
    """Raise for a setting that has no meaning in latents. This can be asked before any image is encoded."""
    _without_clipping(settings.section(SamplingOptions))
    if settings.section(ObjectiveOptions).clamp_loss:
        raise TrainerError("--clamp-loss cannot go with --vae: latents have no range to clamp to.")
    if resolve_perceptual(settings.section(PerceptualOptions)):
        raise TrainerError("--feature-loss, --critic-loss and --repa-loss judge pixels, and cannot go with --vae.")
    for key in ("shift", "augment"):
        if settings.flat.get(key):
            raise TrainerError(f"--{key} cannot go with --vae, which encodes each image once. --flip can.")


def _without_clipping(options: SamplingOptions) -> SamplingOptions:
    if options.clip_sample:
        raise TrainerError("--clip-sample cannot go with --vae: latents have no range to clip to.")
    return options.model_copy(update={"clip_sample": False})


def _refuse_other_inputs(base: ModelSpec, conditioning: ConditioningSpec) -> None:
    theirs, ours = describe_inputs(base.conditioning.inputs), describe_inputs(conditioning.inputs)
    if theirs != ours:
        raise TrainerError(f"The model of --from was trained with {theirs}, and cannot go on with {ours}.")


def _refuse_warps(base: ModelSpec | None, conditioning: ConditioningSpec, *, has_lora: bool) -> None:
    if conditioning.inputs:
        raise TrainerError("--augment cannot go with input images. --flip and --shift can.")
    if base and (base.is_pipeline or (has_lora and not base.conditioning.augment)):
        raise TrainerError("--augment needs a new layer, which a diffusers model or a LoRA cannot take. --flip can do.")


def describe_pipeline(
    image_size: tuple[int, int],
    channels: int,
    objective: PretrainedDdpmSpec,
    sampling: SamplingOptions,
    *,
    takes_prompts: bool,
) -> ModelSpec:
    """Return the spec of a diffusers pipeline as it is, from the facts that it states and our defaults."""
    settings = Layer(plain(image_size=image_size, channels=channels))
    conditioning = resolve_conditioning(settings, takes_prompts=takes_prompts)
    return ModelSpec(
        image=resolve_image(settings.section(ReadingOptions)),
        backbone=PipelineSpec(NetworkOptions().activation_checkpointing),
        mixture=None,
        objective=objective,
        conditioning=conditioning,
        perceptual=None,
        sampling=resolve_sampling(sampling, objective, None, conditioning),
        base=None,
        lora=None,
    )


def describes_a_model(stored: Layer) -> bool:
    """Return whether stored settings are those of one of our models, and not of a user's own module or network."""
    return "objective" in stored.flat and "own_network" not in stored.flat


def required_base(stored: Layer) -> BaseSpec | None:
    """Return the base without which a stored model is incomplete: `ModelSpec.needs_base`, before there is a spec."""
    tuning = stored.section(FineTuningOptions)
    is_pipeline = "network" not in stored.flat
    return resolve_base(tuning) if tuning.lora_rank or is_pipeline else None


def required_autoencoder(stored: Layer) -> ReplacementVae | None:
    """Return the autoencoder that a stored model needs beside any base: `ModelSpec.separate_autoencoder`, as stored."""
    options = stored.section(AutoencoderOptions)
    if options.vae and options.vae_fingerprint:
        return ReplacementVae(options.vae, options.vae_revision, options.vae_fingerprint)
    return None


def with_autoencoder_at(stored: Layer, location: str, revision: str | None) -> Layer:
    """Return a model's settings with the place where its autoencoder has been found."""
    return Layer(without(stored.flat, "vae_revision") | plain(vae=location, vae_revision=revision))
