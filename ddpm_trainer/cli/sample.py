"""Sample images. Image i depends only on the seed and i; under `accelerate launch` the processes share the work."""

from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import parse_checked
from ddpm_trainer.cli.help import Command, Positional
from ddpm_trainer.config.commands import (
    GuideOptions,
    OverwriteOptions,
    SampleOptions,
    TrainingDataOptions,
    WeightOptions,
)
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.launch import DeviceOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.errors import TrainerError

COMMAND = Command(
    "sample",
    __doc__,
    sections=(
        SampleOptions,
        OverwriteOptions,
        ConditionRequest,
        SamplingOptions,
        WeightOptions,
        GuideOptions,
        TrainingDataOptions,
        DeviceOptions,
    ),
    positional=Positional("run", "a run folder, a checkpoint, an export, or a diffusers pipeline by name or path"),
    examples=(
        "results/photos --out drawn --count 16 --grid",
        "results/photos --out between --interpolate-to 1 --grid",
        "results/photos --out varied --image cat.jpg",
    ),
    everyday={
        "out": "The folder to which the images are added.",
        "count": "The number of images. Default: 16.",
        "seed": "Another seed gives other images. Default: 0.",
        "grid": "Also write them all in one grid.png.",
        "copies": "--no-copies draws others in place of copies of training images.",
        "steps": "The sampler's steps. Default: as in training's grids.",
        "class_": "The class to sample, if the model has classes.",
        "prompt": "The prompt, for a text-to-image model.",
        "input": "A picture or a folder, for an image-to-image model.",
        "guidance": "Classifier-free guidance. Default: 1, which is none.",
        "image": "Make variations of this picture.",
        "strength": "How far they depart from it, up to 1. Default: 0.6.",
        "mask": "Inpaint --image or --input where this is white.",
        "interpolate_to": "Interpolate from --seed to this seed.",
    },
)


def run(arguments: Sequence[str]) -> None:
    flags = parse_checked(COMMAND, arguments)
    options = flags.section(SampleOptions)
    if options.out is None:
        raise TrainerError("Say where to write, with --out DIR.")
    out = Path(options.out)
    if out.is_file() or out.suffix.lower() in (".png", ".jpg", ".gif"):
        raise TrainerError(
            f"--out names a folder, not a file such as {options.out}. For one picture of all, add --grid."
        )
    if options.image is None and flags.section(ConditionRequest).input is None and (options.mask or options.strength):
        raise TrainerError("--mask needs --image or --input." if options.mask else "--strength needs --image.")
    if not options.copies and (options.save_noise or options.interpolate_to is not None):
        raise TrainerError(
            "--no-copies changes the noise of some images, so not with --save-noise or --interpolate-to."
        )
    if not options.copies and flags.section(ConditionRequest).input:
        raise TrainerError("--no-copies cannot go with --input, since an output follows its input whatever the noise.")

    from ddpm_trainer.commands.sample import write_samples
    from ddpm_trainer.core.distributed import leaving_together

    with leaving_together():
        write_samples(flags, out)
