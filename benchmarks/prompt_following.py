"""Train a small pipeline of Stable Diffusion's layout on captioned shapes; count how often it draws the named colour.

    python -m benchmarks.prompt_following

The run is left in results/shapes.
"""

import tempfile
from itertools import product
from pathlib import Path

import diffusers
import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageDraw
from torch import Tensor

from benchmarks.common import new_parser, trainer_for
from ddpm_trainer import load
from tests.pretrained import pipelines

COLOURS = {"red": (220, 30, 30), "green": (30, 190, 30), "blue": (30, 60, 230), "yellow": (230, 220, 30)}
_GREYS = (0, 128, 255)
_SHAPES = ("square", "circle")
_PICTURES = 400
_SIDE = 16
_SHAPE_SIDES = range(8, 12)

_PIPELINE_WIDTH = 32
_AUTOENCODER_RATE = 3e-3
_AUTOENCODER_BATCH_SIZE = 16
_KL_WEIGHT = 1e-6

_GUIDANCE = 3
_OUT = Path("results/shapes")
_JOB = {"train_text_encoder": True, "optimizer": "muon", "lr": 3e-3, "batch_size": 16, "guidance": _GUIDANCE}
_SAMPLES_IN_THE_GRID = 32


def caption(colour: str, shape: str) -> str:
    return f"a {colour} {shape}"


def write_pictures(folder: Path) -> Tensor:
    """Write shapes on black with their captions, and return them as [n, 3, side, side] in -1..1."""
    random = np.random.default_rng(0)
    kinds = list(product(_SHAPES, COLOURS))
    folder.mkdir()
    pictures = []
    for index in range(_PICTURES):
        shape, colour = kinds[index % len(kinds)]
        side = int(random.integers(_SHAPE_SIDES.start, _SHAPE_SIDES.stop))
        left, top = random.integers(0, _SIDE - side, 2).tolist()
        picture = Image.new("RGB", (_SIDE, _SIDE))
        pen = ImageDraw.Draw(picture)
        draw = pen.rectangle if shape == "square" else pen.ellipse
        draw((left, top, left + side, top + side), COLOURS[colour])
        picture.save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(caption(colour, shape))
        pictures.append(np.array(picture))
    return rearrange(torch.tensor(np.stack(pictures)), "n h w c -> n c h w") / 127.5 - 1


def fit_autoencoder(base: Path, images: Tensor, steps: int) -> None:
    """Train a pipeline's autoencoder in place, since fine-tuning leaves it frozen. The rest stays random."""
    vae = diffusers.AutoencoderKL.from_pretrained(base / "vae")
    optimizer = torch.optim.Adam(vae.parameters(), _AUTOENCODER_RATE)
    for _ in range(steps):
        batch = images[torch.randint(len(images), [_AUTOENCODER_BATCH_SIZE])]
        posterior = vae.encode(batch).latent_dist
        error = (vae.decode(posterior.sample()).sample - batch).square().mean()
        (error + _KL_WEIGHT * posterior.kl().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    latents = vae.encode(images).latent_dist.mean
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    vae.save_pretrained(base / "vae")


def colour_of(image: Tensor) -> str:
    """Return the colour nearest to the mean of the brightest quarter of the pixels, or "none" if a grey is nearer."""
    pixels = 255 * image.flatten(1)
    brightest = pixels.amax(0).argsort()[-pixels.shape[1] // 4 :]
    mean = pixels[:, brightest].mean(1)
    candidates = [*COLOURS.items(), *(("none", (grey, grey, grey)) for grey in _GREYS)]
    name, _ = min(candidates, key=lambda candidate: float((mean - torch.tensor(candidate[1])).norm()))
    return name


def score(source: Path, per_prompt: int) -> str:
    """Return how many of a model's samples have the colour that their prompt names."""
    model = load(source)
    is_right = []
    for seed, (colour, shape) in enumerate(product(COLOURS, _SHAPES)):
        images = model.sample(per_prompt, prompt=caption(colour, shape), seed=seed, guidance=_GUIDANCE)
        is_right += [colour_of(image) == colour for image in images]
    return f"{sum(is_right)} of {len(is_right)} ({np.mean(is_right):.1%})"


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--autoencoder-steps", type=int, default=300)
    parser.add_argument("--per-prompt", type=int, default=16, help="samples of each of the 8 prompts")
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        base = pipelines.text_to_image(work / "base", width=_PIPELINE_WIDTH)
        fit_autoencoder(base, write_pictures(work / "shapes"), flags.autoencoder_steps)
        places = {"from_": str(base), "data": str(work / "shapes"), "cache_dir": str(work / "cache"), "out": str(_OUT)}
        one_milestone = {"steps": flags.steps, "save_every": flags.steps, "num_samples": _SAMPLES_IN_THE_GRID}
        trainer_for({**_JOB, **places, **one_milestone}).train()
        before = score(base, flags.per_prompt)
        after = score(_OUT, flags.per_prompt)
    print(f"The named colour at guidance {_GUIDANCE}: before {before}, after {after}")


if __name__ == "__main__":
    main()
