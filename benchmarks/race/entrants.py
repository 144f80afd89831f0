"""An entrant is one training run. It leaves weights at one or more moments, and samples are drawn from those."""

import json
import re
import shutil
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed
from PIL import Image

from benchmarks.common import ROOT, as_in_training
from benchmarks.photograph_scores import SAMPLES
from benchmarks.race.peers import PEERS
from benchmarks.race.peers.base import EVALUATIONS, Stopwatch
from benchmarks.race.sets import ImageSet, OwnImages, as_our_data, to_bytes
from ddpm_trainer.config.section import flag

OURS = "ddpm-trainer"
USUAL_CORES = 2
USUAL_SAMPLES = 1000
_DRAWN_AT_ONCE = {"cpu": 50, "cuda": 1000}
_RECORDED_SETTINGS = ("widths", "patch_size", "depth", "batch_size", "lr")


@dataclass(frozen=True)
class Entrant:
    """A table of an entrants-*.toml, with one of its seeds."""

    name: str
    tool: str
    images: ImageSet
    minutes: float
    seed: int = 0
    cores: int = USUAL_CORES
    samples: int = USUAL_SAMPLES
    earlier: list[float] = field(default_factory=list)
    """For a peer: further moments to score, in minutes."""
    sampler: str = "ddim"
    """For a peer."""
    trained_as: str | None = None
    """The name of the entrant whose run this one draws from, with the flags in `drawing`."""
    drawing: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """A peer's, or our flags."""

    @property
    def key(self) -> str:
        return f"{self.images}/{self.name.replace(',', '').replace(' ', '-')}/{self.minutes:g}min-seed{self.seed}"

    @property
    def _run_key(self) -> str:
        return replace(self, name=self.trained_as or self.name).key

    @property
    def moments(self) -> list[float]:
        return [*self.earlier, self.minutes]

    def samples_file(self, moment: float, work: Path) -> Path:
        return work / self.key / f"{moment:g}.npy"

    def train(self, work: Path, device: str) -> None:
        folder = work / self._run_key
        if (folder / f"{self.minutes:g}.pt").exists():
            return
        folder.mkdir(parents=True, exist_ok=True)
        if self.tool == OURS:
            self._train_ours(folder, work)
        else:
            set_seed(self.seed)
            peer = PEERS[self.tool](self.images, self.options, device)
            with as_in_training(device):  # a peer gets the allocator or the TF32 that our trainer sets for itself
                peer.train(Stopwatch(self.moments, folder), work)

    def _train_ours(self, folder: Path, work: Path) -> None:
        """Train by the command that a user would type. A resumed run would be timed wrongly, so each try is new."""
        run = folder / f"run-{len(list(folder.iterdir()))}"
        flags = {"data": as_our_data(self.images, work), "out": run, "seed": self.seed, "threads": self.cores}
        flags |= {} if "steps" in self.options else {"minutes": self.minutes}
        flags |= {"image_size": self.images.side} if isinstance(self.images, OwnImages) else {}
        began = time.perf_counter()
        output = self._run(["accelerate.commands.launch", "-m", "ddpm_trainer", "train"], flags | self.options)
        whole = time.perf_counter() - began
        last = torch.load(max(run.glob("model-*.pt"), key=lambda path: path.stat().st_mtime))
        print(output)
        fitting_seconds = sum(map(float, re.findall(r"fitted in ([\d.]+) s", output)))
        seconds = last["run"]["seconds"] + fitting_seconds
        facts = {"run": run.name, "steps": last["step"], "seconds": seconds, "command_seconds": whole}
        facts |= {key: last["settings"].get(key) for key in _RECORDED_SETTINGS}
        torch.save(json.loads(json.dumps(facts)), folder / f"{self.minutes:g}.pt")

    def _run(self, module: list[str], flags: dict[str, Any]) -> str:
        """Run a Python module beside the package, and return its output."""
        arguments = [flag(f"no_{key}") if value is False else f"{flag(key)}={value}" for key, value in flags.items()]
        return subprocess.check_output([sys.executable, "-m", *module, *arguments], cwd=ROOT, text=True)

    def draw(self, moment: float, work: Path, device: str) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the samples, and what is known of the training behind them."""
        facts = torch.load(work / self._run_key / f"{moment:g}.pt")
        group = _DRAWN_AT_ONCE[device]
        if self.tool == OURS:
            run = work / self._run_key / facts.pop("run")
            out = work / self.key / "drawn"
            shutil.rmtree(out, ignore_errors=True)  # or the samples are added to those of another moment
            flags = {"count": self.samples, "batch_size": group, "out": out}
            if not isinstance(self.images, OwnImages):  # on photographs we take our default, which is fewer
                flags["steps"] = EVALUATIONS
            self._run(["ddpm_trainer", "sample", str(run)], flags | {"seed": self.seed} | self.drawing)
            pictures = [np.asarray(Image.open(path)) for path in sorted(out.glob("*.png"))]
            return np.stack([np.atleast_3d(picture) for picture in pictures]), facts
        peer = PEERS[self.tool](self.images, self.options, device)
        peer.model.load_state_dict(facts.pop("weights"))
        peer.model.eval()
        torch.manual_seed(self.seed)
        with torch.no_grad():
            groups = [peer.draw(group, self.sampler) for _ in range(0, self.samples, group)]
        return to_bytes(torch.cat(groups)[: self.samples]), facts


def read_entrants(race: str = "cpu", photographs: OwnImages | None = None) -> list[Entrant]:
    """Return those of entrants-RACE.toml. The race on photographs names no set, and runs on those that are given."""
    tables = tomllib.loads(Path(__file__).with_name(f"entrants-{race}.toml").read_text())["entrant"]
    shared: dict[str, Any] = {"images": photographs, "samples": SAMPLES} if photographs else {}
    return [Entrant(**shared, **table, seed=seed) for table in tables for seed in table.pop("seeds", [0])]
