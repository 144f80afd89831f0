"""The quality run: this trainer and diffusers' example, for equal time on the same images."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import Row, as_in_training, model_of, seconds_in_steps
from benchmarks.gpu.trial import Trial, train
from benchmarks.photograph_scores import score
from benchmarks.race.peers import PEERS
from benchmarks.race.peers.base import Peer, Stopwatch
from benchmarks.race.sets import OwnImages, to_bytes
from ddpm_trainer.core.images import save_png, to_grid
from ddpm_trainer.errors import TrainerError

_TINY_PEERS: dict[str, dict[str, Any]] = {
    "diffusers": {"widths": [8, 8, 8, 8], "layers": 1, "batch_size": 2},
    "denoising-diffusion-pytorch": {"widths": [8, 8, 8], "heads": 1, "head_width": 8, "batch_size": 8},
}
_SHARE_FOR_EACH_TRAINER = 0.25  # of the part's time. The rest is for reading, timing, sampling and scoring.
_SAMPLES = 256
_SAMPLES_IN_A_REHEARSAL = 12
_DRAWN_AT_ONCE = 64
_GRID_SHAPE = (4, 12)


def train_peer(trial: Trial, name: str, images: OwnImages, minutes: float) -> tuple[Peer, dict[str, Any]]:
    """Return a peer with its averaged weights after that long, and its steps and seconds."""
    peer = PEERS[name](images, _TINY_PEERS[name] if trial.is_rehearsal else {}, trial.device)
    folder = Path(tempfile.mkdtemp(dir=trial.work))
    with as_in_training(trial.device):
        peer.train(Stopwatch([minutes], folder), trial.work)
    facts = torch.load(folder / f"{minutes:g}.pt")
    peer.model.load_state_dict(facts.pop("weights"))
    peer.model.eval()
    return peer, facts


def compare_quality(trial: Trial, seconds: float) -> Iterator[Row]:
    """Train both, write a grid of each, and score them if that can be done offline."""
    if (data := trial.photographs) is None:
        yield {"skipped": "it needs --data"}
        return
    trial = trial.with_stand_ins()
    minutes = trial.minutes or min(1 / 30 if trial.is_rehearsal else 1, _SHARE_FOR_EACH_TRAINER * seconds / 60)
    count = _SAMPLES_IN_A_REHEARSAL if trial.is_rehearsal else _SAMPLES

    flags = {"data": str(data), "channels": 3, "steps": None, "minutes": minutes, "loss_network": trial.loss_network}
    trainer = train(trial.job(trial.image_size, **flags))
    model = model_of(trainer)
    with trainer.ema_weights():
        samples = {"ddpm-trainer": model.sample(count)}
    facts = {"steps": trainer.step, "seconds": seconds_in_steps(trainer), "critic": model.spec.perceptual is not None}
    yield {"trainer": "ddpm-trainer"} | facts | with_grid(trial, "quality-ddpm-trainer", samples["ddpm-trainer"])

    if find_spec("diffusers"):
        peer, facts = train_peer(trial, "diffusers", OwnImages(data, trial.image_size), minutes)
        sizes = [min(_DRAWN_AT_ONCE, count - first) for first in range(0, count, _DRAWN_AT_ONCE)]
        with torch.no_grad():
            samples["diffusers"] = torch.cat([peer.draw(size, "ddpm").cpu() for size in sizes]).clamp(0, 1)
        yield {"trainer": "diffusers"} | facts | with_grid(trial, "quality-diffusers", samples["diffusers"])
    else:
        yield {"skipped": "diffusers is not installed"}
    yield from _scores(trial, data, samples)


def with_grid(trial: Trial, name: str, samples: Tensor) -> Row:
    """Write a grid of the first samples, and return the entry of a row that names it."""
    grid = f"{name}.png"
    save_png(to_grid(samples[: math.prod(_GRID_SHAPE)], _GRID_SHAPE[1]), trial.out / grid)
    return {"grid": grid}


def _scores(trial: Trial, data: Path, samples: Mapping[str, Tensor]) -> Iterator[Row]:
    try:
        for name, images in samples.items():
            yield {"trainer": name, **score(to_bytes(images), data, trial.features, trial.work, trial.device)}
    except (TrainerError, AssertionError) as error:  # no features on this machine, or no held-out images
        yield {"skipped": f"the scores: {error}"}
