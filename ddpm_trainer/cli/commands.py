"""The commands: what each takes, and what its help says. A function's docstring is the description in `--help`.

Each imports its work only after the flags have been checked, so that `--help` and a mistake do not wait for torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddpm_trainer.cli.help import Command, Positional
from ddpm_trainer.config.commands import (
    GuideOptions,
    InfoOptions,
    OverwriteOptions,
    PictureOptions,
    SampleOptions,
    SheetOptions,
    TrainingDataOptions,
    WeightOptions,
)
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.export import CardOptions, ExportOptions
from ddpm_trainer.config.given import TRAIN_SECTIONS, from_flags
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.launch import DeviceOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.scores import EvaluateOptions, FeatureOptions
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.migrate import read_any_config

COMMANDS: dict[str, Command] = {}


def _command(name: str, summary: str, **declared: Any) -> Callable[[Callable[[Layer], None]], None]:
    def register(run: Callable[[Layer], None]) -> None:
        COMMANDS[name] = Command(name, summary, run, **declared)

    return register


@_command(
    "train",
    "train a model, or resume a run",
    sections=TRAIN_SECTIONS,
    examples=(
        "--data photos",
        "--data photos --image-size 128 --flip --minutes 60",
        "--data photos --from google/ddpm-cifar10-32 --lora-rank 4",
    ),
    everyday={
        "data": "A folder or an archive of images. Default: a small bundled set.",
        "out": "The run folder. Default: results/<name of the data>.",
        "image_size": "N or HxW pixels. Default: 64, or less if they are.",
        "flip": "Mirror half of the images left to right.",
        "class_conditional": "Learn a class for each subfolder.",
        "condition": "Image to image: downscale:4, grayscale, mask, or the input's half of each pair: left or right.",
        "condition_data": "Image to image: a folder of inputs, by name.",
        "vae": "Latent diffusion, with this autoencoder.",
        "minutes": "How long to train. Default: to suit the data.",
        "steps": "The same, in optimizer updates.",
        "epochs": "The same, in passes over the data.",
        "batch_size": "Images per step, over all GPUs.",
        "accumulate": "Gradient accumulation: less memory, the same batch.",
        "lr": "The peak learning rate.",
        "from_": "Fine-tune a run, a diffusers model or an SD file.",
        "lora_rank": "With --from, train a LoRA of this rank.",
        "save_every": "Steps between milestones.",
        "keep": "Keep only the last N milestones' checkpoints.",
        "wandb": "Log to Weights & Biases.",
        "config": "Read flags from a TOML file.",
        "dry_run": "Print the plan, and write nothing.",
    },
)
def _train(flags: Layer) -> None:
    """Train a diffusion model. Run the same command again to resume it.

    At each milestone, about five times in a short run, it saves a checkpoint (model-N.pt), a grid of samples
    (sample-N.png) and report.html. For several GPUs, begin with `accelerate launch -m ddpm_trainer train`.
    """
    request = from_flags(flags, read_any_config)

    from ddpm_trainer.api.trainer import Trainer
    from ddpm_trainer.jobs.train import job_for

    Trainer._of_job(job_for(request)).train()


@_command(
    "sample",
    "make images from a run, a checkpoint or a diffusers pipeline",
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
        "per_class": "Write this many into a folder for each class.",
        "width": "With --height: any size, from a model of --crops.",
        "prompt": "The prompt, for a text-to-image model.",
        "input": "A picture or a folder, for an image-to-image model.",
        "guidance": "Classifier-free guidance; 1 is none. Default: the model's own.",
        "image": "Make variations of this picture.",
        "strength": "How far they depart from it, up to 1. Default: 0.6.",
        "mask": "Inpaint --image or --input where this is white.",
        "interpolate_to": "Interpolate from --seed to this seed.",
    },
)
def _sample(flags: Layer) -> None:
    """Sample images. Image i depends only on the seed and i; under `accelerate launch` processes share the work."""
    options, has_input = flags.section(SampleOptions), flags.section(ConditionRequest).input is not None
    out = _out_of(options)
    if out.is_file() or out.suffix.lower() in (".png", ".jpg", ".gif"):
        raise TrainerError(f"--out names a folder, not a file such as {out}. For one picture of all, add --grid.")
    if options.image is None and not has_input and (options.mask or options.strength):
        raise TrainerError("--mask needs --image or --input." if options.mask else "--strength needs --image.")
    if not options.copies and (options.save_noise or options.interpolate_to is not None):
        raise TrainerError(
            "--no-copies changes the noise of some images, so not with --save-noise or --interpolate-to."
        )
    if not options.copies and has_input:
        raise TrainerError("--no-copies cannot go with --input, since an output follows its input whatever the noise.")
    if options.per_class and (has_input or options.interpolate_to is not None):
        raise TrainerError("--per-class cannot go with --input or --interpolate-to.")

    from ddpm_trainer.commands.sample import write_samples

    write_samples(flags, out)


@_command(
    "sheet",
    "put chosen samples into one sprite sheet, with an index",
    sections=(SheetOptions, OverwriteOptions),
    positional=Positional("pictures", "a folder of samples, or picture files", is_repeated=True),
    examples=("drawn", "drawn --pick 3,0,2 --columns 8 --out monsters.png"),
    everyday={
        "pick": "The samples' numbers. Default: all.",
        "out": "The sheet. Default: sheet.png, with sheet.json.",
        "columns": "Pictures in a row.",
        "scale": "Enlarge each pixel this many times.",
    },
)
def _sheet(flags: Layer) -> None:
    """Lay pictures side by side without a gutter, and write where each lies to a JSON file for a game engine."""
    from ddpm_trainer.commands.sheet import write_sheet

    write_sheet(flags)


@_command(
    "info",
    "tell what a run is and how far it has come, or compare several",
    sections=(InfoOptions, OverwriteOptions),
    positional=Positional("run", "a run folder, a checkpoint or an export", is_repeated=True),
    examples=("results/photos", "results/*", "results/photos --gif training.gif"),
    everyday={
        "json_": "Print JSON.",
        "gif": "Write an animation of the run's grids of samples.",
        "html": "Write a page with the runs side by side.",
    },
)
def _info(flags: Layer) -> None:
    """Tell what a run is, how far it has come and how to continue it. Several runs are compared in a table."""
    from ddpm_trainer.commands.info import tell

    tell(flags)


@_command(
    "check-data",
    "tell what would be read, what would be skipped, and why",
    sections=(ReadingOptions, InputOptions, PictureOptions, OverwriteOptions),
    positional=Positional("data", "anything that --data takes"),
    examples=("photos", "photos --image-size 128 --sheet sheet.png"),
    everyday={
        "sheet": "Write a contact sheet of up to 100 images.",
        "dump": "Write every image as the model will see it.",
        "image_size": "N or HxW pixels, as for train.",
        "channels": "1, 3, 4 to keep transparency, or a number of bands.",
        "fit": "crop or pad images of another aspect ratio.",
        "condition": "Show each image beside its input, as for train.",
        "condition_data": "Match a folder of inputs, as for train.",
        "strict": "Fail if any file is damaged.",
    },
    left_out=("val_condition_data",),
)
def _check_data(flags: Layer) -> None:
    """Tell what would be read from some data, what would be skipped, and why."""
    from ddpm_trainer.commands.check_data import check_data

    check_data(flags)


@_command(
    "evaluate",
    "score runs or sets of images, and compare them",
    sections=(
        EvaluateOptions,
        OverwriteOptions,
        TrainingDataOptions,
        FeatureOptions,
        SamplingOptions,
        WeightOptions,
        GuideOptions,
        DeviceOptions,
    ),
    positional=Positional("run", "anything that `sample` takes, or images that --data takes", is_repeated=True),
    examples=("results/photos", "results/*", "results/photos --protocol fid", "drawn --reference photos"),
    everyday={
        "count": "The number of samples. Default: 1000.",
        "reference": "The real images. Default: the run's own.",
        "protocol": "Score as papers do: fid or fd-dinov2.",
        "network": "The code of a network of your own.",
        "search": "Look for the best EMA length and autoguidance.",
        "out": "The folder for scores.json, copies.csv and copies.png.",
    },
)
def _evaluate(flags: Layer) -> None:
    """Score a run, or a set of images against another, and each class of them. Several are compared on one page."""
    from ddpm_trainer.commands.evaluate import evaluate

    evaluate(flags)


@_command(
    "export",
    "write a run's weights for other tools",
    sections=(ExportOptions, CardOptions, WeightOptions, SamplingOptions, TrainingDataOptions),
    positional=Positional("run", "a run folder or a checkpoint"),
    examples=(
        "results/photos --out exported --license cc-by-4.0",
        "results/photos --out page --format web",
        "results/photos --out portable --format onnx",
        "results/tuned --out adapter --format kohya",
    ),
    everyday={
        "out": "A new or empty folder.",
        "format": "safetensors (the default), for ddpm_trainer.load; web, a page for any browser; onnx, which needs "
        "no torch; diffusers; lora; or kohya, for ComfyUI and A1111.",
        "offline": "With --format web, make a page that needs no network.",
        "allow_copies": "Export a model that copies its training images.",
        "title": "The card's heading.",
        "credit": "A sentence on whose the training images are.",
        "license": "The model's licence, such as mit or cc-by-4.0.",
        "sample_steps": "The exported sampler's steps.",
        "guidance": "Its classifier-free guidance.",
    },
)
def _export(flags: Layer) -> None:
    """Write a run's weights for other people and other tools, with a model card."""
    out = _out_of(flags.section(ExportOptions))

    from ddpm_trainer.commands.export import export_run

    export_run(flags, out)


def _out_of(options: SampleOptions | ExportOptions) -> Path:
    if options.out is None:
        raise TrainerError("Say where to write, with --out DIR.")
    return Path(options.out)
