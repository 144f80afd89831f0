"""SIGKILL real launches at seeded random moments, and compare each run with its unbroken twin.

    python -m benchmarks.fault_drill --kills 36 --processes 1 2 3
    python -m benchmarks.fault_drill --kills 10 --processes 2 -- --condition left --vae stabilityai/sd-vae-ft-mse

What follows the -- is added to the job's flags.
It imports nothing from this repository, and sees a run only through its output and its folder.
"""

import argparse
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

_TRAIN = Path(__file__).parents[1] / "train.py"
_JOB = "--recipe tiny --optimizer muon --batch-size 7 --accumulate 2 --dropout 0.1 --flip --threads 1"
_PLAIN_JOB = ["--shift", "1"]  # which latents cannot take
_SAVING = "--save-every 7 --keep 3 --save-minutes 0.002 --num-samples 2 --sample-steps 4"
_DATA_SHAPE = (23, 8, 16, 3)  # a count that no batch divides
_WARMUP_STEPS = 40
_STEPS_PER_KILL = 16
_MOST_STEPS_BEFORE_AIMING = 9

_IN_A_SAVE = "in a save"
_BETWEEN_SAVES = "between saves"
_AFTER_A_SAVE = "just after a save"
_WHILE_STARTING = "while starting"  # as the launch tidies the folder after the last kill
_MOMENTS = [_IN_A_SAVE] * 4 + [_BETWEEN_SAVES] * 4 + [_AFTER_A_SAVE, _WHILE_STARTING]
_SAVING_STATES_BEFORE = {_BETWEEN_SAVES: [], _IN_A_SAVE: [False, True], _AFTER_A_SAVE: [False, True, False]}
"""The answers to "is a save under way?" that lead up to each moment."""

# In seconds: the longest random delays, and the time between two looks.
_DELAY_IN_THE_START = 0.03
_DELAY_IN_A_STEP = 0.02
_DELAY_IN_A_SAVE = 0.004
_LOG_POLL = 0.002
_SAVE_POLL = 0.0005

_COMPARED_KEYS = ("step", "model", "opt", "ema", "scaler")


@dataclass(frozen=True)
class Run:
    """A run of the drill's job, in a folder beside its data and its cache."""

    out: Path
    processes: int
    steps: int
    more_flags: list[str]

    def launch(self) -> subprocess.Popen[str]:
        """Start the real launcher, on the CPU and on loopback."""
        options = f"--num_processes {self.processes} --num_machines 1 --mixed_precision no --dynamo_backend no"
        if self.processes > 1:
            options += f" --multi_gpu --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
        flags = f"{_JOB} {_SAVING} --warmup-steps {_WARMUP_STEPS} --steps {self.steps}".split()
        places = ["--data", str(self.out.with_name("images.npy")), "--out", str(self.out)]
        environment = os.environ | {
            "ACCELERATE_USE_CPU": "true",
            "GLOO_SOCKET_IFNAME": "lo",
            "DDPM_TRAINER_CACHE": str(self.out.with_name("cache")),
        }
        command = [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            *options.split(),
            str(_TRAIN),
            *flags,
            *self.more_flags,
            *places,
        ]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def finish(self) -> str:
        """Launch, wait for the end, and return the output."""
        launcher = self.launch()
        output, _ = launcher.communicate()
        if launcher.returncode:
            sys.exit(f"The launch failed:\n{output}")
        return output

    @property
    def log(self) -> Path:
        return self.out / "metrics.jsonl"

    def logged_rows(self) -> int:
        return self.log.read_bytes().count(b"\n") if self.log.exists() else 0

    def has_partial_save(self) -> bool:
        return any(self.out.glob(".model-*.partial"))

    def newest_step(self) -> int:
        """Return the highest step that is saved. Every file under a checkpoint's name must load."""
        return max((torch.load(path, weights_only=True)["step"] for path in self.out.glob("model-*.pt")), default=0)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read_first_step(launcher: subprocess.Popen[str]) -> int:
    """Wait for a launch to say which step it begins after, and return that."""
    assert launcher.stdout
    lines = []
    for line in launcher.stdout:
        lines.append(line)
        if announced := re.match(r"Resuming from .* at step (\d+)|New run", line):
            return int(announced[1] or 0)
    sys.exit(f"The launch failed:\n{''.join(lines)}")


