"""Settings of fine-tuning: the base model, and LoRA."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import DERIVED, FIXED, PathText, Section, flag, split_commas
from ddpm_trainer.errors import TrainerError

Targets = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(split_commas)]


class FineTuningOptions(Section):
    """Fine-tuning"""

    from_: PathText | None = None
    """Start at step 0 from these weights: a run, a checkpoint, or a diffusers pipeline by name or path."""
    base: Annotated[str | None, DERIVED] = None
    """The very file or pipeline that --from led to."""
    base_fingerprint: Annotated[str | None, Field(title="the base model (--from)"), FIXED, DERIVED] = None
    lora_rank: Annotated[PositiveInt | None, FIXED] = None
    """Train adapters of this rank, and leave the base frozen."""
    lora_alpha: Annotated[PositiveFloat | None, FIXED] = None
    """Adapters are scaled by alpha / rank. Default: the rank."""
    lora_targets: Annotated[Targets | None, FIXED] = None
    """Ends of the names of the layers to adapt, as A,B. Default: the attention projections."""


@dataclass(frozen=True)
class BaseSpec:
    """The model that a fine-tune began from."""

    source: str | None
    """What --from said. None in an export, which holds no path of the machine that trained it."""
    location: str
    """The very file or pipeline that this led to."""
    fingerprint: str
    """A hash of its weights."""

    def to_flat(self) -> FlatSettings:
        return plain(from_=self.source, base=self.location, base_fingerprint=self.fingerprint)


@dataclass(frozen=True)
class LoraSpec:
    """Low-rank adapters."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    """Ends of layers' names. Empty stands for the attention projections, whatever the network calls them."""

    def to_flat(self) -> FlatSettings:
        return plain(lora_rank=self.rank, lora_alpha=self.alpha, lora_targets=self.targets or None)


def resolve_base(options: FineTuningOptions) -> BaseSpec | None:
    """Return the base model that the options record, if any."""
    if options.base is None or options.base_fingerprint is None:
        return None
    return BaseSpec(options.from_, options.base, options.base_fingerprint)


def resolve_lora(options: FineTuningOptions, *, has_base: bool) -> LoraSpec | None:
    if options.lora_rank is None:
        if stray := [key for key in options.given_keys() if key.startswith("lora_")]:
            raise TrainerError(f"{flag(stray[0])} needs --lora-rank.")
        return None
    if not has_base:
        raise TrainerError("--lora-rank adapts a trained model, so it needs --from.")
    return LoraSpec(options.lora_rank, options.lora_alpha or float(options.lora_rank), options.lora_targets or ())
