"""The one adapter for flow transformers. A family adds only its latents, its text and its call of the denoiser."""

import copy
import gc
import json
import math
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil
import torch
from torch import Tensor, nn

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.sampling import SamplerName
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.diffusion.objectives import Flow, Objective
from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.models.codecs import Autoencoder, Shape
from ddpm_trainer.pretrained.families.base import PIPELINE_INDEX, linear_layers_in_blocks
from ddpm_trainer.pretrained.families.text_to_image import TextToImage, visiting
from ddpm_trainer.pretrained.stored import mapped_tensors, stored_dtype
from ddpm_trainer.pretrained.text_cache import Embed

TIMESTEPS = 1000

_CPU = torch.device("cpu")
_SHARE_OF_A_CARD_FOR_TEXT = 0.8  # of its free memory; the rest is for activations
_TILE = 512  # pixels to a side


class FlowTransformer(TextToImage):
    """A transformer that predicts the velocity, noise - latent, and attends to a language model's reading of the text.

    The language model is as large as the transformer, so it is loaded only for as long as there is text to encode.
    """

    denoiser_name = "transformer"
    keeps_text_encoders = False
    token_limit = 512

    guidance: float
    """As `--guidance` counts it. This and the next two are the pipeline's own defaults."""
    sample_steps = 50
    sampler: ClassVar[SamplerName] = "euler"

    def __init__(self, pipeline: Any, source: str, folder: Path) -> None:
        """`folder` has the pipeline's files, from which the text encoder is loaded."""
        super().__init__(pipeline, source)
        self._folder = folder
        schedule = pipeline.scheduler.config
        is_flow = "use_dynamic_shifting" in schedule and (schedule.get("use_flow_sigmas") or "shift" in schedule)
        checks = {
            f"uses {type(pipeline.scheduler).__name__} without flow matching": not is_flow,
            "counts its time otherwise": schedule.num_train_timesteps != TIMESTEPS or schedule.get("invert_sigmas"),
            "has its guidance distilled into it": self.denoiser.config.get("guidance_embeds"),
        }
        self._refuse_layout(checks)
        self.schedule_hash = hash_of(("flow", self.training_shift), digits=16)

    @classmethod
    def open(
        cls, pipeline_class: Any, folder: Path, variant: str | None, source: str, denoiser: nn.Module | None = None
    ) -> Self:
        """Return the pipeline without its text encoder, and with any other `denoiser` in place of its own."""
        if not mapped_tensors(folder / "text_encoder", variant):
            raise OSError("its text_encoder has no .safetensors weights.")
        given = {cls.denoiser_name: denoiser} if denoiser else {}
        if not denoiser and "quantization_config" in json.loads((folder / "transformer/config.json").read_bytes()):
            raise TrainerError(f"{source} is quantized already. Give --from the plain model, and add --quantize-base.")
        # Some of these files keep their norms in fp32, which is no reason to double all the rest.
        dtype = stored_dtype(mapped_tensors(folder / cls.denoiser_name, variant), least_dimensions=2)
        options = {"variant": variant, "dtype": {cls.denoiser_name: dtype, "default": torch.float32}, **given}
        return cls(pipeline_class.from_pretrained(str(folder), text_encoder=None, **options), source, folder)

    # What a family gives

    @abstractmethod
    def encode_images(self, images: Tensor) -> Tensor:
        """Return the latents of images in -1..1, as [n, channels, height, width] and as the denoiser has them."""

    @abstractmethod
    def decode_latents(self, latents: Tensor) -> Tensor:
        """Return the images of such latents."""

    @abstractmethod
    def encode_text(self, text: str, device: torch.device) -> Tensor:
        """Return the [tokens, width] that the denoiser attends to, without any that it would mask."""

    @property
    def latent_channels(self) -> int:
        return self.denoiser.config.in_channels

    def log_shift(self, tokens: int, steps: int) -> float:
        """Return the log of a dynamic shift of sampling's noise levels, for an image of that many tokens."""
        config = self.pipeline.scheduler.config
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + slope * (tokens - config.base_image_seq_len)

    @property
    def size_multiple(self) -> int:
        """The pixels to a side of one token."""
        return self.stride

    @property
    def native_size(self) -> tuple[int, int]:
        side = 128 * self.pipeline.vae_scale_factor  # which makes 1024
        return side, side

    # What follows from that

    @property
    def training_shift(self) -> float:
        """The scheduler's fixed shift. diffusers' DreamBooth examples leave a dynamic one to sampling, as we do."""
        config = self.pipeline.scheduler.config
        return 1.0 if config.get("use_dynamic_shifting") else float(config.get("shift", 1))

    def sampling_sigmas(self, image_size: tuple[int, int], steps: int) -> Tensor:
        """Return the noise level at which each of the stock pipeline's steps begins."""
        scheduler = copy.deepcopy(self.pipeline.scheduler)
        if scheduler.config.get("use_flow_sigmas"):
            scheduler.set_timesteps(steps)
        elif steps == 1:  # which a scheduler with a terminal level would stretch by 0 / 0
            return torch.ones(1)
        else:
            log_shift = self.log_shift(math.prod(image_size) // self.size_multiple**2, steps)
            scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / steps, steps).tolist(), mu=log_shift)
        return scheduler.sigmas[:steps]

    def spec(self) -> ModelSpec:
        model = {"kind": "text-to-image", "channels": 3, "image_size": list(self.native_size)}
        sampling = {"sampler": self.sampler, "sample_steps": self.sample_steps, "guidance": self.guidance}
        return ModelSpec.of(Layer(model | {"objective": "flow", "noise_shift": self.training_shift} | sampling))

    def objective(self, spec: ModelSpec) -> Objective:
        return ScheduledFlow(spec.objective, spec.image.image_size, self.sampling_sigmas)

    def autoencoder(self) -> Autoencoder:
        return FlowLatents(self)

    def block_layers(self) -> list[str]:
        """Return every linear layer in the blocks. Names would miss fused ones, such as FLUX.2's to_qkv_mlp_proj."""
        return list(linear_layers_in_blocks(self.denoiser))

    def weights(self) -> Iterator[Tensor]:
        yield from super().weights()
        for _, tensor in sorted(mapped_tensors(self._folder / "text_encoder", self.variant).items()):
            yield tensor

    @contextmanager
    def text_encoder_on(self, device: torch.device) -> Iterator[Embed]:
        """Load the text encoder for the length of the block. A denoiser that is on the device makes way for it."""

        @torch.no_grad()
        def embed(text: str) -> Condition:
            with torch.autocast(device.type, enabled=False):
                embeddings = self.encode_text(text, device)[None]
            return Condition(text_embeddings=embeddings, text_mask=torch.ones(embeddings.shape[:2]))

        with visiting(self.denoiser, _CPU):
            try:
                self.pipeline.text_encoder = self._load_text_encoder(device)
                yield embed
            finally:
                self.pipeline.text_encoder = None
                if device.type == "cuda":
                    gc.collect()  # the hooks that place its layers hold cycles
                    torch.cuda.empty_cache()

    def _load_text_encoder(self, device: torch.device) -> nn.Module:
        _, class_name = json.loads((self._folder / PIPELINE_INDEX).read_bytes())["text_encoder"]
        # These language models overflow in fp16.
        dtype = torch.float32 if self.text_dtype == torch.float32 else torch.bfloat16
        placing: dict[str, Any] = {"device_map": device}
        if device.type == "cuda":  # layers that do not fit stay on the host, and visit the card in turn
            torch.cuda.empty_cache()
            room = int(_SHARE_OF_A_CARD_FOR_TEXT * torch.cuda.mem_get_info(device)[0])
            memory = {device.index or 0: room, "cpu": psutil.virtual_memory().total}
            placing = {"device_map": "auto", "max_memory": memory}
        try:
            kind = getattr(import_extra("transformers", "pretrained"), class_name)
            return kind.from_pretrained(self._folder / "text_encoder", variant=self.variant, dtype=dtype, **placing)
        except (OSError, ValueError, AttributeError) as error:
            raise TrainerError(f"Cannot load the text encoder of {self.source}: {first_line(error)}") from error

    def write_pipeline(self, folder: Path, image_size: tuple[int, int]) -> None:
        """Write the denoiser, and copy the base's own files for the rest, which then load wherever the base does."""
        self.denoiser.float().save_pretrained(folder / self.denoiser_name)
        shutil.copyfile(self._folder / PIPELINE_INDEX, folder / PIPELINE_INDEX)
        for name in self.pipeline.components.keys() - {self.denoiser_name}:
            shutil.copytree(self._folder / name, folder / name, copy_function=shutil.copyfile)


