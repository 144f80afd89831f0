"""Train a small pipeline of Stable Diffusion's layout on captioned shapes; count how often it draws the named colour.

PYTHONPATH=. python benchmarks/prompt_following.py
"""

import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image, ImageDraw

from ddpm_trainer import load
from ddpm_trainer.cli.main import main
from tests.pretrained.pipelines import text_to_image

COLOURS = {"red": (220, 30, 30), "green": (30, 190, 30), "blue": (30, 60, 230), "yellow": (230, 220, 30)}
SHAPES = ("square", "circle")
PER_PROMPT = 16


def write_pictures(folder: Path) -> torch.Tensor:
    random, pictures = np.random.default_rng(0), []
    folder.mkdir()
    for index in range(400):
        colour, shape = list(COLOURS)[index % 4], SHAPES[index // 4 % 2]
        picture, side = Image.new("RGB", (16, 16)), int(random.integers(8, 12))
        left, top = random.integers(0, 16 - side, 2).tolist()
        pen = ImageDraw.Draw(picture)
        (pen.rectangle if shape == "square" else pen.ellipse)((left, top, left + side, top + side), COLOURS[colour])
        picture.save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"a {colour} {shape}")
        pictures.append(np.array(picture))
    return torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def fit_autoencoder(base: Path, images: torch.Tensor) -> None:
    """Fine-tuning leaves the autoencoder frozen, so it has to work beforehand. The rest stays random."""
    vae = diffusers.AutoencoderKL.from_pretrained(base / "vae")
    optimizer = torch.optim.Adam(vae.parameters(), 3e-3)
    for _ in range(300):
        batch = images[torch.randint(len(images), [16])]
        posterior = vae.encode(batch).latent_dist
        ((vae.decode(posterior.sample()).sample - batch).square().mean() + 1e-6 * posterior.kl().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    vae.register_to_config(scaling_factor=1 / vae.encode(images).latent_dist.mean.std().item())
    vae.save_pretrained(base / "vae")


def colour_of(image: torch.Tensor) -> str:
    """The nearest to the mean of the brightest quarter of the pixels; "none" if that is nearer to black or grey."""
    pixels = 255 * image.flatten(1)
    mean = pixels[:, pixels.amax(0).argsort()[-64:]].mean(1)
    candidates = [*COLOURS.items(), *(("none", (level,) * 3) for level in (0, 128, 255))]
    return min(candidates, key=lambda candidate: float((mean - torch.tensor(candidate[1])).norm()))[0]


def score(source: Path) -> str:
    model, prompts = load(source), [(colour, f"a {colour} {shape}") for colour in COLOURS for shape in SHAPES]
    right = [
        colour_of(image) == colour
        for seed, (colour, prompt) in enumerate(prompts)
        for image in model.sample(PER_PROMPT, prompt=prompt, seed=seed, guidance=3)
    ]
    return f"{sum(right)} of {len(right)} ({np.mean(right):.1%})"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        base, data = text_to_image(Path(name) / "base", width=32), Path(name) / "shapes"
        fit_autoencoder(base, write_pictures(data))
        flags = (
            "--train-text-encoder --optimizer muon --lr 3e-3 --batch-size 16 --steps 600 --num-samples 32 --guidance 3"
        )
        places = ["--from", str(base), "--data", str(data), "--out", "results/shapes", "--cache-dir", f"{name}/cache"]
        if main(["train", *places, *flags.split(), "--save-every", "600"]) == 0:
            print(f"The named colour at guidance 3: before {score(base)}, after {score(Path('results/shapes'))}")
