"""`Trainer`: a program's arguments, checked and made into a job."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpm_trainer.api.diffusion import Diffusion
from ddpm_trainer.api.images import Images
from ddpm_trainer.config.given import checked_keywords
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.jobs.library import Call, own_data_job, own_module_job, own_network_job
from ddpm_trainer.training import trainer
from ddpm_trainer.training.optimizers import UserOptimizer
from ddpm_trainer.training.trainer import Hook


class Trainer(trainer.Trainer):
    """Trains a `Diffusion`, or any module whose `forward(batch)` returns a loss or a mapping with "loss" in it.

    `data` is an `Images`, a tensor, a Dataset, a DataLoader or an endless iterator of batches, and `validation` a
    finite loader. `settings` are the loop's flags with underscores, such as `steps=1000` and `batch_size=64`. Making a
    Trainer checks everything and writes nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        out: str | os.PathLike[str],
        optimizer: Optimizer | str | None = None,
        scheduler: LRScheduler | None = None,
        groups: Mapping[str, Iterable[nn.Parameter]] | None = None,
        validation: Iterable[Any] | None = None,
        hooks: Iterable[Hook] = (),
        accelerator: Accelerator | None = None,
        **settings: Any,
    ) -> None:
        hooks = list(hooks) if isinstance(hooks, Iterable) else [hooks]
        _check_arguments(model, optimizer, groups, validation, hooks)
        if scheduler and scheduler.optimizer is not optimizer:
            raise TrainerError("Pass the optimizer that the scheduler was made for, too.")
        of_user = UserOptimizer(optimizer, scheduler, model) if isinstance(optimizer, Optimizer) else None
        settings |= {"optimizer": optimizer} if isinstance(optimizer, str) else {}
        call = Call(Path(out).expanduser(), checked_keywords(settings, "Trainer"), accelerator)

        if isinstance(model, Diffusion):
            _refuse_what_would_be_ignored(model, data, validation, of_user)
            job = own_network_job(call, model, model._images._read)
        elif isinstance(data, Images):
            job = own_module_job(call, model, data._read)
        else:
            job = own_data_job(call, model, data)
        all_groups = {**job.groups, **{name: list(group) for name, group in (groups or {}).items()}}
        validation = job.validation if validation is None else validation
        super().__init__(replace(job, groups=all_groups, validation=validation, user_optimizer=of_user), hooks)


def _refuse_what_would_be_ignored(
    model: Diffusion, data: Any, validation: object, of_user: UserOptimizer | None
) -> None:
    is_alike = isinstance(data, Images) and data._read.dataset.spec == model._images._read.dataset.spec
    if not is_alike and data is not model._images._source:
        raise TrainerError("A Diffusion trains on the data that it was made with. Give Trainer that very object.")
    if validation is not None:
        raise TrainerError("A Diffusion is validated on its data. Give held_out or val_data to Images.")
    if of_user and model.spec.perceptual and model.spec.perceptual.critic_loss:
        raise TrainerError("Your own optimizer cannot hold the critic. Name one, as in optimizer='adamw'.")


def _check_arguments(model: object, optimizer: object, groups: object, validation: object, hooks: list[Any]) -> None:
    if not isinstance(model, nn.Module):
        raise TrainerError(f"The model must be an nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise TrainerError("The model has lazy layers that have no shape yet. Call it once on a batch first.")
    if isinstance(validation, Iterator | torch.Tensor) or not isinstance(validation, Iterable | None):
        raise TrainerError("validation is read at every milestone, so it must be a loader or a list of batches.")
    if not isinstance(optimizer, Optimizer | str | None):
        raise TrainerError(f"optimizer must be a name, or an optimizer that has been built, not {optimizer!r}.")
    if isinstance(optimizer, Optimizer) and groups:
        raise TrainerError("groups would be ignored: with your own optimizer or scheduler, set it there.")
    if strays := [hook for hook in hooks if not isinstance(hook, Hook)]:
        raise TrainerError(f"A hook must be an instance of a subclass of Hook, and {strays[0]!r} is not.")
