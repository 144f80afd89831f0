"""Fine-tune google/ddpm-cifar10-32 with LoRA on 120 of the bundled ankle boots, in results/boots.

python benchmarks/lora_fine_tune.py
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from ddpm_trainer.cli.main import main
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store

TRAIN = "train --from google/ddpm-cifar10-32 --data results/boot-pictures --held-out 0.2 --num-samples 9"
LORA = "--lora-rank 4 --lora-targets to_q,to_k,to_v,to_out.0,conv1,conv2"


def held_out_loss(flags: str, out: Path) -> float:
    if main([*f"{TRAIN} {LORA} {flags}".split(), "--out", str(out)]):
        sys.exit(1)
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["val/loss"]


if __name__ == "__main__":
    bundled, folder = open_store(None, ReadingOptions()), Path("results/boot-pictures")
    folder.mkdir(parents=True, exist_ok=True)
    for row in np.flatnonzero(bundled.labels == bundled.classes.index("ankle-boot"))[:120]:
        Image.fromarray(bundled.pixels[row, ..., 0]).save(folder / f"{row}.png")
    before = held_out_loss("--steps 1 --lr 1e-12", Path("results/boots-before"))  # the base, on the same noise
    after = held_out_loss("--steps 200 --lr 2e-3 --save-every 200", Path("results/boots"))
    size = Path("results/boots/model-1.pt").stat().st_size
    print(f"held-out loss {before:.4f} before and {after:.4f} after; checkpoint {size / 1e6:.1f} MB")
