"""Finding the guide for autoguidance: a worse model of the same images (Karras et al., 2024, arXiv 2406.02507)."""

from pathlib import Path

from ddpm_trainer.config.commands import GuideOptions
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import Autoguidance
from ddpm_trainer.pretrained.placement import ready_to_sample
from ddpm_trainer.storage.checkpoints import despite_pruning
from ddpm_trainer.weights.history import history_of
from ddpm_trainer.weights.load import LoadedModel, open_model
from ddpm_trainer.weights.places import Whereabouts

GUIDE_SHARE = 0.2
"""How far into a run its own guide is taken."""


def open_autoguidance(opened: LoadedModel, options: GuideOptions) -> Autoguidance | None:
    """Return the autoguidance that the options ask for, if any."""
    return None if options.weight == 1 else Autoguidance(open_guide(opened, options.guide), options.weight)


def open_guide(opened: LoadedModel, source: str | None) -> DiffusionModel:
    """Return a guide on the model's device: a milestone by number, any model, or by default an early milestone."""
    if source is None or source.isdecimal():
        milestone = int(source) if source else None
        return despite_pruning(lambda: open_guide(opened, str(_own_guide(opened, milestone).absolute())))
    guide = open_model(source, where=Whereabouts.as_in(opened.model.spec)).model
    of_guide = _traits(guide)
    for trait, of_model in _traits(opened.model).items():
        if of_guide[trait] != of_model:
            raise TrainerError(
                f"The guide {source} differs from the model in its {trait}: {of_guide[trait]} against {of_model}."
            )
    return ready_to_sample(guide, opened.model.device)


def _traits(model: DiffusionModel) -> dict[str, object]:
    """Return what a guide must share with its model."""
    return {
        "size": list(model.noise_shape),
        "classes": list(model.spec.conditioning.classes),
        "conditions": model.spec.conditioning.kinds,
        "objective": model.spec.objective.objective,
    }


def _own_guide(opened: LoadedModel, milestone: int | None) -> Path:
    *earlier, last = history_of(opened, "Autoguidance without a path for --guide")
    if candidates := [save for save in earlier if milestone in (None, save.milestone)]:
        return min(candidates, key=lambda save: abs(save.updates - GUIDE_SHARE * last.updates)).path
    wanted = "earlier milestone" if milestone is None else f"earlier milestone {milestone}"
    raise TrainerError(f"Autoguidance needs a guide, and {opened.location} has no {wanted} beside it. Give a --guide.")