class ScheduledFlow(Flow):
    """Flow matching that trains on the levels of diffusers' DreamBooth examples, and samples on the pipeline's."""

    def __init__(
        self, spec: ObjectiveOptions, image_size: tuple[int, int], sigmas: Callable[[tuple[int, int], int], Tensor]
    ) -> None:
        super().__init__(spec)
        self._image_size = image_size
        self._sigmas = sigmas

    def at_size(self, image_size: tuple[int, int] | None) -> Objective:
        return ScheduledFlow(self._spec, image_size or self._image_size, self._sigmas)

    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        """Return one of sigma = 1, 0.999, ..., 0.001, all equally likely, and shifted once."""
        return ((quantile * TIMESTEPS).floor() / TIMESTEPS).logit() + self._offset

    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        sigmas = self._sigmas(self._image_size, steps).double()
        return [*(-sigmas[sigmas >= min(final_noise, float(sigmas[0]))].logit()).tolist(), math.inf]


class FlowLatents(Autoencoder):
    """A family's latents. Of a posterior they are the mean, since its spread is next to nothing."""

    moments = 1

    def __init__(self, family: FlowTransformer) -> None:
        super().__init__(family.pipeline.vae, family.stride)
        self._family = family

    def precompute(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return self._family.encode_images(images)

    def finish(self, precomputed: Tensor, keys: Tensor) -> Tensor:
        return precomputed

    def decode(self, clean: Tensor) -> Tensor:
        with torch.autocast(clean.device.type, enabled=False):
            with suppress(torch.OutOfMemoryError):
                return self._family.decode_latents(clean.float())
            self.vae.enable_tiling()
            self.vae.tile_sample_min_size = _TILE  # some have a default of a whole image
            self.vae.tile_latent_min_size = _TILE // self._family.pipeline.vae_scale_factor
            try:
                return self._family.decode_latents(clean.float())
            finally:
                self.vae.disable_tiling()

    def encoded_shape(self, image_shape: Shape) -> Shape:
        _, height, width = image_shape
        return self._family.latent_channels, height // self.stride, width // self.stride
