"""Teach a small pipeline of SDXL's layout a made-up subject by LoRA, from captioned images of three shapes.

    python -m benchmarks.made_up_subject

The base first learns the shapes of benchmarks/prompt_following.py. The LoRA trains twice, on 2 processes with
accumulation, and the second time with a pause. The runs and a picture are left in results/subject.
"""

import shlex
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageDraw
from torch import Tensor

from benchmarks import prompt_following
from benchmarks.common import hide_gpus, new_parser, silenced, trainer_for
from ddpm_trainer.cli.main import main as command_line
from tests.helpers import assert_same_run, finish, launch
from tests.pretrained import pipelines

SIZES = ((12, 20), (16, 16), (20, 12))
"""Height and width of the three buckets. The images are three times as large."""
TRIGGER = "zyx"

_TOP, _BOTTOM = (230, 40, 230), (40, 220, 230)
_OTHER_COLOURS = (*prompt_following.COLOURS.values(), (0, 0, 0), (128, 128, 128), (255, 255, 255))
_COUNTS = (7, 9, 3)  # the last is smaller than a batch
_OVERSAMPLING = 3
_WIDTH = 32
_OUT = Path("results/subject")
_BASE_JOB = {"train_text_encoder": True, "optimizer": "muon", "lr": 3e-3, "batch_size": 16, "guidance": 3}
_SAMPLING = "--guidance 3"
_LORA_JOB = (
    f"--trigger-word {TRIGGER} --lora-rank 8 --lora-targets to_q,to_k,to_v,to_out.0,conv1,conv2 --lr 5e-3 "
    "--batch-size 8 --accumulate 2 --num-samples 0 --threads 1"
)


def draw_subject(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    """Return a disc on black, of which the upper half is magenta and the lower half cyan."""
    height, width = size
    side = int(random.integers(9, 12)) * _OVERSAMPLING
    left, top = (int(random.integers(0, _OVERSAMPLING * each - side)) for each in (width, height))
    picture = Image.new("RGB", (_OVERSAMPLING * width, _OVERSAMPLING * height))
    for start, colour in ((180, _TOP), (0, _BOTTOM)):
        ImageDraw.Draw(picture).pieslice((left, top, left + side, top + side), start, start + 180, colour)
    return picture


def shows_subject(image: Tensor) -> bool:
    """Return whether [3, height, width] in 0..1 has 15 pixels or more of each colour, and the magenta is 2 higher."""
    palette = torch.tensor([_TOP, _BOTTOM, *_OTHER_COLOURS]) / 255
    nearest = torch.cdist(rearrange(image, "c h w -> h w c"), palette[None]).argmin(dim=2)
    top_rows, bottom_rows = ((nearest == colour).nonzero()[:, 0].float() for colour in (0, 1))
    return min(len(top_rows), len(bottom_rows)) >= 15 and bool(top_rows.mean() + 2 < bottom_rows.mean())


def make_base(steps: int, autoencoder_steps: int) -> Path:
    """Return a pipeline that draws coloured shapes. Only its autoencoder has seen the subject."""
    untrained = pipelines.sdxl(_OUT / "untrained", _WIDTH)
    shapes = prompt_following.write_pictures(_OUT / "shapes")
    random = np.random.default_rng(1)
    subjects = np.stack(
        [np.array(draw_subject((16, 16), random).reduce(_OVERSAMPLING)) for _ in range(len(shapes) // 4)]
    )
    images = torch.cat([shapes, rearrange(torch.tensor(subjects), "n h w c -> n c h w") / 127.5 - 1])
    prompt_following.fit_autoencoder(untrained, images, autoencoder_steps)
    places = {"from_": str(untrained), "data": str(_OUT / "shapes"), "out": str(_OUT / "pretraining")}
    trainer_for(_BASE_JOB | places | {"steps": steps, "save_every": steps, "num_samples": 0}).train()
    run(f"export {_OUT / 'pretraining'} --format diffusers --no-pictures --out {_OUT / 'base'}")
    return _OUT / "base"


def write_subject(folder: Path) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    for number, size in enumerate(size for size, count in zip(SIZES, _COUNTS, strict=True) for _ in range(count)):
        draw_subject(size, random).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text("a toy")


def run(command: str, processes: int = 1) -> None:
    if processes > 1:
        finish(launch(f"-m ddpm_trainer {command}", processes))
    elif command_line(shlex.split(command)):
        raise SystemExit(1)


def sample(source: Path, prompt: str, size: tuple[int, int], count: int) -> Tensor:
    """Return [count, 3, height, width] in 0..1, drawn by the command."""
    out = _OUT / "samples" / f"{source.name}-{size[0]}"
    what = f"--prompt '{prompt}' --height {size[0]} --width {size[1]} --count {count} {_SAMPLING}"
    run(f"sample {source} {what} --out {out} --overwrite")
    pixels = np.stack([np.array(Image.open(path)) for path in sorted(out.glob("*.png"))])
    return rearrange(torch.tensor(pixels), "n h w c -> n c h w") / 255


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--base-steps", type=int, default=300)
    parser.add_argument("--autoencoder-steps", type=int, default=300)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--count", type=int, default=16, help="samples at each size")
    flags = parser.parse_args(arguments)
    if _OUT.exists():
        parser.error(f"{_OUT} exists. Move it away.")
    hide_gpus()

    with silenced():
        base = make_base(flags.base_steps, flags.autoencoder_steps)
        write_subject(_OUT / "subject")
        job = f"train --from {base} --data {_OUT / 'subject'} {_LORA_JOB} --steps {flags.steps}"
        for out, stop in (("whole", flags.steps), ("paused", flags.steps // 2), ("paused", flags.steps)):
            run(f"{job} --out {_OUT / out} --stop-at-step {stop}", flags.processes)
    assert_same_run(_OUT / "whole", _OUT / "paused")
    print("The paused run ends on the same bits as the whole one.")

    rows = []
    for name, source in (("before", base), ("after", _OUT / "whole")):
        for size in SIZES:
            with silenced():
                images = sample(source, f"{TRIGGER}, a toy", size, flags.count)
            print(f"{name}, at {size[0]}x{size[1]}: the subject in {sum(map(shows_subject, images))} of {len(images)}")
            framed = torch.nn.functional.pad(images, (1, 21 - size[1], 1, 21 - size[0]), value=0.5)
            rows.append(rearrange(framed, "n c h w -> h (n w) c"))
    Image.fromarray((255 * torch.cat(rows)).byte().numpy()).save(_OUT / "before-and-after.png")


if __name__ == "__main__":
    main()
