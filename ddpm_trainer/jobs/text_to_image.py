"""The job of fine-tuning a text-to-image model: its captions and buckets, and what is computed once."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ddpm_trainer.config.conditioning import TextOptions
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.data.captioned import CaptionedBatches
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.images.bucket_sizes import bucket_sizes
from ddpm_trainer.data.kohya_project import Project
from ddpm_trainer.data.sources.folders import REPEAT_COUNTS_NOTE
from ddpm_trainer.jobs.data import MOST_VALIDATED, open_data, reader_for
from ddpm_trainer.jobs.diffusion import diffusion_job
from ddpm_trainer.jobs.latents import Encoder
from ddpm_trainer.jobs.settings import refuse_early, resolve_model
from ddpm_trainer.jobs.text_settings import obstacles_to_caching, settle_options, with_project
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.base import PipelineBackbone
from ddpm_trainer.pretrained.families.text_to_image import TextToImage, visiting
from ddpm_trainer.pretrained.lora_file import load_adapters
from ddpm_trainer.pretrained.pipelines import cast_text_encoders, place_denoiser
from ddpm_trainer.pretrained.precision import DTYPES
from ddpm_trainer.pretrained.text_data import TextData, read_text_data
from ddpm_trainer.training.preparation import Job
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights.build import build_model
from ddpm_trainer.weights.load import Base

_VALIDATION_BATCH = 2
_MOST_CAPTIONS_CACHED_BY_DEFAULT = 10_000  # 6 GB for SDXL
_CAPTION_SHOWN = 40  # characters


def text_to_image_job(context: RunContext, base: Base) -> Job:
    assert isinstance(base.model.backbone, PipelineBackbone)
    family = base.model.backbone.family
    assert isinstance(family, TextToImage)
    context, project = with_project(context, family)
    context, lora_file = settle_options(context, family, base.model.spec)
    refuse_early(context)
    if context.start.resume is None and (advice := family.advice()):
        context.distributed.warn(advice)
    context, dataset, data = _open_text_data(context, base, family, project)
    context, spec = resolve_model(context, dataset, base)
    seed = context.options.section(ScheduleOptions).seed
    model = build_model(spec, base.model, seed)
    if lora_file:
        load_adapters(family, lora_file)
    data = _compute_once(context, model, family, data)
    validation = CaptionedBatches(data.held_out, MOST_VALIDATED, _VALIDATION_BATCH, seed) if data.held_out else None
    return replace(diffusion_job(context, model, dataset, base), data=data.stream, validation=validation)


def _open_text_data(
    context: RunContext, base: Base, family: TextToImage, project: Project | None
) -> tuple[RunContext, Dataset, TextData]:
    """Return the images, how this family sees them, and the context with what was found in both."""
    options, distributed = context.options, context.distributed
    reading, text = options.section(ReadingOptions), options.section(TextOptions)
    image_size = reading.image_size or family.native_size
    family.check_size(image_size)
    buckets = bucket_sizes(image_size, family.size_multiple) if text.buckets else ()
    reader = replace(
        reader_for(context, base), buckets=buckets, warn=partial(_warn_unless_of_repeats, distributed.warn)
    )
    context, dataset = open_data(context, reader, with_captions=text.instance_prompt is None)
    data = read_text_data(dataset, text, reading, reader, project)
    is_optional = family.keeps_text_encoders and not context.start.resume and not options.is_given("cache_text")
    if text.cache_text and is_optional:
        data = _without_a_huge_cache(data, distributed.say)
    return context.with_found(data.options.given()), dataset, data


def _warn_unless_of_repeats(warn: Callable[[str], None], message: str) -> None:
    """Leave out the reader's note on 10_name folders. `read_text_data` gives its own, if one is due."""
    if REPEAT_COUNTS_NOTE not in message:
        warn(message)


def _without_a_huge_cache(data: TextData, say: Callable[[str], None]) -> TextData:
    if (count := len(data.captions)) <= _MOST_CAPTIONS_CACHED_BY_DEFAULT:
        return data
    say(f"The embeddings of {count:,} captions would take gigabytes, so they are cached only with --cache-text.")
    return replace(data, options=data.options.but(cache_text=False))


def _compute_once(context: RunContext, model: DiffusionModel, family: TextToImage, data: TextData) -> TextData:
    """Return the data with what can be computed once. The encoders have the device first, and then the denoiser."""
    text, base, distributed = model.spec.conditioning.text, model.spec.base, context.distributed
    assert text and base
    frozen = DTYPES[base.base_precision]
    cast_text_encoders(family, frozen, trained=torch.float32)

    captions = [caption for bucket in data.training for caption in bucket.captions]
    if cut := family.captions.too_long(captions):
        distributed.warn(
            f"{len(cut):,} of {len(captions):,} captions are cut at the text encoder's {family.token_limit} tokens, "
            f"such as {cut[0][:_CAPTION_SHOWN]!r}..."
        )
    distributed.say(_describe_base(context, model))
    if text.cache_text:
        _cache_text(context, model, family, data)
    if text.cache_latents:
        with visiting(family.pipeline.vae, distributed.device):
            data = _with_latents(context, model, family, data)
    place_denoiser(family, model.spec, frozen, torch.float32, distributed.device)
    return data


def _describe_base(context: RunContext, model: DiffusionModel) -> str:
    obstacles, text = obstacles_to_caching(context.options), model.spec.conditioning.text
    assert text and model.spec.base

    def how(key: str) -> str:
        if getattr(text, key):
            return "once"
        return f"at each step, because of {obstacles[key]}" if key in obstacles else "at each step"

    spec, objective = model.spec, model.spec.objective
    if objective.objective == "flow":
        learnt = f"predicts the velocity, at a noise shift of {objective.noise_shift:g}"
    else:
        learnt = f"predicts {objective.prediction}{', with zero terminal SNR' if objective.zero_terminal_snr else ''}"
    phrases = [
        learnt + (f", at a clip skip of {text.clip_skip}" if text.clip_skip > 1 else ""),
        f"frozen weights in {'4 bits' if spec.lora and spec.lora.quantize_base else model.spec.base.base_precision}",
        f"images encoded {how('cache_latents')}",
        f"captions {how('cache_text')}",
    ]
    return f"Base: {'; '.join(phrases)}"


def _with_latents(context: RunContext, model: DiffusionModel, family: TextToImage, data: TextData) -> TextData:
    """Return the data with each image's posterior. A step draws from it by its key, as it would without the cache."""
    assert model.spec.base is not None
    replacement = model.spec.autoencoder
    fingerprint = replacement.vae_fingerprint if replacement else model.spec.base.base_fingerprint

    def shape_of(height: int, width: int) -> tuple[int, ...]:
        channels, *size = model.codec.encoded_shape((model.spec.image.channels, height, width))
        return family.autoencoder().moments * channels, *size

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


def _cache_text(context: RunContext, model: DiffusionModel, family: TextToImage, data: TextData) -> None:
    """Put the embeddings of every caption, of the grids' prompts and of the empty prompt beside the store."""
    assert model.spec.base is not None
    device, captions = context.distributed.device, family.captions
    texts = [*data.captions, *captions.typed_prompts(model.spec.conditioning.previews())]
    if context.options.section(LaunchOptions).dry_run:
        captions.prepare(texts[-1:], device).stand_in(texts[-1], texts)
        return
    captions.keep_in(data.training[0].examples.store.folder / f"text-{hash_of(model.spec.base.base_fingerprint)}")
    captions.prepare(texts, device)
