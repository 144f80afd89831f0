"""What a run folder keeps of its data: a grid for the report to show beside the samples, and the number of images."""

import json
import math
from contextlib import ExitStack

import numpy as np
import torch
from einops import rearrange
from PIL import Image

from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.images import save_png, to_grid
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.training.callbacks.base import Callback, warning_of_failure
from ddpm_trainer.training.run import Run


class RealImages(Callback):
    """Writes both at the start of a launch, since the report, `info` and a model card have only the run folder."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def on_start(self, run: Run, closing: ExitStack) -> None:
        with warning_of_failure("Noting the real images"):
            with atomic_write(run.folder.data_notes) as file:
                file.write(json.dumps({"images": len(self._examples)}).encode())
            if count := run.config.output.num_samples:
                save_png(real_grid(self._examples, count), run.folder.real_images)


def real_grid(examples: Examples, count: int) -> Image.Image:
    """Return up to `count` different examples, with a row for each class if they have classes, as the samples have."""
    rows = examples.rows[examples.distinct]
    class_ids = examples.class_ids(rows)
    of_classes = [rows[class_ids == class_id] for class_id in np.unique(class_ids)[:count]]
    columns = None
    if len(of_classes) > 1:
        columns = math.ceil(count / len(of_classes))
        rows = np.concatenate([np.resize(of_class, columns) for of_class in of_classes])  # a rare class repeats
    else:
        rows = rows[:count]
    return to_grid(rearrange(torch.from_numpy(examples.store.pixels[rows]), "n h w c -> n c h w") / 255, columns)
