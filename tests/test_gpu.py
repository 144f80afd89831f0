"""The rest of the suite keeps to the CPU, so each command here has its own process. The CPU is the reference."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from benchmarks.synthetic import write_loss_network
from ddpm_trainer.training.newton_schulz import orthogonalise, orthogonalise_together
from tests.helpers import (
    assert_same_run,
    checkpoint,
    column,
    finish,
    free_port,
    launch,
    pixels,
    succeed,
    wait_for_rows,
    write_pictures,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def start(command, precision="no", **environment):
    environment |= {"ACCELERATE_USE_CPU": "false"}
    # The launcher's "no" would leave a new run to its default of bf16.
    fp32 = "--mixed-precision no" if precision == "no" and "--mixed-precision" not in command else ""
    return launch(f"-m ddpm_trainer {command} {fp32}", 1, f"--mixed_precision {precision}", None, environment)


def on_gpu(command, precision="no", **environment):
    output = finish(start(command, precision, **environment))
    assert "without --capture" not in output, output
    assert "failed" not in output and re.search("(on|device) +cuda", output), output
    return output


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """With enough images for the default network to get its mixture."""
    return f"train --data {write_pictures(tmp_path_factory.mktemp('many'), 160)} --class-conditional --steps 20"


@pytest.mark.parametrize(
    ("precision", "flags"),
    [
        ("no", ""),
        ("bf16", ""),
        ("fp16", ""),
        ("no", "--capture"),
        ("bf16", "--capture --optimizer adamw --weight-decay 0.1"),
        ("bf16", "--compile --widths 32,32 --depth 1 --res-blocks 1"),
        ("fp16", "--network ddpm-unet --attention-stages 1 --objective ddpm --optimizer adamw --accumulate 2"),
        ("bf16", "--network transformer --objective edm --activation-checkpointing --flip"),
    ],
)
def test_a_deterministic_run_resumes_to_the_bit(train, precision, flags):
    for out, stop in (("whole", 20), ("broken", 9), ("broken", 20)):
        on_gpu(f"{train} {flags} --dropout 0.1 --deterministic --out {out} --stop-at-step {stop}", precision)
    assert_same_run("whole", "broken")
    assert np.array_equal(pixels("whole/sample-1.png"), pixels("broken/sample-1.png"))
    assert checkpoint("whole")["ema"]["step"] > 10
    assert (checkpoint("whole")["scaler"] is not None) == (precision == "fp16")


@pytest.mark.parametrize("perceptual", [False, True])
def test_captured_steps_follow_eager_ones(train, perceptual):
    command = f"{train} --dropout 0.1 --flip --deterministic"
    if perceptual:
        command += " --image-size 32 --feature-loss 0.5 --critic-loss 0.1 --repa-loss 0.2"
        command += f" --loss-network {write_loss_network(Path('resnet'))}"
    on_gpu(f"{command} --out eager")
    assert "runs as a CUDA graph" in on_gpu(f"{command} --out captured --capture")
    for name in ("loss", "grad_norm"):
        assert column("captured", name) == pytest.approx(column("eager", name), rel=0.01)


def test_a_step_waits_for_the_device_only_after_its_update():
    environment = {"ACCELERATE_USE_CPU": "false"}
    finish(launch("-m tests.training.scenarios without_waiting", environment=environment))
    assert column("run", "skipped") == [None, None, True, None]
    assert all(tensor.isfinite().all() for tensor in checkpoint("run")["model"].values())


def test_a_run_that_is_killed_resumes_to_the_bit(train):
    command = f"{train} --recipe tiny --steps 300 --save-every 20 --deterministic"
    process = start(f"{command} --out killed", "fp16")
    wait_for_rows(process, "killed", 50)
    for child in psutil.Process(process.pid).children():
        child.send_signal(signal.SIGKILL)
    finish(process, succeeds=False)
    assert "Resuming" in on_gpu(f"{command} --out killed", "fp16")
    on_gpu(f"{command} --out whole", "fp16")
    assert_same_run("whole", "killed")


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 0.002), ("bf16", 0.02), ("fp16", 0.02)])
def test_a_run_moves_between_devices_and_keeps_its_losses(train, precision, tolerance):
    command = f"{train} --recipe tiny --mixture-clusters 8 --optimizer muon --flip"
    for out in ("cpu", "moved"):
        succeed(f"{command} --out {out} --stop-at-step 5")
    on_gpu(f"{command} --out moved --stop-at-step 15 --mixed-precision {precision}")
    for out in ("cpu", "moved"):
        succeed(f"{command} --out {out} --mixed-precision no")
    assert column("moved", "loss") == pytest.approx(column("cpu", "loss"), rel=tolerance)
    assert column("moved", "loss") != column("cpu", "loss")


def test_a_users_module_and_loader_go_through_nccl_in_a_group_of_one():
    group = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "ACCELERATE_USE_CPU": "false"}
    assert "MULTI_GPU over nccl" in finish(launch("-m tests.training.scenarios on_a_gpu", environment=group))
    assert_same_run("whole", "broken")


@pytest.mark.parametrize(
    "flags",
    [
        "--class odd --guidance 2 --autoguidance 1.5 --ema-length 0.1",
        "--class odd --guidance 2",
        "--image {0} --mask {0} --gif --steps 10",
    ],
)
def test_it_draws_what_the_cpu_draws(train, pictures, flags):
    succeed(f"{train} --recipe tiny --mixture-clusters 8 --save-every 4 --out run")
    command = f"sample run --count 4 --grid {flags.format(pictures / 'odd/1.png')}"
    succeed(f"{command} --out cpu")
    on_gpu(f"{command} --out gpu")
    assert np.abs(pixels("cpu/grid.png") - pixels("gpu/grid.png")).max() <= 2


def test_it_scores_as_the_cpu_does(train, features):
    on_gpu(f"{train} --recipe tiny --score-samples 20 {features} --out run")
    succeed(f"evaluate run --count 20 {features} --out cpu")
    on_gpu(f"evaluate run --count 20 {features} --out gpu --cache-dir apart")
    expected, found = (json.loads(Path(out, "scores.json").read_text())["frechet"] for out in ("cpu", "gpu"))
    assert [found, column("run", "val/frechet")[-1]] == pytest.approx([expected] * 2, rel=0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_dreambooth_with_lora_follows_the_cpu(pictures, precision):
    from tests.pretrained import pipelines

    command = f"train --from {pipelines.text_to_image('stable')} --data {pictures} --instance-prompt one --lora-rank 2"
    command += f" --class-data {pictures} --class-prompt any --train-text-encoder --steps 8 --sample-steps 2"
    succeed(f"{command} --out cpu")
    on_gpu(f"{command} --out gpu", precision)
    assert column("gpu", "loss") == pytest.approx(column("cpu", "loss"), rel=0.02)
    assert np.abs(pixels("cpu/sample-1.png") - pixels("gpu/sample-1.png")).mean() < 1


def test_muon_in_bf16_evens_the_singular_values():
    torch.manual_seed(0)
    matrices = 1e-4 * torch.randn(3, 128, 1152)
    found = matrices.cuda()
    orthogonalise_together([found], [1.0])
    found = found.cpu()
    values = torch.linalg.svdvals(found)
    assert values.min() > 0.65 and values.max() < 1.25
    assert torch.cosine_similarity(found.flatten(1), orthogonalise(matrices).flatten(1)).min() > 0.99
