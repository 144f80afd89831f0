"""Through the real `accelerate launch`, with gloo on loopback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    ROOT,
    assert_same_run,
    checkpoint,
    column,
    finish,
    free_port,
    launch,
    names,
    pixels,
    rows,
    succeed,
    wait_for_rows,
)
from tests.training import scenarios

SCENARIOS = "-m tests.training.scenarios"


@pytest.fixture
def command(pictures):
    return f"{ROOT / 'train.py'} --recipe tiny --data {pictures} --num-samples 0 --threads 1"


def test_one_global_batch_gives_one_run_on_any_layout(command):
    flags = f"{command} --steps 12 --batch-size 7 --warmup-steps 5 --lr-schedule cosine --flip --lr 1e-3"
    succeed(f"{flags.replace(str(ROOT / 'train.py'), 'train')} --out 1x1")
    finish(launch(f"{flags} --out 1x4 --accumulate 4", environment={"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}))
    assert "2 process(es)" in finish(launch(f"{flags} --out 2x2 --accumulate 2 --stop-at-step 9", processes=2))
    succeed("train --out 2x2")  # and the rest on another layout again
    for out in ("1x4", "2x2"):
        assert column(out, "lr") == column("1x1", "lr")
        for name in ("loss", "grad_norm"):
            assert column(out, name) == pytest.approx(column("1x1", name), rel=1e-4)
        torch.testing.assert_close(checkpoint(out)["ema"], checkpoint("1x1")["ema"], atol=1e-4, rtol=0)


def test_three_processes_shard_skip_resume_wait_and_fail_together():
    output = finish(launch(f"{SCENARIOS} several_things", processes=3), succeeds=False)
    assert "one machine's own trouble" in output and len(rows("failing")) <= 3, output
    notes = [json.loads(Path(f"notes-{rank}.json").read_text()) for rank in range(3)]
    assert sorted(example for each in notes for example in each["examples"]) == list(range(12))
    assert len({value for each in notes for value in each["noise"]}) == 6
    for precision in ("no", "bf16", "fp16"):
        assert column(precision, "skipped")[-2:] == [True, None]
        assert notes[0][precision] == notes[1][precision] == notes[2][precision]
    assert column("masked", "skipped") == [None, None, True, None]
    assert notes[0]["weights"][0] != notes[0]["weights"][1] == notes[0]["weights"][2]
    assert notes[0]["masked"] == notes[1]["masked"] == notes[2]["masked"]
    assert_same_run("whole", "broken")
    assert names("slow", "*.png") == ["preview-2.png"]


def test_two_nodes_stop_on_sigterm_to_one_and_end_on_the_same_bits(command):
    def nodes(out):
        flags, port = f"{command} --steps 150 --dropout 0.1 --optimizer muon --out {out}", free_port()
        return [launch(flags, 2, f"--num_machines 2 --machine_rank {rank}", port) for rank in (0, 1)]

    first, second = nodes("broken")
    wait_for_rows(first, "broken", 5)
    second.send_signal(signal.SIGTERM)
    assert "Stopped by SIGTERM" in finish(first, succeeds=False)
    finish(second, succeeds=False)
    assert checkpoint("broken/model-last.pt")["step"] == len(rows("broken")) < 150
    for out in ("broken", "whole"):
        for node in nodes(out):
            finish(node)
    assert_same_run("whole", "broken")


@pytest.mark.parametrize(
    ("processes", "stop"),
    [
        (1, lambda launcher: launcher.terminate()),
        (1, lambda launcher: os.killpg(launcher.pid, signal.SIGINT)),
        (2, lambda launcher: os.killpg(launcher.pid, signal.SIGINT)),
        (2, lambda launcher: launcher.kill()),
    ],
    ids=["SIGTERM", "Ctrl-C", "Ctrl-C on 2", "launcher killed"],
)
def test_stopping_the_launcher_saves_the_step_and_says_how_to_go_on(processes, stop):
    launcher = launch(f"{SCENARIOS} endless_with_workers", processes)
    wait_for_rows(launcher, "run", 5)
    stop(launcher)
    assert "To continue, run the same command" in finish(launcher, succeeds=False)
    assert checkpoint("run/model-last.pt")["step"] == len(rows("run"))


def test_the_adapted_step_size_and_the_moments_survive_a_cycle_boundary_and_a_kill():
    finish(launch(f"{SCENARIOS} cycles"), succeeds=False)
    assert len(rows("killed")) == 45
    for out in ("killed", "whole"):
        scenarios.cycles(out, kill_at=None)
    assert_same_run("whole", "killed")
    before, after = (checkpoint(f"killed/model-{number}.pt")["opt"]["param_groups"][0] for number in (1, 3))
    assert 1e-6 < before["d"] <= after["d"] and after["k"] == 50


def test_the_launchers_precision_is_followed_and_all_cores_are_used(pictures):
    flags = f"-m ddpm_trainer train --recipe tiny --data {pictures} --steps 1 --num-samples 0 --out run"
    output = finish(launch(flags, options="--mixed_precision fp16"))
    assert "precision fp16" in output and checkpoint("run")["scaler"]["scale"] > 1
    assert ("1 thread(s)" in output) == (len(os.sched_getaffinity(0)) == 1)


def test_processes_that_are_not_connected_are_refused(command):
    unconnected = {"ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": ""}
    assert "set ACCELERATE_USE_CPU=true" in finish(launch(command, 2, environment=unconnected), succeeds=False)
    assert not Path("results").exists()


def test_sampling_on_two_processes_adds_the_same_images(tiny):
    tiny("--out run --steps 5")
    flags = "sample run --count 37 --grid --threads 1 --sampler ancestral --steps 4"
    for out in ("one", "two"):
        succeed(f"sample run --count 2 --grid --steps 1 --out {out}")
    succeed(f"{flags} --out one")
    finish(launch(f"-m ddpm_trainer {flags} --out two", processes=2))
    assert len(names("two")) == 41 and names("one") == names("two")
    assert all((pixels(f"one/{name}") == pixels(f"two/{name}")).all() for name in names("one"))


def test_a_short_fault_drill():
    drill = [sys.executable, ROOT / "benchmarks/fault_drill.py", "--kills", "2", "--processes", "1"]
    result = subprocess.run(drill, capture_output=True, text=True)
    assert result.returncode == 0 and "2 kills" in result.stdout, result.stdout + result.stderr
