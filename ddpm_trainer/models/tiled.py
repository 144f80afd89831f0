"""Sampling a picture of any size from a model of one size: tile by tile at each step, and block by block."""

from collections.abc import Callable, Iterator, Sequence

import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key
from ddpm_trainer.diffusion.tiling import Block, Window, blend, blocks
from ddpm_trainer.models.sampling import Model, SampleRequest, final_state, guided_denoiser, refuse_non_finite

BLOCK_SIDE = 1024
"""In pixels. Memory depends on this, and not on the picture."""

Size = tuple[int, int]


def sample_large(
    model: Model, request: SampleRequest, index: int, size: Size, *, seamless: bool
) -> Iterator[tuple[Window, Tensor]]:
    """Yield the parts of picture number `index`, each as its place and [1, channels, height, width] in about -1..1.

    A `seamless` picture is one period of an endless one, whose noise and tiles repeat. Its sides must be multiples of
    the codec's stride.
    """
    stride, tile = model.codec.stride, model.noise_shape[1:]
    height, width = (-(-side // stride) for side in size)
    latent_size = (height, width) if seamless else (max(height, tile[0]), max(width, tile[1]))
    for block in blocks(latent_size, tile, 1, BLOCK_SIDE // stride, wraps=seamless):
        image = sample_block(model, request, block, index, latent_size)
        top, left, rows, columns = block.kept.times(stride)
        kept = Window(top, left, min(rows, size[0] - top), min(columns, size[1] - left))
        yield kept, kept.inside(block.area.times(stride)).of(image)


@torch.no_grad()
def sample_block(
    model: Model,
    request: SampleRequest,
    block: Block,
    index: int,
    size: Size,
    condition_at: Callable[[Sequence[Window]], Condition] = lambda _: Condition(),
) -> Tensor:
    """Return [1, channels, height, width] in about -1..1. The block and the picture's `size` are in latent positions.

    `condition_at` gives what the model is told of some tiles, besides what the request tells it of the whole picture.
    """
    stride, device = model.codec.stride, model.device

    def denoise(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
        def of_tiles(windows: Sequence[Window]) -> Tensor:
            condition = request.condition_of([index] * len(windows)).with_fields_of(condition_at(windows))
            denoiser = guided_denoiser(model, request, condition, len(windows))
            return denoiser(crops(noisy, windows), half_logsnr.expand(len(windows)))

        return blend(block.tiles, of_tiles, request.batch_size)

    def noise(purpose: Purpose, step: int) -> Tensor:
        """Return noise that depends on the place in the picture, and so is the same wherever blocks overlap."""
        top, left, rows, columns = block.area
        down = torch.arange(top, top + rows, device=device) % size[0]
        across = torch.arange(left, left + columns, device=device) % size[1]
        picture_key = int(child_keys(root_key(request.seed, Purpose.SAMPLE, step), request.noise_number(index)))
        keys = child_keys(picture_key, (down[:, None] * size[1] + across).flatten())
        return rearrange(normal(keys, purpose, model.noise_shape[:1]), "(h w) c -> 1 c h w", h=rows).contiguous()

    clean = final_state(model, request, denoise, noise)

    def decode(windows: Sequence[Window]) -> Tensor:
        return model.codec.decode(crops(clean, [Window(*(number // stride for number in tile)) for tile in windows]))

    return refuse_non_finite(blend([tile.times(stride) for tile in block.tiles], decode, request.batch_size))


def crops(whole: Tensor, windows: Sequence[Window], factor: int = 1) -> Tensor:
    """Return those windows of [1, channels, height, width] as a batch, each enlarged by `factor`."""
    return torch.cat([window.times(factor).of(whole) for window in windows])
