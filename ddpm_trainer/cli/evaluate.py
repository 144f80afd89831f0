"""Score a run, or one set of images against another. Compare only scores with the same features and counts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ddpm_trainer.cli.flags import parse_checked
from ddpm_trainer.cli.help import Command, Positional
from ddpm_trainer.config.commands import (
    EvaluateOptions,
    FeatureOptions,
    GuideOptions,
    OverwriteOptions,
    TrainingDataOptions,
    WeightOptions,
)
from ddpm_trainer.config.launch import DeviceOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.console import say

COMMAND = Command(
    "evaluate",
    __doc__,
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
    positional=Positional("run", "anything that `sample` takes, or images in any form that --data takes"),
    examples=("results/photos", "results/photos --search", "drawn --reference photos"),
    everyday={
        "count": "The number of samples. Default: 1000.",
        "reference": "The real images. Default: the run's own.",
        "features": "dinov2, or inception for the standard FID.",
        "search": "Look for the best EMA length and autoguidance.",
        "out": "The folder for scores.json, copies.csv and copies.png.",
    },
)


def run(arguments: Sequence[str]) -> None:
    flags = parse_checked(COMMAND, arguments)

    from ddpm_trainer.commands.evaluate import evaluate
    from ddpm_trainer.core.distributed import leaving_together

    with leaving_together():
        result = evaluate(flags)
    if result is None:
        return
    for name, value in result.items():
        if name not in ("trials", "best_guided"):
            say(f"{name:18}{_as_text(value)}")
    if trials := result.get("trials"):
        _print_trials(trials)


def _print_trials(trials: Sequence[Mapping[str, Any]]) -> None:
    say("\nThose scores are of the best trial without autoguidance. A length of - is the checkpoint's own weights.")
    _print_row(trials[0].keys())
    for trial in trials:
        _print_row(trial.values())
    winner = min(trials, key=lambda trial: trial["frechet"])
    flags = [f"{flag(key)} {winner[key]:g}" for key in ("ema_length", "autoguidance") if winner[key] not in (None, 1)]
    say(f"The lowest distance is with {' '.join(flags) or 'neither flag'}.")


def _print_row(cells: Iterable[object]) -> None:
    say("".join(f"{_as_text(cell):14}" for cell in cells).rstrip())


def _as_text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
