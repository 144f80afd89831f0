"""Weights & Biases and TensorBoard. They only watch: one that fails is dropped, with a warning."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from ddpm_trainer.config.training import OutputSettings
from ddpm_trainer.core.console import warn
from ddpm_trainer.errors import first_line
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.training.state import State


class _Tracker(Protocol):
    def log(self, row: Row, grid: Image.Image | None) -> None: ...

    def close(self) -> None: ...


class _Wandb:
    def __init__(self, settings: OutputSettings, folder: Path, state: State) -> None:
        import wandb

        self._image = wandb.Image
        limits = wandb.Settings(login_timeout=30, finish_timeout=120, console="off")
        self._run = wandb.init(
            project=settings.wandb,
            id=state.record.id,
            name=folder.resolve().name,
            resume="allow",
            dir=folder,
            config=state.settings,
            allow_val_change=True,
            settings=limits,
        )
        # wandb drops rows whose own step goes back, as it does after a kill. So ours is an ordinary field.
        self._run.define_metric("*", step_metric="step")

    def log(self, row: Row, grid: Image.Image | None) -> None:
        self._run.log(row | ({"samples": self._image(grid)} if grid else {}))

    def close(self) -> None:
        self._run.finish()


class _TensorBoard:
    def __init__(self, settings: OutputSettings, folder: Path, state: State) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=state.step + 1)

    def log(self, row: Row, grid: Image.Image | None) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"])
        if grid:
            self._writer.add_image("samples", np.array(grid.convert("RGB")), row["step"], dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class Trackers:
    def __init__(self, settings: OutputSettings, folder: Path, state: State) -> None:
        self._open: dict[str, _Tracker] = {}
        for name, kind in (("wandb", _Wandb), ("tensorboard", _TensorBoard)):
            if getattr(settings, name):
                with self._guard(name):
                    self._open[name] = kind(settings, folder, state)

    def log(self, row: Row, grid: Image.Image | None) -> None:
        for name, tracker in list(self._open.items()):
            with self._guard(name):
                tracker.log({key: value for key, value in row.items() if value is not None}, grid)

    def close(self) -> None:
        for name, tracker in list(self._open.items()):
            with self._guard(name):
                tracker.close()

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            warn(f"{name} failed, and the run goes on without it: {first_line(error)}")
