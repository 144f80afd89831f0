"""One optimizer over named parameter groups, for the whole life of a run."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddpm_trainer.config.schedule import ScheduleSpec
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.training.muon import Muon, hidden_matrices

Groups = dict[str, list[nn.Parameter]]

_SMALLEST_USUAL_ADAPTIVE_RATE = 0.1
_AUXILIARY_BETAS = (0.0, 0.99)


def name_groups(model: nn.Module, groups: Mapping[str, Iterable[nn.Parameter]]) -> Groups:
    """Return the trainable parameters by group. Those that no given group claims form the group "model"."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise TrainerError("The model has no parameters to train.")
    named = {name: [parameter for parameter in group if parameter.requires_grad] for name, group in groups.items()}
    claims = Counter(parameter for group in named.values() for parameter in group)
    if any(count > 1 for count in claims.values()):
        raise TrainerError("A parameter is in two groups.")
    for name, group in named.items():
        if not group or not set(group) <= set(trainable):
            raise TrainerError(f"The group {name!r} must hold trainable parameters of the model, and only those.")
    if rest := [parameter for parameter in trainable if parameter not in claims]:
        named.setdefault("model", []).extend(rest)
    return named


def groups_of(optimizer: Optimizer, model: nn.Module) -> Groups:
    """Return the groups of a user's optimizer, by their "name" keys or else by number."""
    groups = {str(group.get("name", index)): group["params"] for index, group in enumerate(optimizer.param_groups)}
    if len(groups) < len(optimizer.param_groups):
        raise TrainerError("Two of the optimizer's groups have the same name.")
    if not {parameter for group in groups.values() for parameter in group} <= set(model.parameters()):
        raise TrainerError("The optimizer holds parameters that are not the model's, which no checkpoint would save.")
    return groups


class UserOptimizer:
    """An optimizer that a library user has built, and perhaps a scheduler for it."""

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler | None, model: nn.Module) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TrainerError(
                "The scheduler is stepped after every update, with no metric, so it cannot wait for a plateau."
            )
        self.optimizer, self.name = optimizer, type(optimizer).__name__
        self.scheduler, self.scheduler_name = scheduler, type(scheduler).__name__ if scheduler else None
        # As torch's schedulers do, note the first rate in the group: an earlier launch may have left a decayed one.
        rates = [float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self.initial_rates = dict(zip(groups_of(optimizer, model), rates, strict=True))


def build_optimizer(
    spec: UpdateOptions, model: nn.Module, groups: Groups, auxiliaries: Collection[str], precision: str
) -> Optimizer:
    """Return the optimizer. Its learning rate is a placeholder, which the loop sets before every update.

    The groups named in `auxiliaries` only help the rest to train: a critic, or REPA's projector. Both chase a network
    that keeps changing, and momentum would carry them past it, so they get Adam without any.
    """
    listed: list[dict[str, Any]] = [
        {"params": parameters, "name": name} | ({"betas": _AUXILIARY_BETAS} if name in auxiliaries else {})
        for name, parameters in groups.items()
    ]
    options: dict[str, Any] = {"lr": 1.0, "weight_decay": spec.weight_decay}
    if spec.betas:
        options["betas"] = spec.betas
    fused = all(_can_fuse(parameter) for group in groups.values() for parameter in group)
    match spec.optimizer:
        case "adamw":
            return torch.optim.AdamW(listed, fused=fused or None, **options)
        case "muon":
            excluded = {parameter for name in auxiliaries for parameter in groups[name]}
            return Muon(listed, hidden_matrices(model, excluded), fused=fused, precision=precision, **options)
        case "prodigy":
            # Without the safeguard, a warm-up's small steps inflate the estimate of the step size.
            prodigy = import_extra("prodigyopt", "adaptive").Prodigy
            return prodigy(listed, safeguard_warmup=True, use_bias_correction=True, **options)
        case "dadapt-adam":
            return import_extra("dadaptation", "adaptive").DAdaptAdam(listed, decouple=True, **options)
        case "dadapt-adan":
            return import_extra("dadaptation", "adaptive").DAdaptAdan(listed, **options)


def _can_fuse(parameter: nn.Parameter) -> bool:
    """Return whether the fused kernels can update it. They walk through memory, so it must be densely laid out."""
    is_dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return is_dense and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda", "mps")


def check_adaptive_rates(name: str, schedule: ScheduleSpec) -> list[str]:
    """Refuse rates that an adaptive optimizer would reject or ignore, and return warnings about doubtful ones."""
    for phase in schedule.phases:
        if len(set(phase.peak_rates.values())) > 1:
            rates = ", ".join(f"{group} {rate:g}" for group, rate in phase.peak_rates.items())
            raise TrainerError(
                f"{name} finds one step size for all groups, so their rates must be equal, not {rates}. Use adamw."
            )
    highest = max(rate for phase in schedule.phases for rate in phase.peak_rates.values())
    if highest < _SMALLEST_USUAL_ADAPTIVE_RATE:
        return [f"{name} multiplies its own step size by --lr, so {highest:g} is tiny; 1 is usual."]
    return []


def effective_rate(group: Mapping[str, Any]) -> float | None:
    """Return the step size of the update that an adaptive optimizer is about to make, or None for another kind."""
    if "d" not in group:
        return None
    rate = float(group["d"]) * group["lr"]
    if group.get("use_bias_correction"):
        beta1, beta2 = group["betas"]
        count = group["k"] + 1
        rate *= (1 - beta2**count) ** 0.5 / (1 - beta1**count)
    return rate
