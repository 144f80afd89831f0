"""Loading a diffusers pipeline as one of our models."""

import warnings
from pathlib import Path

import torch

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import PretrainedDdpmSpec
from ddpm_trainer.diffusion.objectives import Ddpm
from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.base import Family, PipelineBackbone
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.unconditional import Unconditional

FAMILIES: tuple[type[Family], ...] = (Unconditional, StableDiffusion)


def load_pipeline(source: str) -> DiffusionModel:
    """Return a pipeline by its path or its name on the Hugging Face Hub.

    Only stock classes are built, so no code of the model's is run.
    """
    diffusers = import_extra("diffusers", "pretrained")
    diffusers.utils.logging.disable_progress_bar()
    diffusers.utils.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks`")  # diffusers' own call, which no user can mend
    try:
        class_name = diffusers.DiffusionPipeline.load_config(source).get("_class_name")
        kind = _family_of(class_name, source)
        pipeline = getattr(diffusers, class_name).from_pretrained(source, dtype=torch.float32, **kind.loading_options())
    except (OSError, ValueError, AttributeError) as error:
        place = "" if Path(source).exists() else f"there is no {Path(source).absolute()}, and from the Hub: "
        raise TrainerError(f"Cannot load {source}: {place}{first_line(error)}") from error
    family = kind(pipeline, source)
    return _compose(family, family.spec()).eval()


def _family_of(class_name: str, source: str) -> type[Family]:
    families = {name: family for family in FAMILIES for name in family.class_names}
    if class_name not in families:
        *others, last = families
        raise TrainerError(f"{source} is a {class_name}. Supported are {', '.join(others)} and {last}.")
    return families[class_name]


def build_fine_tune(family: Family, spec: ModelSpec) -> DiffusionModel:
    """Return a model of the pipeline's own modules, in which only the spec's parameter groups train."""
    if any(side % family.size_multiple for side in spec.image.image_size):
        raise TrainerError(f"This model needs an --image-size that is a multiple of {family.size_multiple}.")
    model = _compose(family, spec)
    model.requires_grad_(requires_grad=False)
    for module in model.groups().values():
        module.requires_grad_()
    if spec.backbone.activation_checkpointing:
        family.pipeline.unet.enable_gradient_checkpointing()
    return model


def _compose(family: Family, spec: ModelSpec) -> DiffusionModel:
    assert isinstance(spec.objective, PretrainedDdpmSpec)
    alpha_bar = family.scheduler.alphas_cumprod
    if spec.objective.min_snr and alpha_bar[-1] == 0:
        raise TrainerError("--min-snr would give no weight to this model's last timestep, which is pure noise.")
    objective = Ddpm(alpha_bar, spec.objective.prediction, spec.objective.min_snr)
    return DiffusionModel(spec, PipelineBackbone(family), objective, family.codec(), family.conditioner(spec))
