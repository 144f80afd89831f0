"""The settings of a whole model: enough to build it again."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ddpm_trainer.config.conditioning import Conditioning, ConditioningOptions, TextOptions
from ddpm_trainer.config.data import ImageOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import AutoencoderOptions, FineTuningOptions, LoraOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.networks import Kind, KindOptions, MixtureOptions, NetworkOptions
from ddpm_trainer.config.objectives import PERCEPTUAL_WEIGHTS, ObjectiveOptions, PerceptualOptions
from ddpm_trainer.config.sampling import SamplingOptions, usual_sampling
from ddpm_trainer.config.section import FlatSettings, Section, Sections, SectionT, without
from ddpm_trainer.core.locations import public_name
from ddpm_trainer.errors import TrainerError

_ALWAYS: Sections = (
    *(KindOptions, ImageOptions, ConditioningOptions, TextOptions),
    *(NetworkOptions, MixtureOptions, ObjectiveOptions, PerceptualOptions, SamplingOptions),
)
_PRESENT_BY: dict[type[Section], str] = {
    FineTuningOptions: "base_fingerprint",
    LoraOptions: "lora_rank",
    AutoencoderOptions: "vae_fingerprint",
    InputOptions: "condition_channels",
}
"""The parts that a model may have, each with the setting that it then has."""
_SECTIONS: Sections = (*_ALWAYS, *_PRESENT_BY, UsageOptions)

_PRIVATE_KEYS = (
    *("from_", "from_lora", "class_data", "kohya_project"),
    *("condition_data", "more_condition_data", "val_condition_data", "preview_captions"),
)
_MODEL_KEYS = ("base", "base_config", "vae")
_UNSHIFTED_SIDE = 64
_MOST_LOSS_SCALE = 8

JUDGED_SIDE = 64
"""The least side at which the frozen network is shown an image. Its last map has a sixteenth of that."""


@dataclass(frozen=True)
class ModelSpec:
    """A diffusion model without its weights. Each of its parts reads its own section of the settings."""

    settings: Layer

    @classmethod
    def of(cls, settings: Layer) -> "ModelSpec":
        """Return the model in a launch's settings, a checkpoint's or an export's, with just those that apply to it."""
        given = cls(settings)
        flat = {"noise_shift": usual_noise_shift(given.diffused.side)} | settings.flat
        if given.lora:
            flat = {"lora_alpha": float(given.lora.lora_rank)} | flat
        given = cls(_applying(Layer(flat)))
        settings = Layer(usual_sampling(given.sampling, given.objective).given() | flat)

        usage = settings.section(UsageOptions)
        stored: FlatSettings = {"class_conditional": bool(usage.classes), "classes": list(usage.classes)}
        for section in (*_ALWAYS, *(section for section, key in _PRESENT_BY.items() if key in flat)):
            stored |= settings.section(section).stored()
        if not settings.section(PerceptualOptions).are_on:
            stored = without(stored, *(PerceptualOptions.model_fields.keys() - set(PERCEPTUAL_WEIGHTS)))
        spec = cls(_applying(Layer(stored)))
        _refuse_contradictions(spec)
        return spec

    def but(self, **values: Any) -> "ModelSpec":
        """Return this model with other values of some settings. None takes one away."""
        return ModelSpec.of(
            Layer({key: value for key, value in (self.settings.flat | values).items() if value is not None})
        )

    def _part(self, section: type[SectionT]) -> SectionT | None:
        return self.settings.section(section) if _PRESENT_BY[section] in self.settings.flat else None

    @cached_property
    def kind(self) -> Kind:
        return self.settings.section(KindOptions).kind

    @cached_property
    def own_network(self) -> str | None:
        """The name of a user's class, if the model is around one."""
        return self.settings.section(KindOptions).own_network

    @cached_property
    def image(self) -> ImageOptions:
        return self.settings.section(ImageOptions)

    @cached_property
    def network(self) -> NetworkOptions:
        return self.settings.section(NetworkOptions)

    @cached_property
    def mixture(self) -> MixtureOptions | None:
        options = self.settings.section(MixtureOptions)
        return options if options.mixture_clusters else None

    @cached_property
    def objective(self) -> ObjectiveOptions:
        return self.settings.section(ObjectiveOptions)

    @cached_property
    def perceptual(self) -> PerceptualOptions | None:
        options = self.settings.section(PerceptualOptions)
        return options if options.are_on else None

    @cached_property
    def conditioning(self) -> Conditioning:
        options = self.settings.section(ConditioningOptions)
        return Conditioning(
            classes=self.settings.section(UsageOptions).classes,
            text=self.settings.section(TextOptions) if self.kind == "text-to-image" else None,
            inputs=self._part(InputOptions),
            dropout=options.condition_dropout,
            augment=options.augment,
            hidden_classes=self.perceptual.hidden_classes if self.perceptual else 0,
        )

    @cached_property
    def sampling(self) -> SamplingOptions:
        """How it samples unless it is told otherwise."""
        return self.settings.section(SamplingOptions)

    @cached_property
    def base(self) -> FineTuningOptions | None:
        return self._part(FineTuningOptions)

    @cached_property
    def lora(self) -> LoraOptions | None:
        return self._part(LoraOptions)

    @cached_property
    def autoencoder(self) -> AutoencoderOptions | None:
        """That of --vae, which neither its checkpoints nor its base hold."""
        return self._part(AutoencoderOptions)

    @property
    def diffused(self) -> ImageOptions:
        """The form of what one of our own networks denoises: the images, or their latents."""
        return self.autoencoder.diffused(self.image) if self.autoencoder else self.image

    @property
    def is_built_in(self) -> bool:
        """Whether it can be built without a user's code."""
        return self.kind not in ("module", "own-network")

    @property
    def is_pipeline(self) -> bool:
        """Whether it is a diffusers pipeline's, and not one of our own networks."""
        return self.kind in ("pipeline", "text-to-image")

    @property
    def required_base(self) -> FineTuningOptions | None:
        """Its base, if its checkpoints hold only the tensors that train, and take the rest from there."""
        return self.base if self.lora or self.is_pipeline else None

    def sampling_with(self, options: SamplingOptions) -> SamplingOptions:
        """Return how to sample, with these options laid over the model's own."""
        typed = Layer(options.given())
        settings = self.settings.under(typed, _SECTIONS)
        spec = ModelSpec.of(settings)
        spec.settings.refuse_meaningless(typed, _SECTIONS)
        return spec.sampling

    def exported(self) -> FlatSettings:
        """Return the settings without captions or paths. A model on this machine goes by its last name."""
        is_local = self.settings.section(PerceptualOptions).loss_network_revision is None
        settings = without(self.settings.flat, *_PRIVATE_KEYS, *(["loss_network"] if is_local else []))
        return settings | {key: public_name(settings[key]) for key in _MODEL_KEYS if key in settings}

    def as_public_table(self) -> FlatSettings:
        """Return the settings by name, for a model card."""
        hashes = ("base_fingerprint", "base_schedule", "repeats_fingerprint", "masks_fingerprint")
        settings = without(self.exported(), *hashes)
        return {key: value for key, value in settings.items() if value not in ([], {})}


