"""The work of `ddpm-trainer sample`: a folder of pictures, shared out over the processes of a launch."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.config.section import Values
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.core.images import save_png, to_grid, to_picture
from ddpm_trainer.data.entries import Entry, Unusable
from ddpm_trainer.data.images.decode import our_pillow_rules
from ddpm_trainer.data.images.resize import Target, resize_entry
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import SampleRequest, plan_samples, sample_batch
from ddpm_trainer.weights.autoguidance import open_chosen, with_guide
from ddpm_trainer.weights.options import GuideFlags, WeightFlags

if TYPE_CHECKING:
    from ddpm_trainer.cli.sample import SampleFlags

_FRAME_MILLISECONDS, _LAST_FRAME_MILLISECONDS, _MOST_FRAMES = 80, 1500, 50


def write_samples(flags: "SampleFlags", sampling: Values, weights: WeightFlags, guiding: GuideFlags) -> None:
    distributed, out = Distributed(timeout=1800), Path(str(flags.out))
    distributed.use_threads(flags.threads)
    opened = open_chosen(flags.run, weights)
    model = opened.model.to(distributed.device).eval()
    drawing = with_guide(_plan(model, flags, sampling), opened, guiding)
    make_folder(out)
    wants_grids = flags.grid or flags.gif

    def draw_and_save(indices: range) -> list[Tensor]:
        """Returns the frames that the grids need."""
        frames = sample_batch(model, drawing, indices, every_step=flags.gif)
        for index, image in zip(indices, frames[-1], strict=False):
            save_png(to_picture(image), out / f"sample-{index:06}.png")
        return frames[:: -max(1, len(frames) // _MOST_FRAMES)][::-1] if wants_grids else []

    groups = distributed.share_out("drawing", drawing.groups(), draw_and_save)
    if distributed.is_main and wants_grids:
        _write_grids(groups, drawing, flags, out)
    distributed.say(f"Wrote {drawing.count} image(s) to {out}, drawn on {distributed.device.type}")
    if (out / f"sample-{drawing.count:06}.png").exists():
        distributed.warn(f"{out} also holds higher-numbered images from before.")


def _plan(model: DiffusionModel, flags: "SampleFlags", sampling: Values) -> SampleRequest:
    if model.takes_prompts and not flags.prompt:
        raise TrainerError("This model draws from text. Give --prompt.")
    if flags.negative_prompt and not model.takes_prompts:
        raise TrainerError("This model does not read prompts.")
    # Fresh noise at each step lets the painted part come to agree with the rest.
    if flags.mask and "sampler" not in sampling:
        sampling = {"sampler": "ancestral", "sample_steps": 100} | sampling
    drawing = plan_samples(model, flags.count, flags.seed, sampling, flags.class_ or (), flags.prompt or ())
    channels, height, width = model.shape
    as_in_training = Target(
        height, width, channels, **{key: model.settings[key] for key in ("fit", "background") if key in model.settings}
    )
    mask = _read(flags.mask, replace(as_in_training, channels=1, background="#000000")) if flags.mask else None
    if mask is not None and not mask.any():
        raise TrainerError(f"{flags.mask} has no white in it, so nothing would be painted.")
    return replace(
        drawing,
        group=flags.batch_size or drawing.group,
        negative_prompt=flags.negative_prompt,
        original=2 * _read(flags.image, as_in_training) - 1 if flags.image else None,
        mask=mask,
        strength=flags.strength or (0.6 if flags.image and not flags.mask else 1.0),
        other_seed=flags.interpolate_to,
    )


def _read(path: str, target: Target) -> Tensor:
    """[1, channels, height, width] in 0..1, read as training images are."""
    try:
        with our_pillow_rules():
            pixels = resize_entry(Entry(path, Path(path)), target).pixels
    except Unusable as error:
        raise TrainerError(f"{path} {error}.") from error
    return rearrange(torch.tensor(pixels), "h w c -> 1 c h w") / 255


def _write_grids(groups: list[list[Tensor]], drawing: SampleRequest, flags: "SampleFlags", out: Path) -> None:
    """Classes and prompts take turns from image to image, so a row is every so-many-th image."""
    rows, columns = drawing.grid_shape
    pictures = []
    for step in zip(*groups, strict=True):
        images = torch.cat(step)
        images = torch.cat([images, images.new_zeros(rows * columns - len(images), *images.shape[1:])])
        images = rearrange(images, "(across down) c h w -> (down across) c h w", down=rows)
        pictures.append(to_grid(images, columns if rows > 1 or drawing.other_seed is not None else None))
    if flags.grid:
        save_png(pictures[-1], out / "grid.png")
    if flags.gif:
        durations = [*[_FRAME_MILLISECONDS] * (len(pictures) - 1), _LAST_FRAME_MILLISECONDS]
        with atomic_write(out / "denoising.gif") as file:
            timing = durations if len(pictures) > 1 else durations[0]
            pictures[0].save(
                file, "GIF", save_all=True, append_images=pictures[1:], duration=timing, loop=0, disposal=2
            )
