"""How soon input past a limit is refused, and how the cost grows below the limits. docs/limits.md has the figures.

    python -m benchmarks.limits

It needs Linux. Each command is a fresh process whose private memory is capped at 2 GB, and which must stay under that.
"""

import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import hide_gpus, new_parser, print_table

_MEMORY_CAP = 2 * 10**9
_KIB_IN_A_MIB = 1024
_GROWTH = 10
_STEPS_PER_MILESTONE = 2

_PAST_A_LIMIT = [
    "train --batch-size 10000000",
    "train --widths 8,100000",
    "train --depth 1000000",
    "train --image-size 100000",
    "train --num-samples 1000000000",
    "sample run --out drawn --count 1000000000",
    "evaluate run --count 1000000000",
    "train --data {0..99999999999}.tar",
    "train --data huge",
    "train --data huge.zip",
]


class Outcome(NamedTuple):
    """What one command did."""

    has_failed: bool
    last_line: str
    seconds: float
    peak_mib: float


def run_capped(command: str, work: Path) -> Outcome:
    """Run a command of ddpm-trainer in that folder, under the cap."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "ddpm_trainer", *command.split()],
        cwd=work,
        env=os.environ | {"DDPM_TRAINER_CACHE": str(work / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # Not the address space, of which torch's mapped libraries alone take more than the cap.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP)),
    )
    assert process.stdout
    with process.stdout:
        lines = process.stdout.read().splitlines()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return Outcome(bool(process.returncode), lines[-1], time.perf_counter() - began, usage.ru_maxrss / _KIB_IN_A_MIB)


def write_huge_files(work: Path) -> None:
    """Write a PNG whose header says 100,000 pixels a side, and a zip whose one member claims 2 GiB."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    (work / "huge").mkdir()
    (work / "huge/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    with zipfile.ZipFile(work / "huge.zip", "w") as archive:
        archive.writestr("a.png", b"0")
        archive.getinfo("a.png").file_size = 2**31 - 1


def refusal_row(command: str, work: Path) -> list[str]:
    outcome = run_capped(command, work)
    if not outcome.has_failed:
        sys.exit(f"`{command}` was not refused.")
    return [f"`{command}`", f"{outcome.seconds:.1f}", outcome.last_line]


def growth_row(job: str, command: str, work: Path) -> list[str]:
    outcome = run_capped(command, work)
    if outcome.has_failed:
        sys.exit(f"`{command}` failed: {outcome.last_line}")
    return [job, f"{outcome.seconds:.1f}", f"{outcome.peak_mib:.0f}"]


def growing_jobs(milestones: int, samples: int) -> dict[str, str]:
    """Return by their names the commands for those numbers of milestones and samples, and for ten times as many."""
    train = f"train --recipe tiny --save-every {_STEPS_PER_MILESTONE} --num-samples 4 --sample-steps 4"
    jobs = {
        f"{count:,} milestones": f"{train} --out run-{count} --steps {_STEPS_PER_MILESTONE * count}"
        for count in (milestones, _GROWTH * milestones)
    }
    return jobs | {
        f"{count:,} samples": f"sample run-{milestones} --out drawn-{count} --count {count}"
        for count in (samples, _GROWTH * samples)
    }


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--milestones", type=int, default=50, help="in the smaller run")
    parser.add_argument("--samples", type=int, default=1000, help="in the smaller draw")
    parser.add_argument("--only", choices=["refusals", "growth"])
    flags = parser.parse_args(arguments)
    hide_gpus()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        if flags.only != "growth":
            write_huge_files(work)
            print_table(["Command", "Seconds", "Last line"], (refusal_row(each, work) for each in _PAST_A_LIMIT))
        if flags.only != "refusals":
            jobs = growing_jobs(flags.milestones, flags.samples)
            print_table(["Job", "Seconds", "Peak MiB"], (growth_row(*job, work) for job in jobs.items()))


if __name__ == "__main__":
    main()
