"""What resuming adds to the peak memory of each of several processes, as a multiple of the checkpoint's size.

    python -m benchmarks.resume_memory [--megabytes 400] [--processes 2]

It measures from when a process has built its model until its `Trainer` has loaded the checkpoint. It needs Linux.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.common import hide_gpus, new_parser, package_at, silenced
from ddpm_trainer import Trainer
from ddpm_trainer.core.distributed import leaving_together

_WIDTH = 500
_MEGABYTES_PER_LAYER = 4  # 1 of weights, 1 of their EMA, and 2 of AdamW's moments


class Layers(nn.Sequential):
    def __init__(self, megabytes: int) -> None:
        super().__init__(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(max(1, megabytes // _MEGABYTES_PER_LAYER))))

    def forward(self, batch: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(batch).square().mean()


def trainer_of(model: nn.Module, out: Path) -> Trainer:
    return Trainer(model, repeat(torch.ones(2, _WIDTH)), out=out, steps=2, stop_at_step=1)


def _bytes_in_status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def measure_this_process(out: Path, megabytes: int) -> None:
    trainer_of(Layers(0), out / "unwritten")  # which connects the processes, and imports what training needs
    model = Layers(megabytes)
    before = _bytes_in_status("VmRSS")
    trainer = trainer_of(model, out)
    added, size = _bytes_in_status("VmHWM") - before, (out / "model-last.pt").stat().st_size
    assert trainer.step == 1
    rank = trainer.accelerator.process_index
    line = f"Process {rank}: {added / 1e6:.0f} MB more, {added / size:.2f} times the checkpoint's {size / 1e6:.0f} MB\n"
    sys.stdout.write(line)


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=400)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--resume", type=Path, help="be one of the processes, and resume this run")
    flags = parser.parse_args(arguments)
    hide_gpus()
    if flags.resume:
        with leaving_together():
            measure_this_process(flags.resume, flags.megabytes)
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": str(flags.processes), "ACCELERATE_USE_CPU": "true"}
    with tempfile.TemporaryDirectory() as out:
        with silenced():
            trainer_of(Layers(flags.megabytes), Path(out)).train()
        command = [
            sys.executable,
            "-m",
            "benchmarks.resume_memory",
            f"--resume={out}",
            f"--megabytes={flags.megabytes}",
        ]
        environments = [
            os.environ | group | {"RANK": rank, "LOCAL_RANK": rank} for rank in map(str, range(flags.processes))
        ]
        processes = [subprocess.Popen(command, env=each, cwd=package_at(None, Path(out))) for each in environments]
        if any([process.wait() for process in processes]):  # noqa: C419
            sys.exit("A process failed.")


if __name__ == "__main__":
    main()
