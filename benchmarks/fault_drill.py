"""SIGKILL real launches at seeded random moments, and compare each run with its unbroken twin.

python benchmarks/fault_drill.py --kills 36 --processes 1 2 3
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
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

TRAIN = Path(__file__).parents[1] / "train.py"
FLAGS = "--recipe tiny --optimizer muon --batch-size 7 --accumulate 2 --dropout 0.1 --flip --shift 1 --threads 1"
SAVING = "--save-every 7 --keep 3 --save-minutes 0.002 --num-samples 2 --sample-steps 4 --warmup-steps 40"
STEPS_PER_KILL = 16
MOMENTS = ["in a save"] * 4 + ["between saves"] * 4 + ["just after a save", "while starting"]


def launch(work: Path, out: Path, processes: int, steps: int) -> "subprocess.Popen[str]":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--num_processes {processes} --num_machines 1 --mixed_precision no --dynamo_backend no"
    if processes > 1:
        options += f" --multi_gpu --main_process_ip 127.0.0.1 --main_process_port {port}"
    flags = [*f"{FLAGS} {SAVING} --steps {steps}".split(), "--data", work / "images.npy", "--out", out]
    environment = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "DDPM_TRAINER_CACHE": str(work / "cache")}
    command = [sys.executable, "-m", "accelerate.commands.launch", *options.split(), TRAIN, *flags]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def partial_saves(out: Path) -> list[Path]:
    return list(out.glob(".model-*.partial"))


def newest_step(out: Path) -> int:
    """Every file under a checkpoint's name must load."""
    return max((torch.load(path, weights_only=True)["step"] for path in out.glob("model-*.pt")), default=0)


def kill_once(launcher: "subprocess.Popen[str]", out: Path, moment: str, choose: random.Random) -> int:
    """Returns the step that the launch said it began after."""
    assert launcher.stdout
    lines = []
    for line in launcher.stdout:
        lines.append(line)
        if announced := re.match(r"Resuming from .* at step (\d+)|New run", line):
            break
    else:
        sys.exit(f"The launch failed:\n{''.join(lines)}")
    family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    if moment == "while starting":  # as it tidies the folder after the last kill
        time.sleep(choose.uniform(0, 0.03))
    else:
        log, rows = out / "metrics.jsonl", int(announced[1] or 0) + choose.randint(1, 9)
        while launcher.poll() is None and (not log.exists() or log.read_bytes().count(b"\n") < rows):
            time.sleep(0.002)
        time.sleep(choose.uniform(0, 0.02))
        for wanted in {"in a save": [False, True], "just after a save": [False, True, False]}.get(moment, []):
            while bool(partial_saves(out)) != wanted and launcher.poll() is None:
                time.sleep(0.0005)
        time.sleep(choose.uniform(0, 0.004))
    for process in reversed(family):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.communicate()
    return int(announced[1] or 0)


def identical(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(identical(first[key], second[key]) for key in first)
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def finish(launcher: "subprocess.Popen[str]") -> str:
    output = launcher.communicate()[0]
    if launcher.returncode:
        sys.exit(f"The launch failed:\n{output}")
    return output


def drill(work: Path, processes: int, kills: int, choose: random.Random) -> None:
    whole, broken, steps = work / f"whole-{processes}", work / f"broken-{processes}", 40 + STEPS_PER_KILL * kills
    finish(launch(work, whole, processes, steps))
    moments, torn, saved = Counter[str](), 0, []
    for _ in range(kills):
        moment, expected = choose.choice(MOMENTS), newest_step(broken)
        if expected == steps:
            sys.exit("The run ended before the kills did.")
        before = partial_saves(broken)
        began = kill_once(launch(work, broken, processes, steps), broken, moment, choose)
        if began != expected:
            sys.exit(f"A launch went on from step {began}, and the newest save was of step {expected}.")
        moments[moment] += 1
        torn += bool(partial_saves(broken)) and not (before and moment == "while starting")
        saved.append(newest_step(broken))
    if f"at step {saved[-1]}" not in finish(launch(work, broken, processes, steps)) and saved[-1]:
        sys.exit("The last launch did not go on from the newest save.")

    faults = ["metrics.jsonl has not one row per step"] * ((broken / "metrics.jsonl").read_text().count("\n") != steps)
    for path in [whole / "metrics.jsonl", *whole.glob("*.png"), *whole.glob("*.pt")]:
        twin = broken / path.name
        if not twin.exists():
            # A kill between a save and its grid, or its pruning, must be made good.
            faults.append(f"{path.name} is missing")
        elif path.suffix == ".pt":
            ours, theirs = (torch.load(each, weights_only=True) for each in (path, twin))
            keys = ("step", "model", "opt", "ema", "scaler")
            faults += [f"{key} differs in {path.name}" for key in keys if not identical(ours[key], theirs[key])]
        elif path.read_bytes() != twin.read_bytes():
            faults.append(f"{path.name} differs")
    if faults:
        sys.exit(f"{processes} process(es): {'; '.join(faults)}")
    print(
        f"{processes} process(es), {steps} steps, {kills} kills aimed {dict(moments)}; "
        f"{torn} left a half-written save; "
        f"went on from {len(set(saved))} different steps; checkpoints, log and grids identical",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=36, help="for each number of processes")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "images.npy", np.random.default_rng(0).integers(0, 256, (23, 8, 8, 3), np.uint8))
        for count in arguments.processes:
            drill(Path(folder), count, arguments.kills, random.Random(f"{arguments.seed}/{count}"))
