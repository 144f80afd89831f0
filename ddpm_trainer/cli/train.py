"""Train a diffusion model. The same command again goes on from the newest checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.config.run import SECTIONS
from ddpm_trainer.config.section import PathText, Section, check, select
from ddpm_trainer.config.toml import read_config, read_recipe


class LayerFlags(Section):
    """Settings in bulk. Precedence: defaults < the stored run < recipe < config < flags"""

    recipe: str | None = None
    """tiny, ddpm, 32px, 64px, 128px or 256px."""
    config: PathText | None = None
    """A TOML file whose keys are these flags' names. A run's config.toml is one."""


def run(arguments: Sequence[str]) -> None:
    flags = parse("train", __doc__, (LayerFlags, *SECTIONS), arguments)
    bulk = check(select(flags, LayerFlags), [LayerFlags])
    config = read_config(Path(bulk["config"])) if "config" in bulk else {}
    named_in_config = config.pop("recipe", None)
    recipe = bulk.get("recipe", named_in_config)
    lowest = check(read_recipe(str(recipe)) if recipe is not None else {}, SECTIONS, f"the recipe {recipe}")
    given = [
        check(config, SECTIONS, bulk.get("config")),
        check(select(flags, *SECTIONS), SECTIONS),
    ]

    from ddpm_trainer.commands.train import assemble  # only now, so that a mistake above does not wait for torch
    from ddpm_trainer.core.distributed import leaving_together

    with leaving_together():
        assemble(given, lowest).train()
