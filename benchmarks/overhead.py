"""What the loop costs beside a bare one, and beside denoising-diffusion-pytorch's on that library's own module.

    python -m benchmarks.overhead [--device cuda] [--only bare] [--steps N]

A shared machine's speed drifts by more than these differences, so the two sides take turns.
"""

import copy
import statistics
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.common import first_batch, hide_gpus, model_of, new_parser, now, seconds_in_steps, trainer_for
from benchmarks.race.sets import as_folder
from ddpm_trainer import Hook, Trainer
from ddpm_trainer.core.batch import Condition

_UNTIMED_STEPS = 3  # at the start of each side's turn against the peer


class BareTwin(Hook):
    """A copy of the model that takes a turn of bare steps after every few of the loop's.

    A bare step is only forward, backward and the optimizer.
    The strict kind has no noise to make, and a plain squared error.
    The other kind calls the model on one fixed batch.
    """

    EVERY = 10
    STEPS_IN_A_TURN = 4
    KINDS = ("strict", "with noise and loss")

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {kind: [] for kind in self.KINDS}

    def copy_from(self, trainer: Trainer) -> None:
        """Copy the trainer's model and optimizer. Call it before training, so that the copying is not timed."""
        model, self._optimizer = copy.deepcopy((model_of(trainer), trainer.optimizer))
        for group in self._optimizer.param_groups:
            group["lr"] = 1e-3
        batch = first_batch(trainer)
        noisy = torch.randn_like(batch.images)
        half_logsnr = torch.rand(batch.global_size, device=model.device)
        predict = model.predictor(Condition(), torch.zeros(batch.global_size, dtype=torch.bool, device=model.device))
        self._losses: dict[str, Callable[[], Tensor]] = {
            "strict": lambda: (predict(noisy, half_logsnr) - batch.images).square().mean(),
            "with noise and loss": lambda: model(batch)["loss"],
        }

    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        turn, steps_since = divmod(trainer.step, self.EVERY)
        if steps_since:
            return
        kind = self.KINDS[turn % len(self.KINDS)]
        began = now()
        for _ in range(self.STEPS_IN_A_TURN):
            self._losses[kind]().backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.seconds[kind].append(now() - began)


def against_a_bare_loop(work: Path, steps: int | None, recipe: str | None) -> None:
    """Time the default job, with its log, validation, checkpoints, grids and report."""
    twin = BareTwin()
    trainer = trainer_for({"out": str(work / "default"), "steps": steps, "recipe": recipe}, hooks=[twin])
    twin.copy_from(trainer)
    began = now()
    trainer.train()
    whole = (now() - began - sum(map(sum, twin.seconds.values()))) / trainer.step
    print(f"ms a step: {1e3 * seconds_in_steps(trainer) / trainer.step:.1f}, with milestones {1e3 * whole:.1f}")
    for kind, turns in twin.seconds.items():
        bare = statistics.mean(turns) / twin.STEPS_IN_A_TURN
        print(f"Bare, {kind}: {1e3 * bare:.1f} ms; the whole loop has {bare / whole:.1%} of its speed")


def time_peers_module(side: str, folder: Path, out: Path, steps: int, image_size: int) -> float:
    """Return the seconds of a step in one side's trainer.

    Both sides have the same module, dataset class and batches of 2 x 16.
    Neither saves or samples within the timed steps.
    """
    import denoising_diffusion_pytorch as peer
    from denoising_diffusion_pytorch.denoising_diffusion_pytorch import Dataset

    model = peer.GaussianDiffusion(peer.Unet(16, dim_mults=(1, 2)), image_size=image_size)
    length = steps + _UNTIMED_STEPS
    if side == "theirs":
        options = {"gradient_accumulate_every": 2, "train_num_steps": length, "calculate_fid": False}
        trainer = peer.Trainer(model, str(folder), results_folder=str(out), **options)
        optimizer = trainer.opt.optimizer
    else:
        loader = DataLoader(Dataset(folder, image_size, augment_horizontal_flip=True), 16, shuffle=True)
        trainer = Trainer(model, loader, out=out, steps=length, accumulate=2, lr=1e-4, num_samples=0)
        optimizer = trainer.optimizer
    stamps: list[float] = []
    optimizer.register_step_post_hook(lambda *_: stamps.append(now()))
    trainer.train()
    return (stamps[-1] - stamps[-1 - steps]) / steps


def against_the_peer(work: Path, rounds: int, steps: int, image_size: int) -> None:
    """Time both trainers in turns. Each has its own process, since ours tunes the allocator."""
    folder = as_folder("tiles", work)
    times: dict[str, list[float]] = {"theirs": [], "ours": []}
    with ProcessPoolExecutor(1) as first, ProcessPoolExecutor(1) as second:
        for number in range(rounds):
            for side, pool in zip(times, (first, second), strict=True):
                turn = pool.submit(time_peers_module, side, folder, work / f"{side}{number}", steps, image_size)
                times[side].append(1e3 * turn.result())
    listed = "; ".join(f"{side} {', '.join(f'{turn:.0f}' for turn in turns)}" for side, turns in times.items())
    print(f"ms a step: {listed}: {sum(times['theirs']) / sum(times['ours']):.2f} times as fast")


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=["bare", "peer"])
    parser.add_argument("--work", type=Path, help="a new folder in which to leave the runs")
    bare = parser.add_argument_group("against a bare loop")
    bare.add_argument("--steps", type=int, help="the job's length, which also sizes its default network")
    bare.add_argument("--recipe", help="in place of the default job")
    peer = parser.add_argument_group("against the peer")
    peer.add_argument("--rounds", type=int, default=3, help="turns for each side")
    peer.add_argument("--peer-steps", type=int, default=8, help="timed steps in a turn")
    peer.add_argument("--peer-image-size", type=int, default=32)
    flags = parser.parse_args(arguments)
    fewest_steps = BareTwin.EVERY * len(BareTwin.KINDS)
    if flags.steps is not None and flags.steps < fewest_steps:
        parser.error(f"--steps must be at least {fewest_steps}, for each kind of bare loop to have a turn.")
    if flags.device == "cpu":
        hide_gpus()
    with tempfile.TemporaryDirectory() as temporary:
        work = flags.work or Path(temporary)
        if flags.only != "bare":
            against_the_peer(work, flags.rounds, flags.peer_steps, flags.peer_image_size)
        if flags.only != "peer":
            against_a_bare_loop(work, flags.steps, flags.recipe)


if __name__ == "__main__":
    main()
