from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ddpm_trainer.config.section import DERIVED, FIXED, PathText, Section, flag, split_commas
from ddpm_trainer.errors import TrainerError

Targets = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(split_commas)]
Prompts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class FineTuningSettings(Section):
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

    def completed(self, has_base: bool) -> "FineTuningSettings":
        if self.lora_rank and not has_base:
            raise TrainerError("--lora-rank adapts a trained model, so it needs --from.")
        for key in self.stored().keys() & {"lora_alpha", "lora_targets"} if not self.lora_rank else ():
            raise TrainerError(f"{flag(key)} needs --lora-rank.")
        return self.model_copy(update={"lora_alpha": self.lora_alpha or (self.lora_rank and float(self.lora_rank))})


class TextSettings(Section):
    """Text-to-image fine-tuning"""

    train_text_encoder: Annotated[bool | None, FIXED] = None
    """Train the text encoder too, as the parameter group "text"."""
    instance_prompt: Annotated[str | None, FIXED] = None
    """DreamBooth: one prompt for every image, in place of captions."""
    class_data: PathText | None = None
    """DreamBooth: images of the subject's kind, for prior preservation."""
    class_fingerprint: Annotated[str | None, Field(title="the images of --class-data"), FIXED, DERIVED] = None
    class_prompt: Annotated[str | None, FIXED] = None
    """DreamBooth: the prompt for those."""
    prior_weight: Annotated[NonNegativeFloat | None, FIXED] = None
    """DreamBooth: the factor on their loss. Default: 1."""
    preview_prompts: Prompts | None = None
    """A prompt for a row of the grids; may be repeated. Default: from the data."""

    def completed(self, takes_prompts: bool) -> "TextSettings":
        for key in (key for key, value in self.stored().items() if value is not False and not takes_prompts):
            raise TrainerError(f"{flag(key)} needs --from a text-to-image pipeline.")
        return self.model_copy(update={"train_text_encoder": bool(self.train_text_encoder) if takes_prompts else None})
