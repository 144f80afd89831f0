"""Arithmetic per second in a step of each default network, against the machine's peak, and where the time goes.

    python -m benchmarks.flops [PATTERN] [--device cuda]

A step here is forward, backward and the optimizer, on the shape of the bundled images.
"""

import re
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import (
    as_in_training,
    first_batch,
    hide_gpus,
    model_of,
    network_size,
    new_parser,
    now,
    print_table,
    trainer_for,
    unconditional_predictor,
)

_OTHER_NETWORKS = {"`transformer`": {"network": "transformer"}, "`ddpm-unet`": {"network": "ddpm-unet"}}
JOBS: dict[str, dict[str, dict[str, Any]]] = {
    "cpu": {
        "`unet`, 1 minute": {"steps": 600},
        "`unet`, 4 minutes": {"steps": 2000},
        "`unet`, 16 minutes": {"steps": 8000},
        **_OTHER_NETWORKS,
    },
    "cuda": {"`unet`": {}, **_OTHER_NETWORKS},
}
"""The flags of each row, by device. On a CPU, the length of a run sizes its U-Net."""

_KINDS = {"Products": r"conv|::(add|b|badd)?b?mm$", "Attention": "attention|softmax", "Norms": "_norm", "Rest": ""}
"""An operator is of the first kind whose pattern is in its name."""

_HEADER = ["Network", "Parameters", "Images/s", "GFLOP/s", "Of peak", *_KINDS, "Optimizer"]
_PEAK_MATRIX_SIDE = {"cpu": 1536, "cuda": 8192}
_PROFILED_PASSES = 5
_OPTIMIZERS_SHARE_OF_TIMING = 0.25


def seconds_for(work: Callable[[], object], at_least: float) -> float:
    """Return the mean time of a call, over at least that many seconds of calls after an untimed one."""
    work()
    times: list[float] = []
    while not times or sum(times) < at_least:
        began = now()
        work()
        times.append(now() - began)
    return statistics.mean(times)


def peak_rate(device: str, seconds: float, dtype: torch.dtype = torch.float32) -> float:
    """Return the operations a second of a large matrix product."""
    side = _PEAK_MATRIX_SIDE[device]
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / seconds_for(lambda: matrix @ matrix, seconds)


def count_operations(work: Callable[[], object]) -> int:
    # The counter misses the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def shares_by_kind(work: Callable[[], object], device: str) -> list[float]:
    """Return the share of the work's time that each kind of operator takes in a profile."""
    with torch.profiler.profile() as profile:
        for _ in range(_PROFILED_PASSES):
            work()
    spent = dict.fromkeys(_KINDS, 0.0)
    for event in profile.key_averages():
        kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, event.key))
        if device == "cpu":
            spent[kind] += event.self_cpu_time_total
        elif event.key.startswith("aten::"):  # a kernel is listed again under its own name
            spent[kind] += event.self_device_time_total
    return [time / sum(spent.values()) for time in spent.values()]


def measure(flags: Mapping[str, Any], device: str, peak: float, seconds: float) -> list[str]:
    """Return one job's cells of the table."""
    trainer = trainer_for({**flags, "out": "results/unwritten", "dry_run": True})
    optimizer = trainer.optimizer
    for group in optimizer.param_groups:
        group["lr"] = 1e-3
    noisy = torch.randn(first_batch(trainer).images.shape, device=device)
    count = len(noisy)
    half_logsnr = torch.randn(count, device=device)
    predict = unconditional_predictor(model_of(trainer), count)

    def passes() -> None:
        optimizer.zero_grad()
        (predict(noisy, half_logsnr) - noisy.flip(0)).square().mean().backward()

    operations = count_operations(passes)
    in_passes = seconds_for(passes, seconds)
    in_optimizer = seconds_for(optimizer.step, _OPTIMIZERS_SHARE_OF_TIMING * seconds)
    step = in_passes + in_optimizer
    rate = operations / step
    return [
        f"{network_size(trainer) / 1e6:.2f}M",
        f"{count / step:.0f}",
        f"{rate / 1e9:.0f}",
        f"{rate / peak:.0%}",
        *(f"{share * in_passes / step:.0%}" for share in shares_by_kind(passes, device)),
        f"{in_optimizer / step:.0%}",
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the networks whose name matches")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="for which to repeat each timing")
    parser.add_argument("--batch-size", type=int, help="in place of each job's default; it too sizes a U-Net")
    flags = parser.parse_args(arguments)
    if flags.device == "cpu":
        hide_gpus()
    with as_in_training(flags.device):
        peak = peak_rate(flags.device, flags.seconds)
        rows = [
            [name, *measure(job | {"batch_size": flags.batch_size}, flags.device, peak, flags.seconds)]
            for name, job in JOBS[flags.device].items()
            if re.search(flags.pattern, name)
        ]
    print(f"Peak: {peak / 1e9:.0f} GFLOP/s")
    print_table(_HEADER, rows)


if __name__ == "__main__":
    main()
