"""A model from settings, by itself or on top of a base model."""

import math

import torch
from torch import Tensor

from ddpm_trainer.config.fine_tuning import FineTuningSettings, TextSettings
from ddpm_trainer.config.networks import NetworkSettings
from ddpm_trainer.config.objectives import ObjectiveSettings, SamplingSettings
from ddpm_trainer.config.section import Values, select
from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.diffusion.mixture import Mixture
from ddpm_trainer.diffusion.objectives import build_objective
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import complete_sampling
from ddpm_trainer.networks.build import build_network
from ddpm_trainer.pretrained.lora import add_lora
from ddpm_trainer.pretrained.pipelines import PipelineModel
from ddpm_trainer.storage.checkpoints import load_weights

_IMAGE_KEYS = ("image_size", "channels", "fit", "background", "classes", "class_conditional")


def needs_base(settings: Values) -> bool:
    """Whether a checkpoint with these settings holds only what was trained."""
    return "lora_rank" in settings or ("base" in settings and "network" not in settings)


def build_model(values: Values, base: DiffusionModel | None = None, on_cpu: bool = True) -> DiffusionModel:
    """Whatever `values` leave out gets its default, and `model.settings` has the result. `base` is used up."""
    seed_globals(values.get("seed", 0), Purpose.INITIALISE)
    tuning = FineTuningSettings(**select(values, FineTuningSettings)).completed(base is not None)
    settings = {key: values[key] for key in _IMAGE_KEYS if key in values} | tuning.stored()
    settings |= TextSettings(**select(values, TextSettings)).completed(bool(base and base.takes_prompts)).stored()
    if isinstance(base, PipelineModel):
        model: DiffusionModel = base.configured(values, settings)
    else:
        model = _build_own(values, settings, on_cpu)
        if base:
            load_weights(model, _with_classes(base, model), f"With these settings, {tuning.base}")
    model.settings |= complete_sampling(SamplingSettings(**select(values, SamplingSettings)), model).stored()
    if tuning.lora_rank:
        add_lora(model, tuning)
    model.saves_frozen_weights = not needs_base(model.settings)
    return model


def _build_own(values: Values, settings: Values, on_cpu: bool) -> DiffusionModel:
    height, width = values["image_size"]
    side = math.sqrt(height * width)
    objective = ObjectiveSettings(**select(values, ObjectiveSettings)).completed(side)
    sizes = NetworkSettings(**select(values, NetworkSettings)).completed(side, on_cpu)
    if sizes.mixture_first and not sizes.mixture_clusters:
        raise TrainerError("--mixture-first needs a mixture, and --mixture-clusters is 0.")
    shape, classes = (values["channels"], height, width), len(values.get("classes", ()))
    mixture = Mixture(math.prod(shape), sizes.mixture_clusters, classes) if sizes.mixture_clusters else None
    settings = settings | objective.stored() | sizes.stored()
    return DiffusionModel(build_network(sizes, shape, classes), build_objective(objective), settings, mixture)


def _with_classes(base: DiffusionModel, model: DiffusionModel) -> dict[str, Tensor]:
    """The base's weights for the model's classes. One that the base does not know begins as "any class"."""
    weights, table, bias = base.state_dict(), "network.embedding.labels.weight", "network.embedding.second.bias"
    if list(base.classes) == list(model.classes):
        return weights
    if "lora_rank" in model.settings:
        raise TrainerError("LoRA leaves the class embeddings frozen, so the data must have the base model's classes.")
    rows = weights.pop(table, torch.zeros_like(weights[bias])[None])
    known = {name: number for number, name in enumerate(base.classes)}
    order = [*(known.get(name, -1) for name in model.classes), -1]
    if base.mixture:
        weights["mixture.log_weights"] = base.mixture.log_weights[order]
    return weights | ({table: rows[order]} if model.classes else {bias: weights[bias] + rows[-1]})
