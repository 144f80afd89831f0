"""Time a LoRA step of Stable Diffusion 1.5 with and without its cached latents and text embeddings.

    python -m benchmarks.fine_tune_cache

The autoencoder is the real stabilityai/sd-vae-ft-mse. The U-Net and the text encoder have their true sizes and random
weights, which take the same time as real ones. They are written to a temporary folder of 2 GB.
"""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import model_of, new_parser, now, print_table, silenced, trainer_for
from benchmarks.fine_tune_memory import true_family
from ddpm_trainer import Hook, Trainer
from tests.helpers import noise_picture
from tests.pretrained import pipelines

_IMAGES = 2
_WEIGHT_STD = 0.01


class Stopwatch(Hook):
    """Notes the time after each step: on the clock, and of the CPU, which other programs do not add to."""

    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []

    def after_step(self, trainer: Trainer) -> None:
        self.times.append((now(), time.process_time()))

    def medians(self) -> list[float]:
        """Return the seconds of a step by each of the two, without the first step."""
        return [statistics.median(b - a for a, b in pairwise(times)) for times in zip(*self.times, strict=True)]


def write_random_base(folder: Path) -> Path:
    pipeline = true_family("sd-1.5").pipeline
    for module in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        for parameter in module.half().to_empty(device="cpu").parameters():
            torch.nn.init.normal_(parameter, std=_WEIGHT_STD)
    pipeline.register_modules(tokenizer=pipelines.tokenizer())
    pipeline.save_pretrained(folder, variant="fp16")
    return folder


def measure(job: Mapping[str, Any], *, cached: bool) -> list[str]:
    """Return a row of the table."""
    stopwatch, calls = Stopwatch(), Counter[str]()
    with silenced():
        trainer = trainer_for({**job, "cache_latents": cached, "cache_text": cached}, hooks=[stopwatch])
        family = text_to_image_family(model_of(trainer))
        assert family is not None
        for name, module in (("vae", family.pipeline.vae.encoder), ("text", family.pipeline.text_encoder)):
            module.register_forward_hook(lambda *_, name=name: calls.update([name]))
        trainer.train()
    seconds = [f"{each:.3g}" for each in stopwatch.medians()]
    return ["yes" if cached else "no", *seconds, str(calls["vae"]), str(calls["text"])]


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--base", help="a pipeline to use in place of the random one")
    parser.add_argument("--vae", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--image-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        (work / "data").mkdir()
        for number in range(_IMAGES):
            noise_picture(number, (flags.image_size,) * 2).save(work / f"data/{number}.png")
        job = {
            "from_": flags.base or str(write_random_base(work / "base")),
            "data": str(work / "data"),
            "cache_dir": str(work / "cache"),
            **{"vae": flags.vae, "image_size": flags.image_size, "steps": flags.steps},
            **{"trigger_word": "a", "lora_rank": 16, "batch_size": 1, "num_samples": 0},
        }
        rows = (measure(job | {"out": str(work / f"run-{cached}")}, cached=cached) for cached in (False, True))
        print_table(["Cached", "Seconds a step", "CPU seconds", "Autoencoder's calls", "Text encoder's calls"], rows)


if __name__ == "__main__":
    main()