def usual_noise_shift(image_side: float) -> float:
    """Return the shift that gives a large image the noise of a small one, at a glance.

    Averaging s x s pixels divides the noise by s (Hoogeboom et al., 2023, arXiv 2301.11093, section 3.1).
    """
    return max(1.0, image_side / _UNSHIFTED_SIDE)


def small_image_noise(image_side: float, least: float) -> float:
    """Return the factor on all noise, which falls with the side below 64 pixels, but only as far as `least`."""
    return min(max(image_side / _UNSHIFTED_SIDE, least), 1.0)


def shifted_noise(sigma: float, factor: float) -> float:
    """Return the level that has `factor` times this one's noise against the signal."""
    return round(factor * sigma / (factor * sigma + 1 - sigma), 3)


def usual_loss_scale(image_side: float, judged_side: float) -> float:
    """Return the factor that enlarges smaller images to `judged_side`, for the frozen network."""
    return min(max(1.0, judged_side / image_side), _MOST_LOSS_SCALE)


def _applying(settings: Layer) -> Layer:
    return Layer(without(settings.flat, *settings.unmet_needs(_SECTIONS)))


def _refuse_contradictions(spec: ModelSpec) -> None:
    network, objective = spec.network, spec.objective
    if network.network == "transformer" and (len(network.widths) > 1 or network.depth == 0):
        raise TrainerError("A transformer takes one number for --widths and a --depth of 1 or more.")
    if any(stage >= len(network.widths) for stage in network.attention_stages or ()):
        raise TrainerError(f"--attention-stages counts from 0, and --widths makes only {len(network.widths)} stages.")
    if objective.zero_terminal_snr and objective.prediction == "noise":
        raise TrainerError(
            "With --zero-terminal-snr, the noise says nothing of the image at the last timestep. "
            "Use --prediction v or clean."
        )
    if objective.zero_terminal_snr and objective.min_snr:
        raise TrainerError("--min-snr gives no weight to the timestep that --zero-terminal-snr adds. Choose one.")
    if spec.conditioning.hidden_classes and spec.image.crops:
        raise TrainerError("--hidden-classes cannot go with --crops, where one picture has tiles of many kinds.")
    if spec.sampling.palette and (spec.conditioning.inputs or spec.image.with_masks or spec.image.bands):
        raise TrainerError("--palette is for new grey, RGB or RGBA pictures: not with input images, masks or bands.")
    if spec.sampling.guidance != 1 and not spec.conditioning.can_be_guided:
        raise TrainerError("--guidance needs a conditional model, trained with some --condition-dropout.")
