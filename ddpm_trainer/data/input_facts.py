"""What the data shows about a model's inputs, which sampling must know to read an input as training did."""

import numpy as np

from ddpm_trainer.config.inputs import WHITE, InputOptions, Task
from ddpm_trainer.data.pairs import Pairs
from ddpm_trainer.data.store import Store
from ddpm_trainer.errors import TrainerError


def settle_inputs(options: InputOptions, images: Store, pairs: Pairs | None, fit: str) -> InputOptions:
    """Return the options with what the data shows. What a stored run has found stays."""
    channels = images.pixels.shape[3]
    if options.task is Task.COLOUR and channels != 3:
        raise TrainerError(f"--condition grayscale learns colours, and needs images of 3 channels, not {channels}.")
    inputs = pairs.inputs if pairs else images
    found = {
        "condition_channels": 1 if options.task is Task.COLOUR else inputs.pixels.shape[3],
        "condition_white": pairs.white() if pairs else WHITE,
        "condition_ranges": inputs.value_ranges,
        "condition_scale": float(_scales(inputs, fit).min()),
    }
    return options.model_copy(update={key: value for key, value in found.items() if getattr(options, key) is None})


def _scales(store: Store, fit: str) -> np.ndarray:
    """Return the factor by which each image was resized."""
    if store.whole_sizes.any():
        return store.whole_sizes[:, 0] / store.heights
    height, width = store.pixels.shape[1:3]
    return (np.minimum if fit == "pad" else np.maximum)(height / store.heights, width / store.widths)
