"""Settings of fine-tuning: the base model, and LoRA."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import DERIVED, FIXED, PathText, Section, flag, split_commas
from ddpm_trainer.core.locations import absolute_model
from ddpm_trainer.errors import TrainerError

Targets = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(split_commas)]
ModelLocation = Annotated[PathText, AfterValidator(absolute_model)]
BasePrecision = Literal["fp32", "bf16", "fp16"]

CLIP_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


class FineTuningOptions(Section):
    """Fine-tuning"""

    from_: PathText | None = None
    """Start at step 0 from these weights: a run, a checkpoint, a .safetensors file of Stable Diffusion, or a diffusers
    pipeline by path or as NAME[@REVISION]."""
    from_lora: Annotated[ModelLocation | None, FIXED] = None
    """Go on training this LoRA file, in kohya's format, on the base of --from. It decides the rank and the layers."""
    base_config: ModelLocation | None = None
    """For a single file: a pipeline of the same layout, by name or path, of which only the configs and tokenizers are
    read. Default: that of Stable Diffusion 1.5 or XL on the Hub."""
    base_precision: BasePrecision | None = None
    """Of Stable Diffusion's frozen weights. Default: on CUDA that of --mixed-precision, else bf16, or fp16 on a
    card without it; elsewhere fp32."""
    base: Annotated[str | None, DERIVED] = None
    """The very file or pipeline that --from led to."""
    base_fingerprint: Annotated[str | None, Field(title="the base model (--from)"), FIXED, DERIVED] = None
    base_schedule: Annotated[str | None, DERIVED] = None
    """A hash of a pipeline's noise schedule. It is compared when the base is opened, and release 1 stored none."""
    lora_rank: Annotated[PositiveInt | None, FIXED] = None
    """Train adapters of this rank, and leave the base frozen."""
    lora_alpha: Annotated[PositiveFloat | None, FIXED] = None
    """Adapters are scaled by alpha / rank. Default: the rank."""
    lora_targets: Annotated[Targets | None, FIXED] = None
    """Ends of the names of the layers to adapt, as A,B. Default: the attention projections."""


@dataclass(frozen=True)
class ReplacementVae:
    """The autoencoder that --vae puts in the place of a pipeline's own."""

    location: str
    revision: str | None
    fingerprint: str

    def to_flat(self) -> FlatSettings:
        return plain(vae=self.location, vae_revision=self.revision, vae_fingerprint=self.fingerprint)


@dataclass(frozen=True)
class BaseSpec:
    """The model that a fine-tune began from."""

    source: str | None
    """What --from said. None in an export, which holds no path of the machine that trained it."""
    location: str
    """The very file or pipeline that this led to."""
    fingerprint: str
    """A hash of its weights."""
    schedule: str | None = None
    """A hash of a pipeline's noise schedule."""
    config: str | None = None
    """The pipeline that describes a single file, if one was named."""
    precision: BasePrecision | None = None
    """Of a pipeline's frozen weights in training. None is fp32."""
    autoencoder: ReplacementVae | None = None

    def to_flat(self) -> FlatSettings:
        return (self.autoencoder.to_flat() if self.autoencoder else {}) | plain(
            from_=self.source,
            base=self.location,
            base_fingerprint=self.fingerprint,
            base_schedule=self.schedule,
            base_config=self.config,
            base_precision=self.precision,
        )


@dataclass(frozen=True)
class LoraSpec:
    """Low-rank adapters."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    """Ends of layers' names. Empty stands for the attention projections, whatever the network calls them."""
    source: str | None = None
    """The file whose adapters they began as."""

    def to_flat(self) -> FlatSettings:
        targets = self.targets or None
        return plain(lora_rank=self.rank, lora_alpha=self.alpha, lora_targets=targets, from_lora=self.source)


def resolve_base(options: FineTuningOptions) -> BaseSpec | None:
    """Return the base model that the options record, if any."""
    if options.base is None or options.base_fingerprint is None:
        return None
    return BaseSpec(
        source=options.from_,
        location=options.base,
        fingerprint=options.base_fingerprint,
        schedule=options.base_schedule,
        config=options.base_config,
        precision=options.base_precision,
    )


def resolve_lora(options: FineTuningOptions, *, has_base: bool) -> LoraSpec | None:
    if options.lora_rank is None:
        if stray := [key for key in options.given_keys() if key.startswith("lora_")]:
            raise TrainerError(f"{flag(stray[0])} needs --lora-rank.")
        return None
    if not has_base:
        raise TrainerError("--lora-rank adapts a trained model, so it needs --from.")
    alpha = options.lora_alpha or float(options.lora_rank)
    return LoraSpec(options.lora_rank, alpha, options.lora_targets or (), options.from_lora)
