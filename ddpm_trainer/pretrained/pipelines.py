"""Loading a diffusers pipeline as one of our models, and the precision in which its frozen weights are kept."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from ddpm_trainer.config.fine_tuning import BasePrecision
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.devices import is_ampere_or_later
from ddpm_trainer.core.hub import import_quietly, reason_for
from ddpm_trainer.core.locations import is_hub_model, split_revision
from ddpm_trainer.diffusion.objectives import Ddpm
from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.autoencoders import replace_vae
from ddpm_trainer.pretrained.families.base import Family, PipelineBackbone
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL
from ddpm_trainer.pretrained.families.unconditional import Unconditional
from ddpm_trainer.pretrained.single_file import load_single_file

FAMILIES: tuple[type[Family], ...] = (Unconditional, StableDiffusion, StableDiffusionXL)
PIPELINE_INDEX = "model_index.json"
DTYPES: dict[BasePrecision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_pipeline(source: str, config: str | None = None) -> DiffusionModel:
    """Return the pipeline in a folder, in a single file or on the Hugging Face Hub.

    `config` is for a single file: see --base-config. Only stock classes are built, so no code of the model's is run.
    Weights that are stored in half precision stay so.
    """
    for library in ("diffusers", "transformers"):
        import_quietly(library)
    try:
        if Path(source).is_file():
            family = load_single_file(Path(source), config and _config_folder(config))
        else:
            family = _load_repository(source)
    except (OSError, ValueError, AttributeError) as error:
        place = "" if Path(source).exists() else f"there is no {Path(source).absolute()}, and from the Hub: "
        raise TrainerError(f"Cannot load {source}: {place}{reason_for(error)}") from error
    return _compose(family, family.spec()).eval()


def _load_repository(source: str) -> Family:
    diffusers = import_extra("diffusers", "pretrained")
    name, revision = split_revision(source) if is_hub_model(source) else (source, None)
    index, commit = diffusers.DiffusionPipeline.load_config(name, revision=revision, return_commit_hash=True)
    kind = _family_of(index.get("_class_name"), source)
    pinned = f"{name}@{commit}" if is_hub_model(source) and commit else source

    def load(**options: Any) -> Any:
        pipeline_class = getattr(diffusers, index["_class_name"])
        return pipeline_class.from_pretrained(name, revision=revision, **options, **kind.loading_options())

    try:
        return kind(load(dtype=torch.float32), pinned)
    except (OSError, ValueError) as plain_error:
        try:
            family = kind(load(variant="fp16", dtype=torch.float16), pinned)  # many repositories have only these
        except (OSError, ValueError) as error:
            causes = f"{first_line(plain_error)} With fp16 weights: {first_line(error)}"
            raise TrainerError(f"Cannot load {source}: {causes}") from error
    family.variant = "fp16"
    return family


def _config_folder(config: str) -> str:
    """Return a folder with the configs and tokenizers of a pipeline. No weights are downloaded."""
    if is_hub_model(config):
        name, revision = split_revision(config)
        return snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.txt"])
    if not Path(config, PIPELINE_INDEX).is_file():
        raise TrainerError(f"--base-config must be a diffusers pipeline, and {config} has no model_index.json.")
    return config


def _family_of(class_name: str, source: str) -> type[Family]:
    families = {name: family for family in FAMILIES for name in family.class_names}
    if class_name not in families:
        *others, last = families
        raise TrainerError(f"{source} is a {class_name}. Supported are {', '.join(others)} and {last}.")
    return families[class_name]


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
        family.pipeline.unet.enable_gradient_checkpointing()
    return model


def _compose(family: Family, spec: ModelSpec) -> DiffusionModel:
    alpha_bar = family.scheduler.alphas_cumprod
    if spec.objective.min_snr and alpha_bar[-1] == 0:
        raise TrainerError("--min-snr would give no weight to this model's last timestep, which is pure noise.")
    objective = Ddpm(alpha_bar, spec.objective.prediction, spec.objective.min_snr)
    return DiffusionModel(spec, PipelineBackbone(family), objective, family.codec(spec), family.conditioner(spec))


def precision_for(device: torch.device, mixed_precision: str | None = None) -> BasePrecision:
    """Return the precision that suits Stable Diffusion's frozen weights on a device, under any that the user named."""
    if device.type != "cuda" or mixed_precision == "no":
        return "fp32"  # most CPUs only emulate the others
    if mixed_precision:
        return "fp16" if mixed_precision == "fp16" else "bf16"
    return "bf16" if is_ampere_or_later(device) else "fp16"


def set_precision(family: Family, precision: BasePrecision) -> None:
    """Put the frozen weights of the denoiser and the text encoders in this precision, and the others in fp32.

    The autoencoder is always in fp32, since SDXL's overflows in fp16.
    """
    for module in (family.pipeline.unet, *family.text_encoders.values()):
        for parameter in module.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else DTYPES[precision])


def ready_to_sample(model: DiffusionModel, device: torch.device | str) -> DiffusionModel:
    """Return a loaded model on the device. Stable Diffusion gets the precision that suits it there."""
    if isinstance(model.backbone, PipelineBackbone) and (family := model.backbone.family).text_encoders:
        dtype = DTYPES[precision_for(torch.device(device))]
        for module in (family.pipeline.unet, *family.text_encoders.values()):
            module.to(dtype)
    return model.to(device)
