"""Conditioning on text, through a pipeline's text encoders."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ddpm_trainer.config.conditioning import ConditionRequest, TextOptions
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.models.conditioning import ConditionKind, SampleConditions
from ddpm_trainer.pretrained.frozen import at_precision_of, visiting


class PromptEncoder(Protocol):
    """How a family encodes prompts."""

    text_module: nn.Module
    """All of its text encoders."""

    @property
    def tokenizers(self) -> list[Any]:
        """One for each text encoder."""

    @property
    def token_limit(self) -> int:
        """The length that prompts are padded or cut to, with the marks of their start and end."""

    @property
    def empty_prompt_is_zeros(self) -> bool:
        """Whether zeros stand for the empty prompt, and not what the encoders make of it."""

    def embed(self, tokens: Sequence[Tensor]) -> Condition:
        """Return what the denoiser reads, from each tokenizer's [n, token_limit] tokens."""


class Captions(ConditionKind):
    """A text for each image, which CLIP text encoders turn into embeddings.

    With `cache_text` the encoders are not among the model's modules. They stay on the CPU, and visit the device only
    for a text that is not `cached`.
    """

    request_fields = ("prompt", "negative_prompt")

    def __init__(self, spec: TextOptions, encoder: PromptEncoder) -> None:
        self._spec = spec
        self._encoder = encoder
        self.cached: Callable[[str], Condition | None] = lambda text: None
        """Gives a text's embeddings as one row on the CPU, if they have been computed before."""

    def from_batch(self, batch: Batch) -> Condition:
        return Condition(captions=self._captions_of(batch), framing=batch.condition.framing)

    def from_request(self, request: ConditionRequest, examples: Iterable[Batch]) -> SampleConditions:
        prompts = request.prompt or [caption for batch in examples for caption in self._captions_of(batch)] or [""]
        wanted = [Condition(captions=[prompt]) for prompt in prompts]
        return SampleConditions(wanted, negative=Condition(captions=[request.negative_prompt]))

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        assert condition.captions is not None
        found = [each for text in ("", *condition.captions) if (each := self.cached(text))]
        if len(found) > len(condition.captions):
            embedded = Condition.join(found).to(dropped.device, non_blocking=True)
            embedded = _map(embedded, lambda rows: _with_first_where(dropped, rows))
        else:
            with visiting(self._encoder.text_module, dropped.device) if self._spec.cache_text else nullcontext():
                embedded = self.embed(condition.captions, dropped)
        return embedded._replace(framing=condition.framing)

    def embed(self, captions: Sequence[str], dropped: Tensor) -> Condition:
        """Return what the encoders make of the captions, or of the empty prompt where [n] `dropped` is true."""
        encoder = self._encoder
        tokens = [rows.to(dropped.device) for rows in self.tokenize(["", *captions])]
        chosen = [_with_first_where(dropped, rows) for rows in tokens]
        with at_precision_of(encoder.text_module):
            embedded = _map(encoder.embed(chosen), Tensor.float)
        if not encoder.empty_prompt_is_zeros:
            return embedded
        is_empty = (chosen[0] == tokens[0][:1]).all(dim=1)
        return _map(embedded, lambda rows: rows.masked_fill(_for_rows(is_empty, rows), 0))

    def tokenize(self, texts: list[str]) -> list[Tensor]:
        """Return each tokenizer's [n, token_limit] tokens."""
        options = {"padding": "max_length", "max_length": self._encoder.token_limit, "truncation": True}
        return [tokenizer(texts, **options, return_tensors="pt").input_ids for tokenizer in self._encoder.tokenizers]

    def too_long(self, captions: Iterable[str]) -> list[str]:
        """Return the captions whose ends the encoders never see."""
        tokenizer, limit = self._encoder.tokenizers[0], self._encoder.token_limit
        return [caption for caption in captions if len(tokenizer(caption, verbose=False).input_ids) > limit]

    def modules(self) -> dict[str, nn.Module]:
        return {} if self._spec.cache_text else {"text_encoder": self._encoder.text_module}

    def groups(self) -> dict[str, nn.Module]:
        return {"text": self._encoder.text_module} if self._spec.train_text_encoder else {}

    def _captions_of(self, batch: Batch) -> list[str]:
        """Return the batch's captions, with DreamBooth's instance prompt for any that is empty."""
        return [caption or self._spec.instance_prompt or "" for caption in batch.condition.captions or ()]


def _with_first_where(mask: Tensor, rows: Tensor) -> Tensor:
    """Return all but the first of [1 + n, ...] rows, with the first in place of those where [n] `mask` is true."""
    return torch.where(_for_rows(mask, rows), rows[:1], rows[1:])


def _for_rows(mask: Tensor, rows: Tensor) -> Tensor:
    """Return an [n] mask in a shape that broadcasts over the rows."""
    return mask.reshape(-1, *[1] * (rows.ndim - 1))


def _map(condition: Condition, change: Callable[[Tensor], Tensor]) -> Condition:
    """Return a condition with each of its tensors changed."""
    fields: list[Any] = [change(field) if isinstance(field, Tensor) else field for field in condition]
    return Condition(*fields)
