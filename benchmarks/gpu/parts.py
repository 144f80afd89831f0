"""The parts of the trial, the most telling first. Each takes the trial and the seconds to aim at, and yields rows."""

import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from torch import Tensor

from benchmarks.common import (
    Row,
    as_in_training,
    batch_size_of,
    machine_name,
    model_of,
    network_size,
    run_of,
    trainer_for,
)
from benchmarks.gpu.flops import count_operations, peak_rate, seconds_for
from benchmarks.gpu.quality import compare_quality, train_peer
from benchmarks.gpu.recipe_race import race_recipes
from benchmarks.gpu.trial import Part, Trial, time_command, time_steps, train
from benchmarks.race.sets import OwnImages
from benchmarks.synthetic import write_loss_network
from ddpm_trainer import Hook, Trainer
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.models.sampling import plan_samples, sample_all
from ddpm_trainer.training.feeds import StreamFeed

_PRECISIONS = {"fp32": "no", "bf16": "bf16"}
_PEER_MODULES = {"diffusers": "diffusers", "denoising-diffusion-pytorch": "denoising_diffusion_pytorch"}
_GIB = 2**30


@cache
def _peak(device: str, precision: str) -> float:
    """Return the operations a second of a large matrix product. As in training, fp32 may use TF32."""
    in_bf16 = precision == "bf16" and device == "cuda"  # on most CPUs one such product would take a minute
    with as_in_training(device):
        return peak_rate(device, seconds=0.3, dtype=torch.bfloat16 if in_bf16 else torch.float32)


def _speed(seconds: float, batch_size: int) -> Row:
    return {"ms_per_step": 1e3 * seconds, "images_per_second": batch_size / seconds, "batch_size": batch_size}


def machine(trial: Trial, seconds: float) -> Iterator[Row]:
    row: Row = {"name": machine_name(trial.device), "torch": str(torch.__version__), "cores": os.cpu_count()}
    if not trial.is_rehearsal:
        row |= {"gpus": torch.cuda.device_count(), "memory_gib": torch.cuda.mem_get_info()[1] / _GIB}
    yield row | {f"peak_tflops_{name}": _peak(trial.device, name) / 1e12 for name in _PRECISIONS}
    if trial.is_rehearsal:
        yield {"skipped": "CUDA graphs, for which a tape of the operators stands in"}
        yield {"skipped": "the peak of GPU memory, TF32, the peak rate and Muon in bf16, and NCCL"}


def step(trial: Trial, seconds: float, *, side: int, precision: str, capture: bool, critic: bool) -> Iterator[Row]:
    """Time the default job's step, plain or with the perceptual losses."""
    flags = trial.job(side, mixed_precision=_PRECISIONS[precision], capture=capture, perceptual=False)
    if critic:
        network = str(write_loss_network(trial.work / "resnet"))
        flags |= {"loss_network": network, "feature_loss": 0.5, "critic_loss": 0.06, "repa_loss": 2.0}
        flags |= {"batch_size": 1} if trial.is_rehearsal else {}
    trainer, each = time_steps(trial, flags)
    batch_size = batch_size_of(trainer)
    row = _speed(each, batch_size) | {"parameters": network_size(trainer)}
    if not trial.is_rehearsal:
        row |= {"peak_gib": torch.cuda.max_memory_allocated() / _GIB}
        row |= {"reserved_gib": torch.cuda.max_memory_reserved() / _GIB}  # which counts a graph's own pool
    rate = batch_size * _operations_for_an_example(trainer) / each
    yield row | {"tflops": rate / 1e12, "share_of_peak": rate / _peak(trial.device, precision)}


def _operations_for_an_example(trainer: Trainer) -> int:
    """Return those of the forward and the backward pass. The optimizer's do not count as useful work."""
    feed = run_of(trainer).feed
    assert isinstance(feed, StreamFeed)
    one = feed.largest_part(accumulate=feed.batch_size)
    return count_operations(lambda: trainer.model(one)["loss"].backward())


def several_processes(trial: Trial, seconds: float) -> Iterator[Row]:
    """Time the default job at 64 px on all GPUs, by the real launcher."""
    count = 2 if trial.is_rehearsal else torch.cuda.device_count()
    if count < 2:
        yield {"skipped": "there is one GPU"}
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m accelerate.commands.launch --multi_gpu --num_processes {count} --num_machines 1"
    launcher += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    flags = trial.job(64, perceptual=False)
    each = time_command(trial, launcher.split(), flags)
    batch_size = torch.load(f"{flags['out']}/model-last.pt")["settings"]["batch_size"]
    yield _speed(each, batch_size) | {"processes": count}


def _exact_job(trial: Trial, *, capture: bool) -> dict[str, Any]:
    """Return a short job that should repeat to the bit, with every source of randomness that a graph could freeze."""
    randomness = {"dropout": 0.1, "flip": True, "shift": 2, "perceptual": False}
    return trial.job(32, steps=12, warmup_steps=6, save_every=4, deterministic=True, capture=capture, **randomness)


