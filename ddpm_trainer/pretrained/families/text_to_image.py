"""What the pipelines share that draw from text in an autoencoder's latents."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from ddpm_trainer.config.conditioning import ConditionRequest, TextOptions
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.data.captions import choices_of, with_marks_read
from ddpm_trainer.models.codecs import Autoencoder, Codec, Shape
from ddpm_trainer.models.conditioning import Conditioner, ConditionKind, SampleConditions
from ddpm_trainer.pretrained.families.base import ADAPTER, EXPORT_FOLDER, Family, adapted_layers
from ddpm_trainer.pretrained.text_cache import Embed, TextCache

ADAPTER_FILE = "pytorch_lora_weights.safetensors"


class TextToImage(Family):
    """A denoiser, an autoencoder, and one or more text encoders."""

    token_limit: int
    """The length at which a text is cut."""
    keeps_text_encoders: ClassVar[bool]
    """Whether they are in memory beside the denoiser, so that they can train, or encode new text at each step."""

    captions: "Captions"
    """Those of the model that was last composed of it."""
    text_dtype = torch.float32
    """The precision in which the text encoders work."""

    @abstractmethod
    def autoencoder(self) -> Autoencoder:
        """Return the pipeline's autoencoder, with the scaling of its latents."""

    @abstractmethod
    def text_encoder_on(self, device: torch.device) -> AbstractContextManager[Embed]:
        """Return a context that has the text encoders on the device, and gives the way to encode a text with them."""

    def sampling_arguments(self, spec: ModelSpec) -> dict[str, object]:
        """Return what the stock pipeline must be told, besides the prompt and the size, to sample as a run does."""
        return {}

    def advice(self) -> str | None:
        """Return a warning for whoever fine-tunes this very base, if one is due."""
        return None

    def refuse_if_incomplete(self) -> None:
        """Raise if a component is missing that the user has yet to name."""

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        """Those that it keeps, by their names in the pipeline."""
        return {}

    @property
    def tokenizers(self) -> list[Any]:
        return [self.pipeline.tokenizer]

    @property
    def adaptable(self) -> dict[str, nn.Module]:
        """The components that can have adapters, by their names in the pipeline."""
        return {self.denoiser_name: self.denoiser, **self.text_encoders}

    def text_settings(self) -> tuple[object, ...]:
        """Return all that a text's embeddings depend on, besides its tokens and the weights."""
        return (self.text_dtype,)

    def codec(self, spec: ModelSpec) -> Codec:
        assert spec.conditioning.text is not None
        return OffDevice(self.autoencoder()) if spec.conditioning.text.cache_latents else self.autoencoder()

    def conditioner(self, spec: ModelSpec) -> Conditioner:
        assert spec.conditioning.text is not None
        self.captions = Captions(spec.conditioning.text, self)
        return Conditioner([self.captions])

    def write_adapter(self, folder: Path) -> str:
        """Write diffusers' format. Alpha / rank is folded into the weights, since ComfyUI reads no metadata."""
        tensors = {}
        for component, module in self.adaptable.items():
            for path, layer in adapted_layers(module).items():
                name = f"{component}.{stored_path(component, path)}"
                tensors[f"{name}.lora_A.weight"] = layer.lora_A[ADAPTER].weight.detach().contiguous()
                tensors[f"{name}.lora_B.weight"] = layer.scaling[ADAPTER] * layer.lora_B[ADAPTER].weight.detach()
        (folder / ADAPTER_FILE).write_bytes(save(tensors, {"format": "pt"}))
        return f'pipeline.load_lora_weights("{EXPORT_FOLDER}", weight_name="{ADAPTER_FILE}")\n'


def stored_path(component: str, path: str) -> str:
    """Return the path of a layer or a tensor as files have it. transformers 5 has dropped a level of CLIPTextModel."""
    is_flattened = component == "text_encoder" and not path.startswith("text_model.")
    return f"text_model.{path}" if is_flattened else path


