"""Fine-tune google/ddpm-cifar10-32 with LoRA on 120 of the bundled ankle boots, in results/boots.

    python -m benchmarks.lora_fine_tune

The loss before comes from one step too small to matter, so it is of the same held-out boots and the same noise.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import new_parser, trainer_for
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store

_BOOTS = 120
_PICTURES = Path("results/boot-pictures")
_BEFORE = Path("results/boots-before")
_AFTER = Path("results/boots")

_JOB = {
    "data": str(_PICTURES),
    "held_out": 0.2,
    "num_samples": 9,
    "lora_rank": 4,
    "lora_targets": "to_q,to_k,to_v,to_out.0,conv1,conv2",
}
_RATE = 2e-3
_NEGLIGIBLE_RATE = 1e-12


def write_boots(folder: Path) -> None:
    bundled = open_store(None, ReadingOptions())
    is_boot = bundled.labels == bundled.classes.index("ankle-boot")
    folder.mkdir(parents=True, exist_ok=True)
    for row in np.flatnonzero(is_boot)[:_BOOTS]:
        Image.fromarray(bundled.pixels[row].squeeze()).save(folder / f"{row}.png")


def fine_tune(base: str, out: Path, steps: int, rate: float) -> float:
    """Train to a single milestone, and return its held-out loss."""
    trainer_for(_JOB | {"from_": base, "out": str(out), "steps": steps, "save_every": steps, "lr": rate}).train()
    last_row = (out / "metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last_row)["val/loss"]


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--base", default="google/ddpm-cifar10-32", help="an unconditional pipeline")
    parser.add_argument("--steps", type=int, default=200)
    flags = parser.parse_args(arguments)
    write_boots(_PICTURES)
    before = fine_tune(flags.base, _BEFORE, steps=1, rate=_NEGLIGIBLE_RATE)
    after = fine_tune(flags.base, _AFTER, steps=flags.steps, rate=_RATE)
    megabytes = (_AFTER / "model-1.pt").stat().st_size / 1e6
    print(f"held-out loss {before:.4f} before and {after:.4f} after; checkpoint {megabytes:.1f} MB")


if __name__ == "__main__":
    main()
