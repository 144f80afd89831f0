"""Loading a diffusers pipeline as one of our models, and bringing it to the device."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.hub import import_quietly, reason_for
from ddpm_trainer.core.locations import is_hub_model, split_revision
from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.autoencoders import replace_vae
from ddpm_trainer.pretrained.families.base import PIPELINE_INDEX, Family, PipelineBackbone
from ddpm_trainer.pretrained.families.flow import FlowTransformer
from ddpm_trainer.pretrained.families.flux2 import Flux2Klein
from ddpm_trainer.pretrained.families.qwen_image import QwenImage
from ddpm_trainer.pretrained.families.sana import Sana
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL
from ddpm_trainer.pretrained.families.text_to_image import TextToImage
from ddpm_trainer.pretrained.families.unconditional import Unconditional
from ddpm_trainer.pretrained.families.z_image import ZImage
from ddpm_trainer.pretrained.precision import DTYPES, cast, precision_for, quantize
from ddpm_trainer.pretrained.single_file import family_of_file, load_stable_diffusion, load_transformer

FAMILIES: tuple[type[Family], ...] = (
    *(Unconditional, StableDiffusion, StableDiffusionXL),
    *(Flux2Klein, ZImage, QwenImage, Sana),
)


def load_pipeline(source: str, config: str | None = None) -> DiffusionModel:
    """Return the pipeline in a folder, in a single file or on the Hugging Face Hub.

    `config` is for a single file: see --base-config. Only stock classes are built, so no code of the model's is run.
    Weights that are stored in half precision stay so.
    """
    for library in ("diffusers", "transformers"):
        import_quietly(library)
    try:
        family = _load_single_file(Path(source), config) if Path(source).is_file() else _load_repository(source)
    except (OSError, ValueError, AttributeError) as error:
        place = "" if Path(source).exists() else f"there is no {Path(source).absolute()}, and from the Hub: "
        raise TrainerError(f"Cannot load {source}: {place}{reason_for(error)}") from error
    return _compose(family, family.spec()).eval()


def _load_single_file(path: Path, config: str | None) -> Family:
    if config:
        folder = _config_folder(config)
        if issubclass(_family_at(str(folder))[0], FlowTransformer):
            family = _load_repository(config, denoiser=load_transformer(path, folder))
            family.source = str(path)
            return family
    kind = family_of_file(path, has_config=config is not None)
    return load_stable_diffusion(kind, path, _config_folder(config or kind.usual_configs))


def _load_repository(source: str, **given: Any) -> Family:
    """Return the pipeline in a folder or on the Hub, around any `denoiser` that is given in place of its own."""
    kind, pipeline_class, commit = _family_at(source)
    name, revision = split_revision(source) if is_hub_model(source) else (source, None)
    unwanted = kind.loading_options() | ({kind.denoiser_name: None} if given else {})

    def load(variant: str | None) -> Family:
        if not is_hub_model(source):
            return kind.open(pipeline_class, Path(source), variant, source, **given)
        folder = pipeline_class.download(name, revision=revision, variant=variant, **unwanted)
        return kind.open(pipeline_class, Path(folder), variant, f"{name}@{commit}" if commit else source, **given)

    try:
        return load(None)
    except (OSError, ValueError) as plain_error:
        try:
            family = load("fp16")  # many repositories have only these
        except (OSError, ValueError) as error:
            causes = f"{first_line(plain_error)} With fp16 weights: {first_line(error)}"
            raise TrainerError(f"Cannot load {source}: {causes}") from error
    family.variant = "fp16"
    return family


def _family_at(source: str) -> tuple[type[Family], Any, str | None]:
    """Return the family of the pipeline in a folder or on the Hub, its class in diffusers, and any commit."""
    diffusers = import_extra("diffusers", "pretrained")
    name, revision = split_revision(source) if is_hub_model(source) else (source, None)
    index, commit = diffusers.DiffusionPipeline.load_config(name, revision=revision, return_commit_hash=True)
    families = {name: family for family in FAMILIES for name in family.class_names}
    if (class_name := index.get("_class_name")) not in families:
        *others, last = families
        raise TrainerError(f"{source} is a {class_name}. Supported are {', '.join(others)} and {last}.")
    return families[class_name], getattr(diffusers, class_name), commit


def _config_folder(config: str) -> Path:
    """Return a folder with the configs and tokenizers of a pipeline. No weights are downloaded."""
    if not is_hub_model(config):
        if not Path(config, PIPELINE_INDEX).is_file():
            raise TrainerError(f"--base-config must be a diffusers pipeline, and {config} has no model_index.json.")
        return Path(config)
    name, revision = split_revision(config)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.txt"]))
    except OSError as error:
        raise TrainerError(
            f"A single file needs the configs and tokenizers of {config}, and from the Hub: {first_line(error)} "
            "--base-config names a diffusers pipeline that has them."
        ) from error


def build_fine_tune(family: Family, spec: ModelSpec) -> DiffusionModel:
    """Return a model of the pipeline's own modules, in which only the spec's parameter groups train."""
    family.check_size(spec.image.image_size)
    wanted = spec.autoencoder
    if wanted and isinstance(family, StableDiffusion) and family.replacement_vae != wanted:
        replace_vae(family, wanted)
    model = _compose(family, spec)
    for module in family.modules:
        module.requires_grad_(requires_grad=False)
    if spec.lora is None:
        for module in model.groups().values():
            module.float().requires_grad_()
        for module in family.unused_modules():
            module.requires_grad_(requires_grad=False)
    if spec.network.activation_checkpointing:
        family.denoiser.enable_gradient_checkpointing()
    return model


def _compose(family: Family, spec: ModelSpec) -> DiffusionModel:
    parts = family.objective(spec), family.codec(spec), family.conditioner(spec)
    return DiffusionModel(spec, PipelineBackbone(family), *parts)


def cast_text_encoders(family: TextToImage, frozen: torch.dtype, trained: torch.dtype) -> None:
    family.text_dtype = frozen
    for encoder in family.text_encoders.values():
        cast(encoder, frozen, trained)


def place_denoiser(
    family: TextToImage, spec: ModelSpec, frozen: torch.dtype, trained: torch.dtype, device: torch.device
) -> None:
    """Put the denoiser on the device. Until now its weights were only mapped, so this is when they are read."""
    if spec.lora and spec.lora.quantize_base:
        quantize(family.denoiser, frozen, device)
    # A full fine-tune's unused layers would otherwise be the only ones in half precision.
    cast(family.denoiser, frozen if spec.lora else trained, trained, device)


def ready_to_sample(
    model: DiffusionModel, device: torch.device | str, request: ConditionRequest | None = None
) -> DiffusionModel:
    """Return a loaded model on the device. One that draws from text gets the precision that suits it there.

    The prompts of any `request` are encoded first, while the denoiser takes no memory.
    """
    if isinstance(model.backbone, PipelineBackbone) and isinstance(family := model.backbone.family, TextToImage):
        family.refuse_if_incomplete()
        device = torch.device(device)
        dtype = DTYPES[precision_for(device)]
        cast_text_encoders(family, dtype, dtype)
        if request and request.prompt and not family.keeps_text_encoders:
            family.captions.prepare([*family.captions.typed_prompts(request), request.negative_prompt], device)
        place_denoiser(family, model.spec, dtype, dtype, device)
    return model.to(device)
