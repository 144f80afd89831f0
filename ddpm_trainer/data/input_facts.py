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
        "condition_scale": _scale_of_crops(images, pairs) if options.crops else _scale_of_largest(inputs, fit),
    }
    return options.model_copy(update={key: value for key, value in found.items() if getattr(options, key) is None})


def _scale_of_crops(images: Store, pairs: Pairs | None) -> float:
    """Return the usual factor by which an input was brought to the size of its image."""
    if pairs is None:
        return 1.0
    return float(np.median(images.heights[pairs.is_paired] / pairs.inputs.heights[pairs.rows[pairs.is_paired]]))


def _scale_of_largest(inputs: Store, fit: str) -> float:
    """Return the least factor by which an input was resized whole."""
    height, width = inputs.pixels.shape[1:3]
    return float((np.minimum if fit == "pad" else np.maximum)(height / inputs.heights, width / inputs.widths).min())