class Captions(ConditionKind):
    """A text for each image, whose embeddings are computed once and then read from a `TextCache`."""

    request_fields = ("prompt", "negative_prompt")

    def __init__(self, spec: TextOptions, family: TextToImage) -> None:
        self._spec = spec
        self._family = family
        self._cache: TextCache | None = None

    def keep_in(self, folder: Path | None) -> TextCache:
        """Keep embeddings in this folder from now on, which must be for this base alone. None is a temporary one."""
        family = self._family

        def name_of(text: str) -> str:
            tokens = [tokenizer(text, verbose=False).input_ids for tokenizer in family.tokenizers]
            return hash_of((text, tokens, family.text_settings()))

        self._cache = TextCache(folder, name_of)
        return self._cache

    def prepare(self, texts: Iterable[str], device: torch.device) -> TextCache:
        """Encode those of these texts that are new, and the empty one, and return the cache that has them."""
        cache = self._cache or self.keep_in(None)
        cache.add(["", *texts], self._family.text_encoder_on(device))
        return cache

    def from_batch(self, batch: Batch) -> Condition:
        captions = [caption or self._spec.instance_prompt or "" for caption in batch.condition.captions or ()]
        return Condition(captions=captions, framing=batch.condition.framing)

    def from_request(self, request: ConditionRequest, examples: Iterable[Batch]) -> SampleConditions:
        of_data = (caption for batch in examples for caption in batch.condition.captions or ())
        prompts = self.typed_prompts(request) or [choices_of(each, self._spec)[0].plain for each in of_data] or [""]
        if not self._family.keeps_text_encoders:  # all at once, so that the encoder is loaded once
            self.prepare([*prompts, request.negative_prompt], self._family.denoiser.device)
        wanted = [Condition(captions=[prompt]) for prompt in prompts]
        return SampleConditions(wanted, negative=Condition(captions=[request.negative_prompt]))

    def typed_prompts(self, request: ConditionRequest) -> list[str]:
        """Return the prompts of a request, which may have the marks that captions have."""
        return [with_marks_read(prompt, self._spec).plain for prompt in request.prompt or ()]

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        assert condition.captions is not None
        cache = self.prepare(condition.captions, dropped.device)
        embedded = _joined([cache[text] for text in ("", *condition.captions)]).to(dropped.device, non_blocking=True)
        embedded = embedded.map_tensors(lambda rows: with_first_where(dropped, rows).float())
        return embedded._replace(framing=condition.framing)

    def too_long(self, captions: Iterable[str]) -> list[str]:
        """Return the captions whose ends the encoders never see."""
        tokenizer, limit = self._family.tokenizers[0], self._family.token_limit
        return [caption for caption in captions if len(tokenizer(caption, verbose=False).input_ids) > limit]


def _joined(rows: Sequence[Condition]) -> Condition:
    """Return texts as one condition. Those that have a mask are padded with zeros to the longest."""
    masks = [row.text_mask for row in rows if row.text_mask is not None]
    if not masks:
        return Condition.join(rows)
    longest = max(mask.shape[1] for mask in masks)

    def padded(values: Tensor) -> Tensor:  # [1, tokens, ...]
        return F.pad(values, (*[0, 0] * (values.ndim - 2), 0, longest - values.shape[1]))

    return Condition.join([row.map_tensors(padded) for row in rows])


def with_first_where(mask: Tensor, rows: Tensor) -> Tensor:
    """Return all but the first of [1 + n, ...] rows, with the first in place of those where [n] `mask` is true."""
    return torch.where(for_rows(mask, rows), rows[:1], rows[1:])


def for_rows(mask: Tensor, rows: Tensor) -> Tensor:
    """Return an [n] mask in a shape that broadcasts over the rows."""
    return mask.reshape(-1, *[1] * (rows.ndim - 1))


@contextmanager
def visiting(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a module on the device during the block, and then where it was."""
    home = next(module.parameters()).device
    try:
        module.to(device)
        yield
    finally:
        module.to(home)


class OffDevice(Codec):
    """An autoencoder that is not among the model's modules. It stays on the CPU, and visits the device to work."""

    def __init__(self, inner: Autoencoder) -> None:
        self._inner = inner
        self.stride = inner.stride

    def precompute(self, images: Tensor) -> Tensor:
        with visiting(self._inner.vae, images.device):
            return self._inner.precompute(images)

    def finish(self, precomputed: Tensor, keys: Tensor) -> Tensor:
        return self._inner.finish(precomputed, keys)

    def decode(self, clean: Tensor) -> Tensor:
        with visiting(self._inner.vae, clean.device):
            return self._inner.decode(clean)

    def encoded_shape(self, image_shape: Shape) -> Shape:
        return self._inner.encoded_shape(image_shape)
