"""Defaults, data and sampling for a GPU, run on the CPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks.rehearsal import as_if_on_a_gpu
from ddpm_trainer import load
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.core import distributed
from ddpm_trainer.data import stream
from ddpm_trainer.data.stream import FixedBatches
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.sampling import plan_samples, sample_all
from tests.helpers import assert_identical, succeed, trainer_for, write_pictures

GIB = 2**30


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    return str(write_pictures(tmp_path_factory.mktemp("hundred"), 100))


@pytest.fixture
def plan(hundred, monkeypatch):
    """Returns the settings of a new run on so many cards of so many bytes."""

    def plan(memory, processes=1, **flags):
        def connect(process, *arguments):
            real(process, *arguments)
            process.size, process.gpu_memory, process.on_cpu = processes, memory, memory is None

        real = distributed.Distributed.__init__
        with monkeypatch.context() as patch:
            patch.setattr(distributed.Distributed, "__init__", connect)
            flags = {
                "data": hundred,
                "out": "unwritten",
                "image_size": 8,
                "depth": 1,
                "steps": 10,
                "held_out": 0,
            } | flags
            return trainer_for(**flags)._run.config.stored()

    return plan


@pytest.mark.parametrize(("processes", "flags", "expected"), [(1, {}, 64), (8, {}, 64), (8, {"accumulate": 10}, 80)])
def test_the_default_batch_is_the_same_on_any_layout_that_it_can_be_shared_out_on(plan, processes, flags, expected):
    assert plan(None, processes, widths="8,8", **flags)["batch_size"] == expected


@pytest.mark.parametrize(
    ("room", "flags", "expected"), [(64, {}, 1), (20, {}, 4), (1, {}, 64), (20, {"accumulate": 2}, 2)]
)
def test_a_new_run_takes_the_fewest_micro_batches_that_fit_in_a_trial(plan, room, flags, expected):
    def limit(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and len(inputs[0]) > room:
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(limit):
        settings = plan(GIB, widths="8,8", **flags)
        assert (settings["batch_size"], settings["accumulate"]) == (64, expected)
        room = 0
        with pytest.raises(TrainerError, match="smallest micro-batch"):
            plan(GIB, widths="8,8")


@pytest.mark.parametrize("memory", [10**9, 10**3], ids=["fits", "does not fit"])
def test_a_set_that_fits_stays_on_the_device_and_gives_the_same_batches(hundred, monkeypatch, memory):
    def batches():
        feed = trainer_for(data=hundred, recipe="tiny", out="unwritten", batch_size=8, flip=True, shift=1)._run.feed
        return next(feed.steps_after(13))[0].batch

    expected = batches()
    sent, send = [], stream.send
    monkeypatch.setattr(stream, "memory_of", lambda _: memory)
    monkeypatch.setattr(stream, "send", lambda tensor, device: sent.append(tensor.dtype) or send(tensor, device))
    with as_if_on_a_gpu():
        assert_identical(batches(), expected)
        assert (torch.uint8 in sent) == (memory <= 10**3)
        sent.clear()
        examples = trainer_for(data=hundred, recipe="tiny", out="unwritten")._run.feed._stream.examples
        next(iter(FixedBatches(examples.kept_on_the_host(), 2)))
    assert torch.uint8 in sent


@pytest.fixture(scope="module")
def conditional(pictures, tmp_path_factory):
    out = tmp_path_factory.mktemp("conditional") / "run"
    succeed(f"train --recipe tiny --data {pictures} --class-conditional --steps 20 --num-samples 0 --out {out}")
    return out


@pytest.mark.parametrize(("interval", "sizes"), [((0, 1), {8}), ((0.3, 0.8), {4, 8})])
def test_guidance_is_one_call_for_each_step(conditional, interval, sizes):
    model, calls = load(conditional), []
    sampling = model.spec.sampling.but(guidance=3, guidance_interval=interval, sample_steps=6)
    request = replace(plan_samples(model, 4, 0, sampling, ConditionRequest()), batch_size=4)
    expected = sample_all(model, request)
    assert (expected - sample_all(model, replace(request, sampling=sampling.but(guidance=1)))).abs().max() > 1e-3
    model.network.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    with as_if_on_a_gpu():
        torch.testing.assert_close(sample_all(model, request), expected, atol=1e-5, rtol=0)
    assert len(calls) == 6 and set(calls) == sizes


@pytest.mark.parametrize("command", ["sample", "evaluate"])
def test_sample_and_evaluate_run_the_network_in_the_precision_that_is_named(conditional, features, command):
    def note(module, _, output):
        if isinstance(module, torch.nn.Conv2d):
            dtypes.add((module.kernel_size == (56, 56), output.dtype))  # DINOv2's patches, or our network

    dtypes = set()
    flags = (
        f"--count 10 --sample-steps 2 --mixed-precision bf16 --device cpu {features if command == 'evaluate' else ''}"
    )
    with torch.nn.modules.module.register_module_forward_hook(note):
        succeed(f"{command} {conditional} {flags} --out out")
    assert dtypes - {(True, torch.float32)} == {(False, torch.bfloat16)}