def wait_for(moment: str, run: Run, launcher: subprocess.Popen[str], began: int, choose: random.Random) -> None:
    """Return at a moment of that kind, a few steps after the launch began, or when the launch has ended."""
    if moment == _WHILE_STARTING:
        time.sleep(choose.uniform(0, _DELAY_IN_THE_START))
        return
    rows = began + choose.randint(1, _MOST_STEPS_BEFORE_AIMING)
    while launcher.poll() is None and run.logged_rows() < rows:
        time.sleep(_LOG_POLL)
    time.sleep(choose.uniform(0, _DELAY_IN_A_STEP))
    for is_saving in _SAVING_STATES_BEFORE[moment]:
        while launcher.poll() is None and run.has_partial_save() != is_saving:
            time.sleep(_SAVE_POLL)
    time.sleep(choose.uniform(0, _DELAY_IN_A_SAVE))


def launch_and_kill(run: Run, moment: str, choose: random.Random) -> int:
    """Kill a launch and all its processes at that moment, and return the step that it said it began after."""
    launcher = run.launch()
    began = read_first_step(launcher)
    parent = psutil.Process(launcher.pid)
    family = [parent, *parent.children(recursive=True)]
    wait_for(moment, run, launcher, began, choose)
    for process in reversed(family):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.communicate()
    return began


def identical(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(identical(first[key], second[key]) for key in first)
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def differences(whole: Run, broken: Run) -> list[str]:
    """Return a phrase for each way in which the broken run's log, grids or checkpoints are not its twin's."""
    faults = []
    if broken.logged_rows() != broken.steps:
        faults.append("metrics.jsonl has not one row per step")
    for path in [whole.log, *whole.out.glob("*.png"), *whole.out.glob("*.pt")]:
        twin = broken.out / path.name
        if not twin.exists():
            # A kill between a save and its grid, or its pruning, must be made good.
            faults.append(f"{path.name} is missing")
        elif path.suffix == ".pt":
            expected = torch.load(path, weights_only=True)
            found = torch.load(twin, weights_only=True)
            unequal = [key for key in _COMPARED_KEYS if not identical(expected[key], found[key])]
            faults += [f"{key} differs in {path.name}" for key in unequal]
        elif path.read_bytes() != twin.read_bytes():
            faults.append(f"{path.name} differs")
    return faults


def drill(work: Path, processes: int, kills: int, more_flags: list[str], choose: random.Random) -> None:
    """Run the job unbroken and then with kills, and exit with a message unless the two end alike."""
    steps = _WARMUP_STEPS + _STEPS_PER_KILL * kills
    whole = Run(work / f"whole-{processes}", processes, steps, more_flags)
    broken = Run(work / f"broken-{processes}", processes, steps, more_flags)
    whole.finish()

    moments = Counter[str]()
    torn_saves = 0
    saved_steps = []
    for _ in range(kills):
        moment = choose.choice(_MOMENTS)
        expected = broken.newest_step()
        if expected == steps:
            sys.exit("The run ended before the kills did.")
        may_keep_old_partial = moment == _WHILE_STARTING and broken.has_partial_save()
        began = launch_and_kill(broken, moment, choose)
        if began != expected:
            sys.exit(f"A launch went on from step {began}, and the newest save was of step {expected}.")
        moments[moment] += 1
        torn_saves += broken.has_partial_save() and not may_keep_old_partial
        saved_steps.append(broken.newest_step())

    output = broken.finish()
    if saved_steps[-1] and f"at step {saved_steps[-1]}" not in output:
        sys.exit("The last launch did not go on from the newest save.")
    if faults := differences(whole, broken):
        sys.exit(f"{processes} process(es): {'; '.join(faults)}")
    print(
        f"{processes} process(es), {steps} steps, {kills} kills aimed {dict(moments)}; "
        f"{torn_saves} left a half-written save; "
        f"went on from {len(set(saved_steps))} different steps; checkpoints, log and grids identical",
        flush=True,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=36, help="for each number of processes")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("training", nargs="*", help="further flags for `train`")
    flags = parser.parse_args(arguments)
    if flags.kills < 1:
        parser.error("--kills must be at least 1.")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        np.save(work / "images.npy", np.random.default_rng(0).integers(0, 256, _DATA_SHAPE, np.uint8))
        for processes in flags.processes:
            drill(
                work, processes, flags.kills, flags.training or _PLAIN_JOB, random.Random(f"{flags.seed}/{processes}")
            )


if __name__ == "__main__":
    main()
