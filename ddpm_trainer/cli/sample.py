"""Draw images. Image i depends only on the seed and i; under `accelerate launch` the processes share the work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.config.objectives import SamplingSettings
from ddpm_trainer.config.section import PathText, Section, check, flag, select
from ddpm_trainer.config.training import Seed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.weights.options import GuideFlags, WeightFlags


class SampleFlags(Section):
    """What to draw"""

    run: PathText = ""
    out: PathText | None = None
    """The folder for the images."""
    count: PositiveInt = 16
    """The number of images."""
    seed: Seed = 0
    """Decides the noise."""
    steps: PositiveInt | None = None
    """Short for --sample-steps."""
    class_: list[str] | None = None
    """A class by name; may be repeated. Default: each in turn."""
    prompt: list[str] | None = None
    """May be repeated; the prompts take turns."""
    negative_prompt: str = ""
    """What guidance pushes away from."""
    image: PathText | None = None
    """A picture to vary, or with --mask to inpaint."""
    mask: PathText | None = None
    """White where --image is to be painted anew, and black where it stays."""
    strength: Annotated[float, Field(gt=0, le=1)] | None = None
    """How far --image is noised. Default: 0.6, and 1 with --mask."""
    interpolate_to: Seed | None = None
    """Lead from the first image of --seed to the first of this seed."""
    grid: bool = False
    """Also write grid.png, with a row for each class or prompt."""
    gif: bool = False
    """Also write denoising.gif, of the grid after each step."""
    batch_size: PositiveInt | None = None
    """Images computed at once. Default: to suit the model."""
    threads: PositiveInt | None = None
    """CPU threads per process."""


def run(arguments: Sequence[str]) -> None:
    sections = (SampleFlags, SamplingSettings, WeightFlags, GuideFlags)
    source = ("run", "a run folder, a checkpoint, an export, or a diffusers pipeline by name or path")
    values = check(parse("sample", __doc__, sections, arguments, source), sections)
    flags = SampleFlags(**select(values, SampleFlags))
    if flags.out is None:
        raise TrainerError("Say where to write, with --out DIR.")
    if Path(flags.out).is_file() or Path(flags.out).suffix.lower() in (".png", ".jpg", ".gif"):
        raise TrainerError(f"--out names a folder, not a file such as {flags.out}. For one picture of all, add --grid.")
    for key in values.keys() & {"mask", "strength"} if flags.image is None else ():
        raise TrainerError(f"{flag(key)} needs --image.")
    sampling = select(values, SamplingSettings) | ({"sample_steps": flags.steps} if flags.steps else {})

    from ddpm_trainer.commands.sample import write_samples
    from ddpm_trainer.core.distributed import leaving_together

    with leaving_together():
        write_samples(
            flags, sampling, WeightFlags(**select(values, WeightFlags)), GuideFlags(**select(values, GuideFlags))
        )
