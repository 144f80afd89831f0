"""Score a run, or one set of images against another. Compare only scores with the same features and counts."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveInt

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.config.data import Size
from ddpm_trainer.config.evaluation import FEWEST_IMAGES, FeatureSettings
from ddpm_trainer.config.objectives import SamplingSettings
from ddpm_trainer.config.section import PathText, Section, Values, check, flag, select
from ddpm_trainer.config.training import Seed
from ddpm_trainer.core.console import say
from ddpm_trainer.weights.options import GuideFlags, WeightFlags

Count = Annotated[int, Field(ge=FEWEST_IMAGES)]


class EvaluateFlags(Section):
    """What to score"""

    run: PathText = ""
    reference: PathText | None = None
    """The real images. Default: the run's held-out ones if there are enough, else its training images."""
    count: Count = 1000
    """The number of samples."""
    reference_count: Count | None = None
    """The most real images to use. Default: the same as --count."""
    seed: Seed = 0
    """Decides the noise."""
    search: bool = False
    """Try several values of --ema-length, and then of --autoguidance. It takes about ten times as long."""
    image_size: Size | None = None
    """For two sets of images: the size at which to compare them. Default: as for training on the first."""
    out: PathText | None = None
    """The folder for scores.json and copies.png. Default: evaluation in the run folder, else in results."""
    cache_dir: PathText | None = None
    """Where decoded images and their features are kept."""
    threads: PositiveInt | None = None
    """CPU threads per process."""


def run(arguments: Sequence[str]) -> None:
    of_a_model = (SamplingSettings, WeightFlags, GuideFlags)
    sections = (EvaluateFlags, FeatureSettings, *of_a_model)
    source = ("run", "anything that `sample` takes, or images in any form that --data takes")
    values = check(parse("evaluate", __doc__, sections, arguments, source), sections)
    flags, features = EvaluateFlags(**select(values, EvaluateFlags)), FeatureSettings(**select(values, FeatureSettings))

    from ddpm_trainer.commands.evaluate import evaluate
    from ddpm_trainer.core.distributed import leaving_together

    with leaving_together():
        result = evaluate(flags, features.features, select(values, *of_a_model))
    if result:
        _print(result)


def _print(result: Values) -> None:
    def text(value: object) -> str:
        return f"{value:.5g}" if isinstance(value, float) else "-" if value is None else str(value)

    for name, value in result.items():
        if name not in ("trials", "best_guided"):
            say(f"{name:18}{text(value)}")
    if trials := result.get("trials"):
        say("\nThose scores are of the best trial without autoguidance. A length of - is the checkpoint's own weights.")
        for cells in (trials[0], *(trial.values() for trial in trials)):
            say("".join(f"{text(cell):14}" for cell in cells).rstrip())
        winner = min(trials, key=lambda trial: trial["frechet"])
        flags = [
            f"{flag(key)} {winner[key]:g}" for key in ("ema_length", "autoguidance") if winner[key] not in (None, 1)
        ]
        say(f"The lowest distance is with {' '.join(flags) or 'neither flag'}.")
