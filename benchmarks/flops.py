"""Arithmetic per second in a step of each default network, against the machine's peak, and where the time goes.

python -m benchmarks.flops [--device cuda]
"""

import argparse
import os
import re
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ddpm_trainer.commands.train import assemble

BY_LENGTH = {
    "`unet`, 1 minute": {"steps": 600},
    "`unet`, 4 minutes": {"steps": 2000},
    "`unet`, 16 minutes": {"steps": 8000},
}
OTHERS = {"`transformer`": {"network": "transformer"}, "`ddpm-unet`": {"network": "ddpm-unet"}}
JOBS = {"cpu": BY_LENGTH | OTHERS, "cuda": {"`unet`": {}} | OTHERS}
KINDS = {"products": r"conv|::(add|b|badd)?b?mm$", "attention": "attention|softmax", "norms": "_norm"}


def seconds_for(work: Callable[[], object], device: str, at_least: float = 2.0) -> float:
    times: list[float] = []
    while sum(times[1:]) < at_least:
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return sum(times[1:]) / len(times[1:])


def measure(flags: dict, device: str, peak: float) -> list[str]:
    trainer = assemble([flags | {"out": "results/unwritten", "dry_run": True}])
    model, count = trainer.model, trainer._setup.feed.batch_size
    images, levels = torch.randn(count, *model.shape, device=device), torch.randn(count, device=device)
    for group in trainer.optimizer.param_groups:
        group["lr"] = 1e-3

    def passes() -> None:
        trainer.optimizer.zero_grad()
        (model._predict(images, levels, None) - images.flip(0)).square().mean().backward()

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses the CPU's fused kernel
        passes()
    in_passes, in_optimizer = seconds_for(passes, device), seconds_for(trainer.optimizer.step, device, 0.5)
    with torch.profiler.profile() as profile:
        for _ in range(5):
            passes()
    spent: Counter[str] = Counter()
    for event in profile.key_averages():
        if device == "cpu" or event.key.startswith("aten::"):
            kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, event.key)), "rest")
            spent[kind] += event.self_cpu_time_total if device == "cpu" else event.self_device_time_total
    step = in_passes + in_optimizer
    shares = [*(spent[kind] / spent.total() * in_passes for kind in (*KINDS, "rest")), in_optimizer]
    rate, size = counter.get_total_flops() / step, sum(each.numel() for each in model.network.parameters())
    figures = [f"{size / 1e6:.2f}M", f"{count / step:.0f}", f"{rate / 1e9:.0f}", f"{rate / peak:.0%}"]
    return figures + [f"{share / step:.0%}" for share in shares]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        torch.set_float32_matmul_precision("high")  # as in training
    side = 1536 if device == "cpu" else 8192
    matrix = torch.randn(side, side, device=device)
    peak = 2 * side**3 / seconds_for(lambda: matrix @ matrix, device)
    rows = [[name, *measure(flags, device, peak)] for name, flags in JOBS[device].items()]
    print(f"Peak: {peak / 1e9:.0f} GFLOP/s")
    header = ["Network", "Parameters", "Images/s", "GFLOP/s", "Of peak", *map(str.title, (*KINDS, "rest", "optimizer"))]
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
