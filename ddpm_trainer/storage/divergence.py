"""diverged.json: the note that a diverged launch leaves, which sends the next one back to a healthy checkpoint."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.core.files import atomic_write

LONGEST_SPIKE = 2
"""The most bad steps in a row that are put down to their batches, and not to the weights."""

STEERING_KEYS = ("lr", "group_lr", "lr_schedule", "warmup_steps", "warmup_epochs", "clip_grad")
"""The settings that decide how far an update moves the weights."""


@dataclass(frozen=True)
class Divergence:
    """Where a run diverged, and where it goes back to."""

    step: int
    healthy: str | None
    """The name of the last healthy checkpoint, or None if there is none."""
    steering: FlatSettings
    """The values that it diverged with, which the next launch does not inherit."""


def write_divergence(path: Path, step: int, healthy: str | None, config: RunConfig) -> None:
    steering = {key: value for key, value in config.stored().items() if key in STEERING_KEYS}
    with atomic_write(path) as file:
        file.write(json.dumps(asdict(Divergence(step, healthy, steering))).encode() + b"\n")


def read_divergence(path: Path) -> Divergence | None:
    """Return the note, or None if there is none. A file of that name with anything else in it is not one."""
    try:
        note = json.loads(path.read_bytes())
        return Divergence(int(note["step"]), note["healthy"] and Path(note["healthy"]).name, dict(note["steering"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
