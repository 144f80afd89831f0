"""Text-to-image pipelines in the layout of Stable Diffusion 1 and 2, with their captions and their autoencoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ddpm_trainer.config.conditioning import ConditionRequest, TextOptions
from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.errors import import_extra
from ddpm_trainer.models.codecs import Autoencoder, Codec
from ddpm_trainer.models.conditioning import Conditioner, ConditionKind, SampleConditions
from ddpm_trainer.pretrained.families.base import ADAPTER, EXPORT_FOLDER, Family, adapted_layers, at_precision_of

_ADAPTER_FILE = "pytorch_lora_weights.safetensors"


class StableDiffusion(Family):
    """A U-Net in an autoencoder's latents, which attends to the last layer of one CLIP text encoder."""

    class_names: ClassVar[tuple[str, ...]] = ("StableDiffusionPipeline",)
    guidance: ClassVar = 7.5
    """The pipeline's own default."""
    kohya_prefixes: ClassVar = {"unet": "lora_unet", "text_encoder": "lora_te"}
    """What kohya's format calls each component."""
    kohya_has_ldm_names: ClassVar = False
    """Whether that format names the U-Net's layers as the original code does, and not as diffusers does."""

    replacement_vae: AutoencoderOptions | None = None
    """What stands in the place of its own autoencoder, if anything."""

    def __init__(self, pipeline: Any, source: str) -> None:
        super().__init__(pipeline, source)
        self.text_module: nn.Module = pipeline.text_encoder
        pipeline.vae.float()
        encoder: Any
        for encoder in self.text_encoders.values():
            encoder.set_use_kernels(False)

    @classmethod
    def loading_options(cls) -> dict[str, Any]:
        return {"safety_checker": None, "requires_safety_checker": False}

    def spec(self) -> ModelSpec:
        channels = self.pipeline.vae.config.in_channels
        return self._spec(kind="text-to-image", channels=channels, clip_sample=False, guidance=self.guidance)

    def codec(self, spec: ModelSpec) -> Codec:
        assert spec.conditioning.text is not None
        kind = OffDeviceAutoencoder if spec.conditioning.text.cache_latents else Autoencoder
        return kind(self.pipeline.vae, self.stride)

    def conditioner(self, spec: ModelSpec) -> Conditioner:
        assert spec.conditioning.text is not None
        self.captions = Captions(spec.conditioning.text, self)
        return Conditioner([self.captions])

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        return {"text_encoder": self.pipeline.text_encoder}

    @property
    def tokenizers(self) -> list[Any]:
        return [self.pipeline.tokenizer]

    @property
    def token_limit(self) -> int:
        """The length that prompts are padded or cut to, with the marks of their start and end."""
        return self.pipeline.text_encoder.config.max_position_embeddings

    @property
    def empty_prompt_is_zeros(self) -> bool:
        """Whether zeros stand for the empty prompt, and not what the encoders make of it."""
        return False

    def embed(self, tokens: Sequence[Tensor]) -> Condition:
        """Return what the denoiser reads, from each tokenizer's [n, token_limit] tokens."""
        return Condition(text_embeddings=self.pipeline.text_encoder(tokens[0])[0])

    def call_denoiser(self, inputs: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        return self.pipeline.unet(inputs, timesteps, condition.text_embeddings).sample

    def write_adapter(self, adapted: dict[str, nn.Module], folder: Path) -> str:
        peft = import_extra("peft", "pretrained")
        arguments: dict[str, Any] = {}
        for component in self.kohya_prefixes:
            if not (layers := adapted_layers(getattr(self.pipeline, component))):
                continue
            arguments[f"{component}_lora_layers"] = {
                f"{path}.{half}.weight": getattr(layer, half)[ADAPTER].weight.detach()
                for path, layer in layers.items()
                for half in ("lora_A", "lora_B")
            }
            # Without this, alpha is taken to equal the rank, and the adapter loads at the wrong strength.
            first = next(iter(layers.values()))
            config = peft.LoraConfig(r=first.r[ADAPTER], lora_alpha=first.lora_alpha[ADAPTER], target_modules=[*layers])
            arguments[f"{component}_lora_adapter_metadata"] = config.to_dict()
        self.pipeline.save_lora_weights(folder, **arguments)
        return f'pipeline.load_lora_weights("{EXPORT_FOLDER}", weight_name="{_ADAPTER_FILE}")\n'


class Captions(ConditionKind):
    """A text for each image, which CLIP text encoders turn into embeddings.

    With `cache_text` the encoders are not among the model's modules. They stay on the CPU, and visit the device only
    for a text that is not `cached`.
    """

    request_fields = ("prompt", "negative_prompt")

    def __init__(self, spec: TextOptions, encoder: StableDiffusion) -> None:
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


@contextmanager
def visiting(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a module on the device during the block, and then where it was."""
    home = next(module.parameters()).device
    try:
        module.to(device)
        yield
    finally:
        module.to(home)


class OffDeviceAutoencoder(Autoencoder):
    """An autoencoder that is not among the model's modules. It stays on the CPU, and visits the device to work."""

    def precompute(self, images: Tensor) -> Tensor:
        with visiting(self._vae, images.device):
            return super().precompute(images)

    def decode(self, clean: Tensor) -> Tensor:
        with visiting(self._vae, clean.device):
            return super().decode(clean)

    def modules(self) -> dict[str, nn.Module]:
        return {}
