"""The settings of a text-to-image run that follow from its base, from a kohya project, and from --from-lora."""

from dataclasses import replace
from pathlib import Path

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
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.section import FlatSettings, flag, without
from ddpm_trainer.data.kohya_project import Project, read_project
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.pretrained.autoencoders import replace_vae
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL
from ddpm_trainer.pretrained.families.text_to_image import TextToImage
from ddpm_trainer.pretrained.lora_file import LoraFile, read_lora_file
from ddpm_trainer.pretrained.precision import precision_for
from ddpm_trainer.training.run import RunContext


def with_project(context: RunContext, family: TextToImage) -> tuple[RunContext, Project | None]:
    """Return the context with the folders and the settings of a kohya project, if --data is one or was."""
    options, distributed, is_new = context.options, context.distributed, context.start.resume is None
    data, known = options.section(ReadingOptions).data, options.section(TextOptions).kohya_project
    if not (is_new or known):  # a run goes on reading its data as it began
        return context, None
    if not (project := read_project(data)):
        project = read_project(known)
        return context, project if project and project.subject.location == data else None

    found: FlatSettings = {"kohya_project": str(project.path), "data": project.subject.location}
    if project.regularisation and not options.is_given("class_data"):
        found["class_data"] = project.regularisation.location
        distributed.say(f"Class images: the project's regularisation images, {found['class_data']}")
    settings, notes = {"folder_repeats": True} | project.settings, list(project.notes)
    if settings.get("shuffle_tags") and not family.keeps_text_encoders:
        settings = without(settings, "shuffle_tags")
        notes.append(f"shuffle_caption in {project.path.name} is not followed, since this model's text is cached.")
    if is_new:
        checked = Layer.checked(settings, options.sections, str(project.path))
        options = replace(options, defaults=options.defaults.under(checked, options.sections))
        for note in notes:
            distributed.warn(note)
    return replace(context, options=options.with_found(found)), project


def settle_options(context: RunContext, family: TextToImage, base: ModelSpec) -> tuple[RunContext, LoraFile | None]:
    """Return the context with what reading the data depends on, and any adapters that a new run begins with."""
    options, lora_file = context.options, None
    if context.start.resume is None:
        if path := options.section(LoraOptions).from_lora:
            lora_file = read_lora_file(Path(path), family)
            options = _with_settings_of(lora_file, options, family)
        assert base.conditioning.text
        options = options.with_defaults({"clip_skip": base.conditioning.text.clip_skip, "caption_marks": True})
        of_launcher = str(context.distributed.accelerator.mixed_precision)
        named = named_precision(options.section(LaunchOptions).mixed_precision, of_launcher)
        options = _with_what_is_possible(options, precision_for(context.distributed.device, named))
    _refuse_what_the_base_rules_out(options, family, base)
    for cache, obstacle in obstacles_to_caching(options).items():
        if getattr(options.section(TextOptions), cache):
            raise TrainerError(f"{flag(cache)} cannot go with {obstacle}, which changes what is encoded at each step.")
    if options.section(TextOptions).loss_mask and options.section(ReadingOptions).crops:
        raise TrainerError("--loss-mask cannot go with --crops.")
    if context.request.section(FineTuningOptions).base_config and not Path(family.source).is_file():
        raise TrainerError("--base-config is for a base that is a single file, and this one has configs of its own.")
    if isinstance(family, StableDiffusion) and (vae := options.section(AutoencoderOptions)).vae:
        options = options.with_found(replace_vae(family, vae).given())
    family.refuse_if_incomplete()
    return replace(context, options=_with_precision_of_base(options)), lora_file


def _refuse_what_the_base_rules_out(options: Layers, family: TextToImage, base: ModelSpec) -> None:
    text, typed = options.section(TextOptions), options.typed.section(ObjectiveOptions).given()
    for key in ("prediction", "zero_terminal_snr") if base.objective.objective == "ddpm" else ():
        stated = getattr(base.objective, key)
        # A single file often does not say, so a flag may. A file that asks for zero terminal SNR has said.
        if typed.get(key, stated) != stated and (stated is True or base.base or not Path(family.source).is_file()):
            raise TrainerError(f"The model of --from decides {flag(key)} ({stated}). Leave it out.")
    if isinstance(family, StableDiffusion):
        family.check_clip_skip(text.clip_skip)
        if options.section(LoraOptions).quantize_base:
            raise TrainerError("--quantize-base is for flow transformers. Stable Diffusion stays in half precision.")
        return
    ruled_out = {
        "--train-text-encoder": text.train_text_encoder,
        "--shuffle-tags": text.shuffle_tags,
        "--no-cache-text": not text.cache_text,
    }
    if asked := next((name for name, is_asked in ruled_out.items() if is_asked), None):
        raise TrainerError(f"This model's text encoder is unloaded before training begins, which rules out {asked}.")
    if (vae := options.section(AutoencoderOptions).vae) or text.clip_skip != 1:
        raise TrainerError(f"{'--vae' if vae else '--clip-skip'} is for Stable Diffusion. Leave it out.")
    if options.section(LoraOptions).quantize_base:
        import_extra("bitsandbytes", "quantize")


def obstacles_to_caching(options: Layers) -> dict[str, str]:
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
    chose_one_size = height != width or options.is_given("fit") or bool(options.section(TextOptions).class_data)
    chose_one_size |= bool(options.section(ReadingOptions).crops)
    obstacles = obstacles_to_caching(options)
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


def _with_settings_of(file: LoraFile, options: Layers, family: TextToImage) -> Layers:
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
    # kohya's scripts note a clip skip for every model, and use it for Stable Diffusion 1 alone.
    if file.clip_skip and isinstance(family, StableDiffusion) and not isinstance(family, StableDiffusionXL):
        of_file["clip_skip"] = file.clip_skip
    return options.with_defaults(of_file).with_found({"lora_targets": list(dict.fromkeys([*further, *file.targets]))})