def _weights(trainer: Trainer) -> Tensor:
    """Return the trained weights and their EMA as one vector."""
    kinds = run_of(trainer).state.changing_tensors()
    return torch.cat([tensor.detach().flatten().cpu() for tensor in kinds["weights"] + kinds["EMA"]])


def captured_against_eager(trial: Trial, seconds: float) -> Iterator[Row]:
    first = _weights(trainer_for(_exact_job(trial, capture=False)))
    eager, captured = (_weights(train(_exact_job(trial, capture=capture))) for capture in (False, True))
    difference = float((captured - eager).norm() / (eager - first).norm())
    yield {"same_bits": torch.equal(eager, captured), "difference_as_share_of_change": difference}
    if not difference < 0.05:
        yield {"failed": "the captured run has left the eager one"}


class _Killing(Hook):
    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if trainer.step == 7:
            psutil.Process().kill()


def _train_until_killed(trial: Trial, flags: dict[str, Any]) -> None:
    with trial.on_its_device():
        train(flags, [_Killing()])


def kill_and_resume(trial: Trial, seconds: float, *, capture: bool) -> Iterator[Row]:
    """SIGKILL a run between two saves, resume it, and compare it with an unbroken one."""
    flags = _exact_job(trial, capture=capture)
    victim = trial.processes.Process(target=_train_until_killed, args=(trial, flags))
    victim.start()
    whole = train(_exact_job(trial, capture=capture))
    victim.join()
    resumed = train(flags)
    resume = run_of(resumed).start.resume
    row = {"resumed_from_step": resume and resume.step, "same_bits": torch.equal(_weights(whole), _weights(resumed))}
    yield row
    if row != {"resumed_from_step": 4, "same_bits": True}:
        yield {"failed": "the killed run did not go on from its last save to the bits of the unbroken one"}


def sampling(trial: Trial, seconds: float) -> Iterator[Row]:
    """Time one batch of samples at 64 px, with and without classifier-free guidance."""
    model = model_of(trainer_for(trial.job(64, perceptual=False, class_conditional=True))).eval()
    for name, precision in _PRECISIONS.items():
        for guidance in (1.0, 2.0):
            spec = model.spec.sampling.but(guidance=guidance)
            request = plan_samples(model, 1, 0, spec, ConditionRequest())
            count = 2 if trial.is_rehearsal else request.batch_size
            request = replace(request, count=count, batch_size=count, precision=precision)
            with as_in_training(trial.device):
                each = seconds_for(partial(sample_all, model, request), at_least=0 if trial.is_rehearsal else 1)
            row: Row = {"precision": name, "guidance": guidance, "sampler_steps": spec.sample_steps}
            yield row | {"batch_size": request.count, "images_per_second": request.count / each}


def peer(trial: Trial, seconds: float, *, name: str) -> Iterator[Row]:
    """Time another trainer's step at 64 px, with its own default network and batch."""
    if find_spec(_PEER_MODULES[name]) is None:
        yield {"skipped": f"{name} is not installed"}
        return
    images = OwnImages(trial.images, 64)
    model, facts = train_peer(trial, name, images, minutes=min(seconds / 3, 1 if trial.is_rehearsal else 6) / 60)
    each = facts["seconds"] / (facts["steps"] - 1)
    batch_size = model.options["batch_size"] * model.options.get("accumulate", 1)
    parameters = sum(parameter.numel() for parameter in model.model.parameters())
    yield _speed(each, batch_size) | {"parameters": parameters}


def _steps(side: int, precisions: tuple[str, ...] = ("bf16", "fp32"), *, critic: bool = False) -> list[Part]:
    return [
        Part(
            f"step {side} px {precision} {'captured' if capture else 'eager'}{' with a critic' if critic else ''}",
            partial(step, side=side, precision=precision, capture=capture, critic=critic),
            weight=2 if side == 256 else 1,
        )
        for precision in precisions
        for capture in (False, True)
    ]


RACE = Part("recipes", race_recipes, weight=24)
"""On a GPU it takes all of the time, and so runs only if it is asked for."""

PARTS = [
    Part("machine", machine),
    *_steps(64),
    Part("captured against eager", captured_against_eager),
    Part("kill and resume eager", partial(kill_and_resume, capture=False), weight=2),
    Part("kill and resume captured", partial(kill_and_resume, capture=True), weight=2),
    *_steps(64, ("bf16",), critic=True),
    *_steps(32),
    *_steps(128),
    *_steps(256),
    Part("sampling", sampling, weight=2),
    *(Part(f"peer {name}", partial(peer, name=name), weight=2) for name in _PEER_MODULES),
    Part("several processes", several_processes, weight=3),
    Part("quality", compare_quality, weight=24),
    RACE,
]
