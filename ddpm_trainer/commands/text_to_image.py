"""What `train` does for Stable Diffusion besides the usual: its defaults, computing once, and fitting the device."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ddpm_trainer.commands.latents import Encoder
from ddpm_trainer.config.autoencoder import AutoencoderOptions
from ddpm_trainer.config.fine_tuning import FineTuningOptions
from ddpm_trainer.config.launch import LaunchOptions, named_precision
from ddpm_trainer.config.text_to_image import (
    obstacles_to_caching,
    refuse_contradictions,
    refuse_text_to_image_settings,
    with_new_run_defaults,
    with_precision_of_base,
    with_replacement_vae,
    with_settings_of_lora_file,
)
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.data.columns import Column
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.base import PipelineBackbone
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.frozen import visiting
from ddpm_trainer.pretrained.kohya import LoraFile, load_adapters, read_lora_file
from ddpm_trainer.pretrained.placement import precision_for, set_precision
from ddpm_trainer.pretrained.replacement_vae import replace_vae
from ddpm_trainer.pretrained.text_data import TextData
from ddpm_trainer.training.run import RunContext

_HASH_DIGITS = 16
_CAPTION_SHOWN = 40  # characters


def text_to_image_family(model: DiffusionModel) -> StableDiffusion | None:
    """Return the model's family, if it is one of Stable Diffusion's."""
    family = model.backbone.family if isinstance(model.backbone, PipelineBackbone) else None
    return family if isinstance(family, StableDiffusion) else None


def settle_options(context: RunContext, family: StableDiffusion | None) -> tuple[RunContext, LoraFile | None]:
    """Return the context with a new run's defaults, and any adapters that the run begins with."""
    options, lora_file = context.options, None
    if family is None:
        refuse_text_to_image_settings(options)
        return context, None
    if context.start.resume is None:
        if path := options.section(FineTuningOptions).from_lora:
            lora_file = read_lora_file(Path(path), family)
            rank, alpha = lora_file.widest.rank, lora_file.widest.alpha
            options = with_settings_of_lora_file(
                options, rank, alpha, lora_file.targets, adapts_text=lora_file.adapts_text
            )
        of_launcher = str(context.distributed.accelerator.mixed_precision)
        named = named_precision(options.section(LaunchOptions).mixed_precision, of_launcher)
        options = with_new_run_defaults(options, precision_for(context.distributed.device, named))
    refuse_contradictions(options)
    if context.request.section(FineTuningOptions).base_config and not Path(family.source).is_file():
        raise TrainerError("--base-config is for a base that is a single file, and this one has configs of its own.")
    if (vae := options.section(AutoencoderOptions)).vae:
        options = with_replacement_vae(options, replace_vae(family, vae.vae, vae.vae_revision, vae.vae_fingerprint))
    return replace(context, options=with_precision_of_base(options)), lora_file


def compute_once(context: RunContext, model: DiffusionModel, data: TextData, lora_file: LoraFile | None) -> TextData:
    """Bring a model on the CPU to its precision, and return its data with what can be computed once."""
    family, text, base = text_to_image_family(model), model.spec.conditioning.text, model.spec.base
    assert family and text and base
    distributed = context.distributed
    if lora_file:
        load_adapters(family, lora_file)
    set_precision(family, base.precision or "fp32")

    captions = [caption for bucket in data.training for caption in bucket.captions]
    if cut := family.captions.too_long(captions):
        distributed.warn(
            f"{len(cut):,} of {len(captions):,} captions are cut at the text encoder's {family.token_limit} tokens, "
            f"such as {cut[0][:_CAPTION_SHOWN]!r}..."
        )
    distributed.say(_describe_encoding(context, model))
    if text.cache_text and not context.options.section(LaunchOptions).dry_run:
        with visiting(family.text_module, distributed.device):
            family.captions.cached = _cache_text(context, model, family, data)
    if text.cache_latents:
        with visiting(family.pipeline.vae, distributed.device):
            data = _with_latents(context, model, data)
    return data


def _describe_encoding(context: RunContext, model: DiffusionModel) -> str:
    obstacles, text = obstacles_to_caching(context.options), model.spec.conditioning.text
    assert text and model.spec.base

    def how(key: str) -> str:
        if getattr(text, key):
            return "once"
        return f"at each step, because of {obstacles[key]}" if key in obstacles else "at each step"

    precision = model.spec.base.precision or "fp32"
    return f"Base: frozen weights in {precision}; images encoded {how('cache_latents')}; captions {how('cache_text')}"


def _with_latents(context: RunContext, model: DiffusionModel, data: TextData) -> TextData:
    """Return the data with each image's posterior. A step draws from it by its key, as it would without the cache."""
    assert model.spec.base is not None
    replacement = model.spec.base.autoencoder
    fingerprint = replacement.fingerprint if replacement else model.spec.base.fingerprint

    def shape_of(height: int, width: int) -> tuple[int, ...]:
        channels, *size = model.codec.encoded_shape((model.spec.image.channels, height, width))
        return 2 * channels, *size  # the mean and the standard deviation

    encoder = Encoder(context, f"posterior-{fingerprint}", shape_of, model.codec.precompute)
    trained, held_out = [*data.training, *data.class_images], data.held_out
    encoded = iter(
        encoder.encode_all(
            [bucket.examples for bucket in trained],
            [bucket.examples for bucket in held_out],
            flip=data.augmentation.flip,
        )
    )
    training, class_images, held_out = (
        [replace(bucket, examples=next(encoded)) for bucket in buckets]
        for buckets in (data.training, data.class_images, data.held_out)
    )
    return replace(data, training=training, class_images=class_images, held_out=held_out)


def _cache_text(
    context: RunContext, model: DiffusionModel, family: StableDiffusion, data: TextData
) -> Callable[[str], Condition | None]:
    """Put the embeddings of every caption and of the empty prompt into the store, and return how to look one up."""
    assert model.spec.base is not None
    texts = list(dict.fromkeys(["", *data.captions]))
    none_dropped = torch.zeros(1, dtype=torch.bool, device=context.distributed.device)
    # All that the embeddings depend on. The tokens stand for the texts and the tokenizers.
    tokens = [rows.tolist() for rows in family.captions.tokenize(texts)]
    inputs = (model.spec.base.fingerprint, model.spec.base.precision or "fp32", family.empty_prompt_is_zeros, tokens)
    name = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:_HASH_DIGITS]

    def embed(text: str) -> dict[str, torch.Tensor]:
        fields = family.captions.embed([text], none_dropped)._asdict()  # alone, so that no other affects its rounding
        return {field: value.cpu() for field, value in fields.items() if value is not None}

    shapes = {field: value.shape for field, value in embed("").items()}
    sizes = [math.prod(shape) for shape in shapes.values()]

    def compute(rows: range) -> np.ndarray:
        return np.stack([np.concatenate([each.flatten() for each in embed(texts[row]).values()]) for row in rows])

    folder = data.training[0].examples.store.folder
    column = Column(folder, f"text-{name}", (len(texts), sum(sizes)), chunk_rows=16).open(compute, "encoding captions")
    rows = {text: row for row, text in enumerate(texts)}

    def look_up(text: str) -> Condition | None:
        if text not in rows:
            return None
        parts = torch.tensor(column[rows[text]]).split(sizes)
        return Condition(**{field: part.view(shapes[field]) for field, part in zip(shapes, parts, strict=True)})

    return look_up
