"""Write a run's weights for other people and other tools, with a model card."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import parse_checked
from ddpm_trainer.cli.help import Command, Positional
from ddpm_trainer.config.commands import CardOptions, ExportOptions, TrainingDataOptions, WeightOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.console import say
from ddpm_trainer.errors import TrainerError

COMMAND = Command(
    "export",
    __doc__,
    sections=(ExportOptions, CardOptions, WeightOptions, SamplingOptions, TrainingDataOptions),
    positional=Positional("run", "a run folder or a checkpoint"),
    examples=(
        "results/photos --out exported --license cc-by-4.0",
        "results/photos --out portable --format onnx",
        "results/tuned --out adapter --format kohya",
    ),
    everyday={
        "out": "A new or empty folder.",
        "format": "safetensors (the default), for ddpm_trainer.load; onnx, which needs no torch; diffusers; "
        "lora; or kohya, for ComfyUI and A1111.",
        "allow_copies": "Export a model that copies its training images.",
        "title": "The card's heading.",
        "credit": "A sentence on whose the training images are.",
        "license": "The model's licence, such as mit or cc-by-4.0.",
        "sample_steps": "The exported sampler's steps.",
        "guidance": "Its classifier-free guidance.",
    },
)


def run(arguments: Sequence[str]) -> None:
    flags = parse_checked(COMMAND, arguments)
    options = flags.section(ExportOptions)
    if options.out is None:
        raise TrainerError("Say where to write, with --out DIR.")

    from ddpm_trainer.commands.export import export_run

    export_run(flags, Path(options.out))
    upload = shlex.join(["hf", "upload", "OWNER/NAME", options.out])
    say(f"Wrote {options.out}; its README.md shows how to load it. To share it on the Hugging Face Hub: {upload}")
