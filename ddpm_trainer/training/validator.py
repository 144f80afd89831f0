"""Looking at the averaged model: grids and held-out scores. Neither can change a run or end it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ddpm_trainer.core.console import warn
from ddpm_trainer.core.images import save_png, to_grid
from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.errors import first_line
from ddpm_trainer.storage.checkpoints import read_checkpoint
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.training.feeds import count_examples, to_device
from ddpm_trainer.training.replica import scalars_of
from ddpm_trainer.training.setup import Parts
from ddpm_trainer.training.state import State

_GROUP = 16  # images sampled at once, which bounds the memory for any count


class Validator:
    def __init__(self, state: State, parts: Parts, device: torch.device) -> None:
        self._state, self._validation, self._scorer, self._device = state, parts.validation, parts.scorer, device
        self._seed = state.settings["seed"]
        self._count = state.settings["num_samples"] if hasattr(state.model, "sample") else 0

    def measure(self) -> dict[str, float]:
        measures = self._validate()
        if self._scorer:
            with self._watching("Scoring"):
                measures |= self._scorer()
        return {f"val/{name}": value for name, value in measures.items()}

    def _validate(self) -> dict[str, float]:
        """The model's scalars, averaged over the held-out examples, with the same noise each time."""
        if self._validation is None:
            return {}
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        with self._watching("Validation"):
            seed_globals(self._seed, Purpose.HELD_OUT, 0, self._device)
            for batch in self._validation:
                count = count_examples(batch) or 1
                for name, value in scalars_of(self._state.model(to_device(batch, self._device)), self._device).items():
                    sums[name] += count * float(value)
                    counts[name] += count
            return {name: total / counts[name] for name, total in sums.items()}
        return {}

    def draw(self, path: Path) -> Image.Image | None:
        """Write the grid, from the same noise each time."""
        if not self._count:
            return None
        with self._watching(f"Drawing {path.name}"):
            grid = to_grid(*self._sample())
            save_png(grid, path)
            return grid
        return None

    def redraw_missing(self, folder: RunFolder) -> bool:
        """Returns whether other weights were loaded to do so."""
        milestones = folder.milestones() if self._count else {}
        missing = {number: path for number, path in milestones.items() if not folder.grid(number).exists()}
        for number, path in missing.items():
            with warning_of_failure(f"Drawing {folder.grid(number).name}"):
                self._state.load_weights(read_checkpoint(path), path)
                self.draw(folder.grid(number))
        return bool(missing)

    def _sample(self) -> tuple[torch.Tensor, int | None]:
        model: Any = self._state.model
        seed_globals(self._seed, Purpose.SAMPLE, 0, self._device)
        if hasattr(model, "_sample_grid"):  # the built-in models lay out rows by class or prompt
            return model._sample_grid(self._count, self._seed)
        sizes = [min(_GROUP, self._count - first) for first in range(0, self._count, _GROUP)]
        return torch.cat([model.sample(batch_size=size).cpu() for size in sizes]), None

    @contextmanager
    def _watching(self, work: str) -> Iterator[None]:
        assert self._state.ema is not None
        with warning_of_failure(work), self._state.ema.swapped_in(self._state.model):
            yield


@contextmanager
def warning_of_failure(work: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{work} failed, and the run goes on: {first_line(error)}")
