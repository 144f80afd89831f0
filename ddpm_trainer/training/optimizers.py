"""One optimizer over named parameter groups, for the whole life of a run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpm_trainer.config.training import UpdateSettings
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.training.muon import Muon, hidden_matrices
from ddpm_trainer.training.schedule import Plan

Groups = dict[str, list[nn.Parameter]]

ADAPTIVE = ("prodigy", "dadapt-adam", "dadapt-adan")
"""These find their own step size, which the rate only multiplies."""

DEFAULT_RATES = {"adamw": 3e-4, "muon": 2e-3, **dict.fromkeys(ADAPTIVE, 1.0)}
DEFAULT_BETAS = {"adamw": (0.9, 0.99), "muon": (0.9, 0.99), "prodigy": (0.9, 0.999), "dadapt-adam": (0.9, 0.999)}


def name_groups(model: nn.Module, groups: Mapping[str, Iterable[nn.Parameter]] | None) -> Groups:
    """Trainable parameters that no given group claims form the group "model"."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise TrainerError("The model has no parameters to train.")
    named = {name: [each for each in group if each.requires_grad] for name, group in (groups or {}).items()}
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
    """The groups of a user's optimizer, by their "name" keys or else by number."""
    groups = {str(group.get("name", index)): group["params"] for index, group in enumerate(optimizer.param_groups)}
    if len(groups) < len(optimizer.param_groups):
        raise TrainerError("Two of the optimizer's groups have the same name.")
    if not {parameter for group in groups.values() for parameter in group} <= set(model.parameters()):
        raise TrainerError("The optimizer holds parameters that are not the model's, which no checkpoint would save.")
    return groups


def build_optimizer(settings: UpdateSettings, model: nn.Module, groups: Groups) -> Optimizer:
    """The rate is a placeholder: the loop sets it before every update."""
    listed = [{"params": parameters, "name": name} for name, parameters in groups.items()]
    options: dict[str, Any] = {"lr": 1.0, "weight_decay": settings.weight_decay}
    if settings.betas:
        options["betas"] = settings.betas
    fused = all(_can_fuse(parameter) for group in groups.values() for parameter in group)
    match settings.optimizer:
        case "muon":
            return Muon(listed, hidden_matrices(model), fused=fused, **options)
        case "prodigy":
            # Without the safeguard, a warm-up's small steps inflate the estimate of the step size.
            prodigy = import_extra("prodigyopt", "adaptive").Prodigy
            return prodigy(listed, safeguard_warmup=True, use_bias_correction=True, **options)
        case "dadapt-adam":
            return import_extra("dadaptation", "adaptive").DAdaptAdam(listed, decouple=True, **options)
        case "dadapt-adan":
            if settings.betas:
                raise TrainerError("--betas sets two moments, and dadapt-adan has three. Leave it out.")
            return import_extra("dadaptation", "adaptive").DAdaptAdan(listed, **options)
    return torch.optim.AdamW(listed, fused=fused or None, **options)


def _can_fuse(parameter: nn.Parameter) -> bool:
    """The fused kernels walk through memory, so a parameter must be as densely laid out as its moments will be."""
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")


def check_adaptive_rates(name: str, plan: Plan) -> str | None:
    """Refuse rates that an adaptive optimizer would reject or ignore. Returns a warning about doubtful ones."""
    if any(len(set(phase.peak_rates.values())) > 1 for phase in plan.phases):
        raise TrainerError(f"{name} finds one step size for all groups, so their rates must be equal. Use adamw.")
    highest = max(rate for phase in plan.phases for rate in phase.peak_rates.values())
    return (
        f"{name} multiplies its own step size by --lr, so {highest:g} is tiny; 1 is usual." if highest < 0.1 else None
    )


def effective_rate(group: Mapping[str, Any]) -> float | None:
    """The step size of the update that an adaptive optimizer is about to make."""
    if "d" not in group:
        return None
    rate = float(group["d"]) * group["lr"]
    if group.get("use_bias_correction"):
        (beta1, beta2), count = group["betas"], group["k"] + 1
        rate *= (1 - beta2**count) ** 0.5 / (1 - beta1**count)
    return rate
