"""Conditioning on text, through a pipeline's text encoder."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.text import TextSpec
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.models.conditioning import ConditionKind, SampleConditions


class Captions(ConditionKind):
    """A text for each image, which a CLIP text encoder turns into embeddings."""

    request_fields = ("prompt", "negative_prompt")

    def __init__(self, spec: TextSpec, tokenizer: Any, text_encoder: Any) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._text_encoder = text_encoder

    def from_batch(self, batch: Batch) -> Condition:
        return Condition(captions=self._captions_of(batch))

    def from_request(self, request: ConditionRequest, examples: Iterable[Batch]) -> SampleConditions:
        prompts = request.prompt or [caption for batch in examples for caption in self._captions_of(batch)] or [""]
        wanted = [Condition(captions=[prompt]) for prompt in prompts]
        return SampleConditions(wanted, negative=Condition(captions=[request.negative_prompt]))

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        assert condition.captions is not None
        length = self._text_encoder.config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
        tokens = self._tokenizer(["", *condition.captions], **options).input_ids.to(dropped.device)
        empty, captions = tokens[:1], tokens[1:]
        return Condition(text_embeddings=self._text_encoder(torch.where(dropped[:, None], empty, captions))[0])

    def modules(self) -> dict[str, nn.Module]:
        return {"text_encoder": self._text_encoder}

    def groups(self) -> dict[str, nn.Module]:
        return {"text": self._text_encoder} if self._spec.train_text_encoder else {}

    def _captions_of(self, batch: Batch) -> list[str]:
        """Return the batch's captions, with DreamBooth's instance prompt for any that is empty."""
        return [caption or self._spec.instance_prompt or "" for caption in batch.condition.captions or ()]
