"""What the loop costs beside a bare one, and beside denoising-diffusion-pytorch's on that library's own module.

    python -m benchmarks.overhead [--device cuda]

A shared machine's speed drifts by more than these differences, so the two sides take turns.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks.race.sets import as_folder
from ddpm_trainer import Hook, Trainer
from ddpm_trainer.commands.train import assemble


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class BareTwin(Hook):
    """After every few steps, some of a copy of the model: only forward, backward and the optimizer.

    The strict kind has no noise to draw and a plain squared error. The other calls the model on one fixed batch.
    """

    EVERY, TURN = 10, 4

    def __init__(self, trainer: Trainer) -> None:
        model, self.optimizer = copy.deepcopy((trainer.model, trainer.optimizer))
        for group in self.optimizer.param_groups:
            group["lr"] = 1e-3
        batch = trainer._setup.feed.peek()[0][0]
        noisy, levels = torch.randn_like(batch.images), torch.rand(batch.global_size, device=model.device)
        self.losses = {
            "strict": lambda: (model._predict(noisy, levels, None) - batch.images).square().mean(),
            "with noise and loss": lambda: model(batch)["loss"],
        }
        self.seconds: dict[str, list[float]] = {kind: [] for kind in self.losses}

    def on_log(self, trainer: Trainer, row: dict) -> None:
        turn, left = divmod(trainer.step, self.EVERY)
        kind = list(self.losses)[turn % 2]
        if not left:
            began = now()
            for _ in range(self.TURN):
                self.losses[kind]().backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            self.seconds[kind].append(now() - began)


def against_a_bare_loop(work: Path) -> None:
    """The default job, with its log, validation, checkpoints, grids and report."""
    trainer = assemble([{"out": str(work / "default")}])
    trainer._hooks.append(twin := BareTwin(trainer))
    began = now()
    trainer.train()
    whole = (now() - began - sum(map(sum, twin.seconds.values()))) / trainer.step
    print(f"ms a step: {1e3 * trainer._state.record.seconds / trainer.step:.1f}, with milestones {1e3 * whole:.1f}")
    for kind, turns in twin.seconds.items():
        bare = statistics.mean(turns) / twin.TURN
        print(f"Bare, {kind}: {1e3 * bare:.1f} ms; the whole loop has {bare / whole:.1%} of its speed")


def time_peers_module(side: str, folder: Path, out: Path, steps: int = 8) -> float:
    """The same module, dataset class and batches of 2 x 16. Neither side saves or samples within the timed steps."""
    import denoising_diffusion_pytorch as peer
    from denoising_diffusion_pytorch.denoising_diffusion_pytorch import Dataset

    model, stamps = peer.GaussianDiffusion(peer.Unet(16, dim_mults=(1, 2)), image_size=32), []
    if side == "theirs":
        options = {"gradient_accumulate_every": 2, "train_num_steps": steps + 3, "calculate_fid": False}
        trainer = peer.Trainer(model, str(folder), results_folder=str(out), **options)
        optimizer = trainer.opt.optimizer
    else:
        loader = DataLoader(Dataset(folder, 32, augment_horizontal_flip=True), 16, shuffle=True)
        trainer = Trainer(model, loader, out=out, steps=steps + 3, accumulate=2, lr=1e-4, num_samples=0)
        optimizer = trainer.optimizer
    optimizer.register_step_post_hook(lambda *_: stamps.append(now()))
    trainer.train()
    return (stamps[-1] - stamps[-1 - steps]) / steps


def against_the_peer(work: Path, rounds: int = 3) -> None:
    """Each side has its own process, since ours tunes the allocator."""
    folder, times = as_folder("tiles", work), {"theirs": [], "ours": []}
    with ProcessPoolExecutor(1) as first, ProcessPoolExecutor(1) as second:
        for number in range(rounds):
            for side, pool in zip(times, (first, second), strict=True):
                times[side].append(
                    1e3 * pool.submit(time_peers_module, side, folder, work / f"{side}{number}").result()
                )
    listed = "; ".join(f"{side} {', '.join(f'{each:.0f}' for each in values)}" for side, values in times.items())
    print(f"ms a step: {listed}: {sum(times['theirs']) / sum(times['ours']):.2f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=["bare", "peer"])
    parser.add_argument("--work", type=Path, help="a new folder in which to leave the runs")
    flags = parser.parse_args()
    if flags.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as work:
        for name, measure in (("peer", against_the_peer), ("bare", against_a_bare_loop)):
            if flags.only in (None, name):
                measure(flags.work or Path(work))
