"""Train the network that new runs on photographs begin from. docs/head-start.md says what it is for.

    python scripts/train_head_start.py variety.zip --out results/head-start

It cuts crops of many scales from the zip's train/ folder, and trains on them by the usual command, so it can be
stopped and resumed. Last, it writes the weights into the package.
"""

import argparse
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.torch import save

from ddpm_trainer.config.head_start import SIDE
from ddpm_trainer.storage.checkpoints import weights_of
from ddpm_trainer.storage.run_folder import open_checkpoint
from ddpm_trainer.weights.head_start import FILE

CROPS_PER_PHOTOGRAPH = 12
RECIPE = Path(__file__).with_name("head_start.toml")


def cut_crops(photographs: Path, folder: Path) -> None:
    """Write squares from the whole of each photograph's shorter side down to half of it, named NUMBER_CROP.png."""
    random = np.random.default_rng(0)
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(photographs) as archive:
        names = sorted(name for name in archive.namelist() if name.startswith("train/") and name.endswith(".jpg"))
        for number, name in enumerate(names):
            photograph = Image.open(archive.open(name)).convert("RGB")
            for crop, share in enumerate(np.linspace(1, 0.5, CROPS_PER_PHOTOGRAPH)):
                side = share * min(photograph.size)
                left, top = random.random(2) * (np.array(photograph.size) - side)
                square = photograph.resize((SIDE, SIDE), Image.Resampling.LANCZOS, (left, top, left + side, top + side))
                square.save(partial / f"{number}_{crop}.png", compress_level=1)
    partial.rename(folder)


def write_weights(run: Path, file: Path) -> None:
    """Write the run's last EMA without its mixture, which every new run fits for itself."""
    (_, checkpoint), _ = open_checkpoint(run)
    weights = weights_of(checkpoint, ema=True)
    file.write_bytes(save({name: each.half() for name, each in weights.items() if not name.startswith("mixture.")}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    flags = parser.parse_args()
    crops, run = flags.out / "crops", flags.out / "run"
    if not crops.exists():
        cut_crops(flags.photographs, crops)
    train = ["train", "--config", RECIPE, "--data", crops, "--out", run]
    subprocess.run([sys.executable, "-m", "ddpm_trainer", *map(str, train)], check=True)
    write_weights(run, FILE)


if __name__ == "__main__":
    main()
