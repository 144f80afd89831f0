"""Settings of the pretrained parts of a model: its base, the adapters on that, and an autoencoder."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from ddpm_trainer.config.data import ImageOptions
from ddpm_trainer.config.networks import TEXT_TO_IMAGE
from ddpm_trainer.config.section import AUTO, DERIVED, FIXED, Follows, Needs, PathText, Section, split_commas
from ddpm_trainer.core.locations import absolute_model

Targets = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(split_commas)]
ModelLocation = Annotated[PathText, AfterValidator(absolute_model)]
BasePrecision = Literal["fp32", "bf16", "fp16"]

CLIP_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


class FineTuningOptions(Section):
    """Fine-tuning"""

    from_: PathText | None = None
    """Start at step 0 from these weights: a run, a checkpoint, a model in a single .safetensors file, or a diffusers
    pipeline by path or as NAME[@REVISION]."""
    base_config: Annotated[ModelLocation | None, TEXT_TO_IMAGE] = None
    """For a single file: a pipeline of the same layout, by name or path. Stable Diffusion takes only its configs, by
    default those of 1.5 or XL on the Hub. A flow transformer also takes its text encoder and its autoencoder."""
    base_precision: Annotated[BasePrecision, TEXT_TO_IMAGE] = "fp32"
    """Of a text-to-image model's frozen weights. Default: on CUDA that of --mixed-precision, else bf16, or fp16 on a
    card without it; elsewhere fp32."""
    base: Annotated[str, DERIVED] = AUTO
    """The very file or pipeline that --from led to."""
    base_fingerprint: Annotated[str, Field(title="the base model (--from)"), FIXED, DERIVED] = AUTO
    """A hash of its weights, or of a sample of them."""
    base_schedule: Annotated[str | None, DERIVED] = None
    """A hash of a pipeline's noise schedule, if it is known. It is compared when the base is opened."""


class LoraOptions(Section):
    """LoRA"""

    needs = (Needs("base", reason="adapts a trained model, so it needs --from"),)

    lora_rank: Annotated[int, Field(gt=0, le=8192), FIXED] = AUTO
    """Train adapters of this rank, and leave the base frozen."""
    lora_alpha: Annotated[PositiveFloat, FIXED, Needs("lora_rank")] = AUTO
    """Adapters are scaled by alpha / rank. Default: the rank."""
    lora_targets: Annotated[Targets | None, FIXED, Needs("lora_rank")] = None
    """Ends of the names of the layers to adapt, as A,B. Default: the attention projections, or in a flow transformer
    every linear layer of its blocks."""
    from_lora: Annotated[ModelLocation | None, FIXED, TEXT_TO_IMAGE] = None
    """Go on training this LoRA file, in kohya's format or diffusers', on the base of --from. It decides the rank and
    the layers."""
    quantize_base: Annotated[bool, FIXED, Needs("lora_rank"), TEXT_TO_IMAGE] = False
    """Keep a flow transformer's frozen blocks in 4 bits (NF4, by bitsandbytes), in about a quarter of the memory."""


class AutoencoderOptions(Section):
    """Latents"""

    vae: PathText = AUTO
    """Train in the latents of this diffusers AutoencoderKL or AutoencoderTiny, by hub name or folder, such as
    stabilityai/sd-vae-ft-mse. --image-size is still in pixels, and is 256 by default."""
    vae_revision: Annotated[str | None, DERIVED, Follows("vae")] = None
    """The hub's commit. A folder has none."""
    vae_fingerprint: Annotated[str, Field(title="the autoencoder (--vae)"), FIXED, DERIVED] = AUTO
    latent_stride: Annotated[PositiveInt, DERIVED] = AUTO
    """The pixels to a side of one latent position. A pipeline knows its own, and has none of these three."""
    latent_mean: Annotated[tuple[float, ...], DERIVED] = AUTO
    """Of each channel of the training set's latents, as is `latent_std`."""
    latent_std: Annotated[tuple[float, ...], DERIVED] = AUTO

    def diffused(self, image: ImageOptions) -> ImageOptions:
        """Return the form of what one of our networks denoises: the images, or with an autoencoder their latents."""
        if not self.latent_stride:
            return image
        size = tuple(side // self.latent_stride for side in image.image_size)
        return image.but(image_size=size, channels=len(self.latent_mean))
