"""Inputs that are derived from the image itself: a small or damaged copy, a grey one, or one with holes.

Images are [n, channels, height, width] in -1..1. Each input is a pure function of its image and its key.
"""

import io
import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ddpm_trainer.config.inputs import InputOptions, Task
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.images import from_bytes, luma, picture_of, to_bytes
from ddpm_trainer.core.randomness import Purpose, child_keys, normal, uniform

# The damage of --degrade is drawn evenly from none up to these, after Wang et al., 2021, arXiv 2107.10833.
_MOST_BLUR = 0.6  # a standard deviation, in pixels of the small picture
_LEAST_BLUR = 0.1  # in pixels of the large one, where it is no blur at all
_MOST_NOISE = 0.08  # a standard deviation, which is 10 of 255
_JPEG_QUALITIES = (30, 100)
_SEVERITY_AT_ONE_SIZE = 3  # which no reduction hides: up to 1.9 pixels of blur, and 30 of 255 of noise

# Holes, in sides of the image. Each box and each stroke is there by the toss of a coin, but the first box always is.
_BOXES = 2
_BOX_SIDES = (0.1, 0.55)
_STROKES = 2
_SEGMENTS = 4
_SEGMENT_REACH = 0.35
_STROKE_RADII = (0.015, 0.08)


def with_derived_inputs(batch: Batch, spec: InputOptions) -> Batch:
    """Return the batch with the input of each image in its condition. A mask that is joined to an image is its hole."""
    images, condition = batch.images, batch.condition
    match spec.task:
        case Task.UPSCALE:
            condition = condition._replace(input_images=_small_and_enlarged(images, batch.keys, spec))
        case Task.COLOUR:
            condition = condition._replace(input_images=luma(images))
        case Task.INPAINT:
            images, own_holes = images[:, : spec.condition_channels], images[:, spec.condition_channels :] > 0
            holes = random_holes(batch.keys, *images.shape[2:])
            if own_holes.shape[1]:  # an empty mask would teach nothing
                holes = torch.where(own_holes.any((2, 3), keepdim=True), own_holes, holes)
            known = 1 - holes.to(images.dtype)
            condition = condition._replace(input_images=images * known, input_known=known)
    return batch._replace(images=images, condition=condition)


def _small_and_enlarged(images: Tensor, keys: Tensor, spec: InputOptions) -> Tensor:
    """Return what is left of the images after a small file, brought back to their size."""
    height, width = images.shape[2:]
    small_size = (height // spec.factor, width // spec.factor)
    bits = spec.forms[0].bits
    small = _degraded(images, keys, small_size, spec) if spec.degrade else to_bytes(_bicubic(images, small_size), bits)
    return _bicubic(from_bytes(small), (height, width)).clamp(-1, 1)


def _bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(images, size, mode="bicubic", antialias=True)  # which is Pillow's filter, in either direction


def _degraded(images: Tensor, keys: Tensor, size: tuple[int, int], spec: InputOptions) -> Tensor:
    """Return the images blurred, reduced, noised and compressed, as their files would hold them."""
    (form,) = spec.forms
    severity = _SEVERITY_AT_ONE_SIZE if spec.factor == 1 else 1
    factor = severity * spec.factor
    blur, noise, quality = uniform(keys, Purpose.DEGRADE, [3]).unbind(1)
    small = _bicubic(_blurred(images, _LEAST_BLUR + _MOST_BLUR * factor * blur, reach=2 * factor), size)
    grain = normal(child_keys(keys, int(Purpose.DEGRADE)), Purpose.NOISE, small.shape[1:])
    small = to_bytes(small + severity * _MOST_NOISE * noise[:, None, None, None] * grain, form.bits)
    if form.bits > 8 or form.bands:  # which no JPEG file holds
        return small
    small = small.cpu()
    for image, level in zip(small.movedim(1, 3).numpy(), _between(quality, _JPEG_QUALITIES).tolist(), strict=True):
        image[..., :3] = _through_jpeg(image[..., :3], round(level))  # JPEG has no transparency
    return small.to(images.device)


def _through_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    picture_of(pixels).save(file, "JPEG", quality=quality)
    return np.atleast_3d(np.asarray(Image.open(file, formats=["JPEG"])))


def _blurred(images: Tensor, deviations: Tensor, reach: int) -> Tensor:
    """Return each image under a Gaussian blur of its own, which is cut off at `reach` pixels each way."""
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-((offsets / deviations[:, None]) ** 2) / 2).softmax(1).repeat_interleave(images.shape[1], dim=0)
    planes = F.pad(images, [reach] * 4, mode="replicate").flatten(0, 1)
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return planes.view_as(images)


def random_holes(keys: Tensor, height: int, width: int) -> Tensor:
    """Return [n, 1, height, width] booleans, true under some boxes and brush strokes."""
    down = (torch.arange(height, device=keys.device)[:, None] + 0.5) / height
    across = (torch.arange(width, device=keys.device) + 0.5) / width
    holes = torch.zeros(len(keys), height, width, dtype=torch.bool, device=keys.device)
    # Each draw is [n, 1, 1], so that it broadcasts over the pixels.
    draws = uniform(keys, Purpose.MASK, [_BOXES + _STROKES, 4 + 2 * _SEGMENTS, 1, 1]).movedim(0, 2)

    for number, (coin, y, x, tall, wide, *_) in enumerate(draws[:_BOXES]):
        in_rows = (down - y).abs() < _between(tall, _BOX_SIDES) / 2
        in_columns = (across - x).abs() < _between(wide, _BOX_SIDES) / 2
        holes |= in_rows & in_columns & ((coin < 0.5) | (number == 0))

    for coin, y, x, thickness, *turns in draws[_BOXES:]:
        for angle, length in zip(turns[::2], turns[1::2], strict=True):
            dy, dx = (_SEGMENT_REACH * length * wave(math.tau * angle) for wave in (torch.sin, torch.cos))
            # The nearest point of the segment to each pixel is this share of the way along it.
            share = (((down - y) * dy + (across - x) * dx) / (dy**2 + dx**2)).clamp(0, 1)
            distance = torch.hypot(down - y - share * dy, across - x - share * dx)
            holes |= (distance < _between(thickness, _STROKE_RADII)) & (coin < 0.5)
            y, x = y + dy, x + dx
    return holes[:, None]


def _between(quantiles: Tensor, ends: tuple[float, float]) -> Tensor:
    return ends[0] + (ends[1] - ends[0]) * quantiles
