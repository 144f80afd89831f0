"""Weights & Biases and TensorBoard. They only watch: one that fails is dropped, with a warning."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
from PIL import Image

from ddpm_trainer.core.console import warn
from ddpm_trainer.errors import first_line
from ddpm_trainer.storage.checkpoints import new_run_id
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.training.callbacks.base import Callback, StepRecord
from ddpm_trainer.training.run import Run

_WANDB_LOGIN_SECONDS = 30
_WANDB_FINISH_SECONDS = 120


class _Logger(Protocol):
    def log(self, row: Row, grid: Image.Image | None) -> None: ...

    def close(self) -> None: ...


class _Wandb:
    def __init__(self, run: Run) -> None:
        import wandb

        self._image = wandb.Image
        # `init` does not pass its own settings on to the prompt for a key, where all processes would wait for ever.
        shared = wandb.setup().settings
        shared.login_timeout = shared.login_timeout or _WANDB_LOGIN_SECONDS
        entity, _, project = str(run.config.output.wandb).rpartition("/")
        can_give_up = "finish_timeout" in wandb.Settings.model_fields  # older releases wait for their upload
        patience: dict[str, Any] = {"finish_timeout": _WANDB_FINISH_SECONDS} if can_give_up else {}
        start = partial(
            wandb.init,
            entity=entity or None,
            project=project,
            name=run.folder.path.resolve().name,
            resume="allow",
            # A library user's own open run is left alone. With none, their `wandb.log` reaches ours.
            reinit="create_new" if wandb.run else None,
            dir=run.folder.path.resolve(),
            config=dict(run.config.stored()),
            allow_val_change=True,
            settings=wandb.Settings(console="off", **patience),
        )
        try:
            self._run = start(id=run.state.metadata.id)
        except wandb.errors.CommError as error:
            if run.start.resume is None:
                raise
            # The id of a run that was deleted on the website cannot be used again, and that can show as a timeout.
            self._run = start(id=(new_id := new_run_id()))
            run.state.metadata.id = new_id
            warn(f"The earlier wandb run could not be resumed, so this launch begins a new one: {first_line(error)}")
        # wandb drops rows whose own step goes back, as it does after a kill. So ours is an ordinary field.
        self._run.define_metric("*", step_metric="step")

    def log(self, row: Row, grid: Image.Image | None) -> None:
        self._run.log(row | ({"samples": self._image(grid)} if grid else {}))

    def close(self) -> None:
        self._run.finish()


class _TensorBoard:
    def __init__(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder.path / "tensorboard"), purge_step=run.state.step + 1)

    def log(self, row: Row, grid: Image.Image | None) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"])
        if grid:
            self._writer.add_image("samples", np.array(grid.convert("RGB")), row["step"], dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class Loggers(Callback):
    """Sends each row and grid to the loggers that the run asks for."""

    def on_start(self, run: Run, closing: ExitStack) -> None:
        self._open: dict[str, _Logger] = {}
        closing.callback(self._close)
        if run.config.output.wandb:
            self._start("wandb", _Wandb, run)
        if run.config.output.tensorboard:
            self._start("tensorboard", _TensorBoard, run)

    def on_step(self, run: Run, record: StepRecord) -> None:
        for name, logger in list(self._open.items()):
            row = {key: value for key, value in record.row.items() if value is not None}
            with self._dropping_on_failure(name):
                logger.log(row | {"images_per_second": record.images_per_second}, record.grid)

    def _start(self, name: str, kind: Callable[[Run], _Logger], run: Run) -> None:
        with self._dropping_on_failure(name):
            self._open[name] = kind(run)

    def _close(self) -> None:
        for name, logger in list(self._open.items()):
            with self._dropping_on_failure(name):
                logger.close()

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            warn(f"{name} failed, and the run goes on without it: {first_line(error)}")
