"""The defaults of a new fine-tune of Stable Diffusion, and the settings that rule some of them out."""

from dataclasses import replace

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import CLIP_PROJECTIONS, BasePrecision, FineTuningOptions, ReplacementVae
from ddpm_trainer.config.flat import FlatSettings
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.section import flag
from ddpm_trainer.config.text import TextOptions, resolve_captions
from ddpm_trainer.errors import TrainerError


def obstacles_to_caching(options: Layers) -> dict[str, str]:
    """Return the flag that rules out `cache_latents` or `cache_text`, for each that is ruled out."""
    text, usage = options.section(TextOptions), options.section(UsageOptions)
    obstacles = [
        ("cache_latents", "shift", usage.shift),
        ("cache_text", "shuffle_tags", text.shuffle_tags),
        ("cache_text", "train_text_encoder", text.train_text_encoder),
    ]
    return {cache: flag(key) for cache, key, is_set in obstacles if is_set}


def with_new_run_defaults(options: Layers, precision: BasePrecision) -> Layers:
    """Return the options over the defaults that release 1's runs did not have. `precision` suits the device."""
    given = options.merged_given
    height, width = given.section(ReadingOptions).image_size or (1, 1)
    # Class images would have to be cropped and encoded once for each bucket.
    chose_one_size = height != width or "fit" in given.flat or "class_data" in given.flat
    obstacles = obstacles_to_caching(options)
    defaults: FlatSettings = {
        "buckets": not chose_one_size,
        "cache_latents": "cache_latents" not in obstacles,
        "cache_text": "cache_text" not in obstacles,
        "base_precision": precision,
    }
    return options.over(Layer(defaults | options.stored.flat))


def with_precision_of_base(options: Layers) -> Layers:
    """Return the options with the mixed precision that goes with a half-precision base. fp16 needs its scaled loss."""
    precision = options.section(FineTuningOptions).base_precision
    if precision in (None, "fp32"):
        return options
    if (asked := options.section(LaunchOptions).mixed_precision) not in (None, precision):
        needed = "fp32" if asked == "no" else f"{asked} or fp32"
        raise TrainerError(f"--mixed-precision {asked} needs --base-precision {needed}, and that is {precision}.")
    return replace(options, given=(*options.given, Layer({"mixed_precision": precision})))


def with_settings_of_lora_file(
    options: Layers, rank: int, alpha: float, targets: tuple[str, ...], *, adapts_text: bool
) -> Layers:
    """Return the options over those of --from-lora. A run may have a higher rank or more layers, but not less."""
    tuning, given = options.section(FineTuningOptions), options.merged_given.flat
    if (tuning.lora_rank or rank) < rank:
        raise TrainerError(f"The file of --from-lora has rank {rank}, so --lora-rank cannot be lower.")
    if adapts_text and given.get("train_text_encoder") is False:
        raise TrainerError(
            "The file of --from-lora adapts the text encoder, so --no-train-text-encoder would lose that."
        )
    begins_text_adapters = given.get("train_text_encoder") and not adapts_text
    further = tuning.lora_targets or (CLIP_PROJECTIONS if begins_text_adapters else ())
    all_targets = list(dict.fromkeys([*further, *targets]))
    of_file: FlatSettings = {"lora_rank": rank, "lora_alpha": alpha, "train_text_encoder": adapts_text}
    options = options.over(Layer(options.stored.flat | of_file))
    return replace(options, given=(*options.given, Layer({"lora_targets": all_targets})))


def with_replacement_vae(options: Layers, vae: ReplacementVae) -> Layers:
    """Return the options with a record of the autoencoder that --vae has led to."""
    return replace(options, given=(*options.given, Layer(vae.to_flat())))


def with_accumulation(options: Layers, accumulate: int) -> Layers:
    return options.over(Layer(options.stored.flat | {"accumulate": accumulate}))


def refuse_text_to_image_settings(options: Layers) -> None:
    """Raise for a setting that only a base of Stable Diffusion has a use for."""
    if stray := [
        key for key in ("from_lora", "base_precision", "base_config", "buckets") if options.merged.flat.get(key)
    ]:
        raise TrainerError(f"{flag(stray[0])} needs --from a text-to-image pipeline.")


def refuse_contradictions(options: Layers) -> None:
    """Raise for settings of a text-to-image run that cannot go together. This can be asked before the data is read."""
    text = options.section(TextOptions)
    resolve_captions(text)
    for cache, obstacle in obstacles_to_caching(options).items():
        if getattr(text, cache):
            raise TrainerError(f"{flag(cache)} cannot go with {obstacle}, which changes what is encoded at each step.")
