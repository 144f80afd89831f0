"""Train a diffusion model. Run the same command again to resume it.

At each milestone, about five times in a short run, it saves a checkpoint (model-N.pt), a grid of samples
(sample-N.png) and report.html. For several GPUs, begin with `accelerate launch -m ddpm_trainer train`.
"""

from collections.abc import Sequence

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.cli.help import Command
from ddpm_trainer.config.given import TRAIN_SECTIONS, from_flags
from ddpm_trainer.storage.migrate import read_any_config

COMMAND = Command(
    "train",
    __doc__,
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


def run(arguments: Sequence[str]) -> None:
    request = from_flags(parse(COMMAND, arguments), read_any_config)

    from ddpm_trainer.api.trainer import Trainer
    from ddpm_trainer.core.distributed import leaving_together
    from ddpm_trainer.jobs.train import job_for

    with leaving_together():
        Trainer._of_job(job_for(request)).train()
