"""Train a diffusion model. The same command again goes on from the newest checkpoint."""

from collections.abc import Sequence

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.config.given import TRAIN_SECTIONS, BulkOptions, from_flags


def run(arguments: Sequence[str]) -> None:
    request = from_flags(parse("train", __doc__, (BulkOptions, *TRAIN_SECTIONS), arguments))

    from ddpm_trainer.commands.train import build_trainer
    from ddpm_trainer.core.distributed import leaving_together

    with leaving_together():
        build_trainer(request).train()
