"""The job of fine-tuning Stable Diffusion: its settings, its captions and buckets, and what is computed once."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ddpm_trainer.config.conditioning import TextOptions
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import (
    CLIP_PROJECTIONS,
    AutoencoderOptions,
    BasePrecision,
    FineTuningOptions,
    LoraOptions,
)
from ddpm_trainer.config.launch import LaunchOptions, named_precision
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.data.captioned import CaptionedBatches
from ddpm_trainer.data.columns import Column
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.images.resize import bucket_sizes
from ddpm_trainer.data.sources.folders import REPEAT_COUNTS_NOTE
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.jobs.data import MOST_VALIDATED, open_data, reader_for
from ddpm_trainer.jobs.diffusion import diffusion_job
from ddpm_trainer.jobs.latents import Encoder
from ddpm_trainer.jobs.settings import refuse_early, resolve_model
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.autoencoders import replace_vae
from ddpm_trainer.pretrained.families.base import PipelineBackbone
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion, visiting
from ddpm_trainer.pretrained.kohya import LoraFile, load_adapters, read_lora_file
from ddpm_trainer.pretrained.pipelines import precision_for, set_precision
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
    assert isinstance(family, StableDiffusion)
    context, lora_file = _settle_options(context, family)
    refuse_early(context)
    context, dataset, data = _open_text_data(context, base, family)
    context, spec = resolve_model(context, dataset, base)
    seed = context.options.section(ScheduleOptions).seed
    model = build_model(spec, base.model, seed)
    if lora_file:
        load_adapters(family, lora_file)
    data = _compute_once(context, model, family, data)  # while the model is on the CPU, and the device is free
    validation = CaptionedBatches(data.held_out, MOST_VALIDATED, _VALIDATION_BATCH, seed) if data.held_out else None
    return replace(diffusion_job(context, model, dataset, base), data=data.stream, validation=validation)


def _settle_options(context: RunContext, family: StableDiffusion) -> tuple[RunContext, LoraFile | None]:
    """Return the context with what reading the data depends on, and any adapters that a new run begins with."""
    options, lora_file = context.options, None
    if context.start.resume is None:
        if path := options.section(LoraOptions).from_lora:
            lora_file = read_lora_file(Path(path), family)
            options = _with_settings_of(lora_file, options)
        of_launcher = str(context.distributed.accelerator.mixed_precision)
        named = named_precision(options.section(LaunchOptions).mixed_precision, of_launcher)
        options = _with_what_is_possible(options, precision_for(context.distributed.device, named))
    for cache, obstacle in _obstacles_to_caching(options).items():
        if getattr(options.section(TextOptions), cache):
            raise TrainerError(f"{flag(cache)} cannot go with {obstacle}, which changes what is encoded at each step.")
    if context.request.section(FineTuningOptions).base_config and not Path(family.source).is_file():
        raise TrainerError("--base-config is for a base that is a single file, and this one has configs of its own.")
    if (vae := options.section(AutoencoderOptions)).vae:
        options = options.with_found(replace_vae(family, vae).given())
    return replace(context, options=_with_precision_of_base(options)), lora_file


def _obstacles_to_caching(options: Layers) -> dict[str, str]:
    """Return the flag that rules out `cache_latents` or `cache_text`, for each that is ruled out."""
    text, usage = options.section(TextOptions), options.section(UsageOptions)
    obstacles = [
        ("cache_latents", "shift", usage.shift),
        ("cache_text", "shuffle_tags", text.shuffle_tags),
        ("cache_text", "train_text_encoder", text.train_text_encoder),
    ]
    return {cache: flag(key) for cache, key, is_set in obstacles if is_set}


def _with_what_is_possible(options: Layers, precision: BasePrecision) -> Layers:
    """Return the options with buckets and caches unless something rules them out. `precision` suits the device."""
    height, width = options.merged_given.section(ReadingOptions).image_size or (1, 1)
    # Class images would have to be cropped and encoded once for each bucket.
    chose_one_size = height != width or options.is_given("fit") or options.is_given("class_data")
    chose_one_size |= bool(options.section(ReadingOptions).crops)
    obstacles = _obstacles_to_caching(options)
    caches = {cache: cache not in obstacles for cache in ("cache_latents", "cache_text")}
    return options.with_defaults(caches | {"buckets": not chose_one_size, "base_precision": precision})


def _with_precision_of_base(options: Layers) -> Layers:
    """Return the options with the mixed precision that goes with a half-precision base. fp16 needs its scaled loss."""
    precision = options.section(FineTuningOptions).base_precision
    if precision == "fp32":
        return options
    if (asked := options.section(LaunchOptions).mixed_precision) not in (None, precision):
        needed = "fp32" if asked == "no" else f"{asked} or fp32"
        raise TrainerError(f"--mixed-precision {asked} needs --base-precision {needed}, and that is {precision}.")
    return options.with_found({"mixed_precision": precision})


def _with_settings_of(file: LoraFile, options: Layers) -> Layers:
    """Return the options over those of --from-lora. A run may have a higher rank or more layers, but not less."""
    lora, trains_text = options.section(LoraOptions), options.merged_given.section(TextOptions).train_text_encoder
    rank = file.widest.rank
    if (lora.lora_rank or rank) < rank:
        raise TrainerError(f"The file of --from-lora has rank {rank}, so --lora-rank cannot be lower.")
    if file.adapts_text and options.is_given("train_text_encoder") and not trains_text:
        raise TrainerError(
            "The file of --from-lora adapts the text encoder, so --no-train-text-encoder would lose that."
        )
    further = lora.lora_targets or (CLIP_PROJECTIONS if trains_text and not file.adapts_text else ())
    of_file = {"lora_rank": rank, "lora_alpha": file.widest.alpha, "train_text_encoder": file.adapts_text}
    return options.with_defaults(of_file).with_found({"lora_targets": list(dict.fromkeys([*further, *file.targets]))})


def _open_text_data(context: RunContext, base: Base, family: StableDiffusion) -> tuple[RunContext, Dataset, TextData]:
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
    data = read_text_data(dataset, text, reading, reader)
    if text.cache_text and not context.start.resume and not options.is_given("cache_text"):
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


def _compute_once(context: RunContext, model: DiffusionModel, family: StableDiffusion, data: TextData) -> TextData:
    """Bring the model to its precision, and return its data with what can be computed once."""
    text, base, distributed = model.spec.conditioning.text, model.spec.base, context.distributed
    assert text and base
    set_precision(family, base.base_precision)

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
    obstacles, text = _obstacles_to_caching(context.options), model.spec.conditioning.text
    assert text and model.spec.base

    def how(key: str) -> str:
        if getattr(text, key):
            return "once"
        return f"at each step, because of {obstacles[key]}" if key in obstacles else "at each step"

    precision = model.spec.base.base_precision
    return f"Base: frozen weights in {precision}; images encoded {how('cache_latents')}; captions {how('cache_text')}"


def _with_latents(context: RunContext, model: DiffusionModel, data: TextData) -> TextData:
    """Return the data with each image's posterior. A step draws from it by its key, as it would without the cache."""
    assert model.spec.base is not None
    replacement = model.spec.autoencoder
    fingerprint = replacement.vae_fingerprint if replacement else model.spec.base.base_fingerprint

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
    base = model.spec.base
    assert base is not None
    texts = list(dict.fromkeys(["", *data.captions]))
    none_dropped = torch.zeros(1, dtype=torch.bool, device=context.distributed.device)
    # All that the embeddings depend on. The tokens stand for the texts and the tokenizers.
    tokens = [rows.tolist() for rows in family.captions.tokenize(texts)]
    name = hash_of((base.base_fingerprint, base.base_precision, family.empty_prompt_is_zeros, tokens), digits=16)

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
