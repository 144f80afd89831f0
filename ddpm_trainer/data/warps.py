"""Augmentation that the network is told about, after EDM (Karras et al., 2022, arXiv 2206.00364, appendix F.2).

Each warp has a label, which is 0 where it is not applied. Samples are drawn with all labels at 0, and so show no warp.
"""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.devices import in_full_precision, is_gpu
from ddpm_trainer.core.randomness import Purpose, normal_quantile, uniform

LABELS = 6
"""The mirror, the zoom, the turn, the stretch, and the moves across and down."""

# What a label of 1 does. EDM also turns images upside down, which costs a small network more than it gives.
_ZOOM_IN_OCTAVES = 0.2
_TURN_IN_RADIANS = math.radians(15)
_STRETCH_IN_OCTAVES = 0.1
_MOVE_IN_SIDES = 1 / 16


class WarpControl(nn.Module):
    """The probability of each warp under --augment auto, and what steers it. No optimizer moves these."""

    def __init__(self) -> None:
        super().__init__()
        self.probability, self.overfitting, self.lowest_log_ratio, self.held_out_id = (
            nn.Parameter(torch.tensor(value), requires_grad=False) for value in (0.0, 0.0, 0.0, -1.0)
        )


def warp(batch: Batch, probability: float | Tensor) -> Batch:
    """Return the batch with its images warped by their own keys, and with the labels in its condition."""
    labels = draw_labels(batch.keys, probability)
    is_idle = not is_gpu(labels.device) and not labels.any()  # on a GPU, looking would be a wait
    images = batch.images if is_idle else apply_labels(batch.images, labels)
    return batch._replace(images=images, condition=batch.condition._replace(warps=labels))


def draw_labels(keys: Tensor, probability: float | Tensor) -> Tensor:
    """Return [n, LABELS], each applied with that probability. The mirror's is then 1, and the others are normal."""
    of_applying, of_amounts = uniform(keys, Purpose.WARP, [2, LABELS]).unbind(1)
    amounts = torch.cat([torch.ones_like(of_amounts[:, :1]), normal_quantile(of_amounts[:, 1:])], dim=1)
    return amounts * (of_applying < probability)


def apply_labels(images: Tensor, labels: Tensor) -> Tensor:
    """Return the images as their labels say, with reflected edges. One whose labels are all 0 keeps its very pixels."""
    mirror, zoom, turn, stretch, across, down = labels.unbind(1)
    height, width = images.shape[2:]
    x_scale = (1 - 2 * mirror) * 2 ** -(_ZOOM_IN_OCTAVES * zoom + _STRETCH_IN_OCTAVES * stretch)
    y_scale = 2 ** -(_ZOOM_IN_OCTAVES * zoom - _STRETCH_IN_OCTAVES * stretch)
    cos, sin = (_TURN_IN_RADIANS * turn).cos(), (_TURN_IN_RADIANS * turn).sin()
    # From a pixel's new place to its old one. Both axes span -1..1, so a turn must allow for the sides' ratio.
    old_x = [x_scale * cos, -x_scale * sin * height / width, 2 * _MOVE_IN_SIDES * across]
    old_y = [y_scale * sin * width / height, y_scale * cos, 2 * _MOVE_IN_SIDES * down]
    matrices = rearrange([*old_x, *old_y], "(rows columns) n -> n rows columns", rows=2)
    with in_full_precision(images.device):
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        enlarged = F.interpolate(images, scale_factor=2, mode="bicubic")  # so that bilinear sampling blurs little
        warped = F.grid_sample(enlarged, grid, padding_mode="reflection", align_corners=False)
    return torch.where(labels.any(1)[:, None, None, None], warped.clamp(-1, 1), images)
