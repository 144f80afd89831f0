import pytest
import torch

from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.core import devices
from ddpm_trainer.core.devices import in_full_precision
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from tests.helpers import checkpoint


@pytest.fixture
def with_a_driver(tmp_path, monkeypatch):
    """A machine with nvidia-smi, on which torch finds no GPU."""
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("built_for", "cause"), [(None, "was built without CUDA"), ("13.0", "driver for CUDA 13.0")])
def test_a_driver_that_torch_cannot_use_gets_a_warning_unless_the_cpu_was_chosen(
    with_a_driver, monkeypatch, capsys, built_for, cause
):
    def warns(**options):
        Distributed(10, accelerator, **options)
        return cause in capsys.readouterr().err

    accelerator = Distributed(10).accelerator
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert not warns()  # the tests set ACCELERATE_USE_CPU
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    assert warns() and not warns(device_type="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not warns()


def test_a_device_that_is_not_there_is_refused(refused):
    assert "--device cuda cannot be had" in refused("train --recipe tiny --device cuda")


def test_a_device_with_wrong_integers_or_no_kernels_is_refused(monkeypatch):
    def without_kernels(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    devices.check_device(torch.device("cpu"))
    for uniform, message in ((lambda *_: torch.rand(1), "wrong random numbers"), (without_kernels, "has no kernels")):
        monkeypatch.setattr(devices, "uniform", uniform)
        with pytest.raises(TrainerError, match=message):
            devices.check_device(torch.device("cpu"))


@pytest.mark.parametrize(
    ("options", "launcher", "has_bf16", "is_new_job", "precision", "stored"),
    [
        ({}, "no", True, True, "bf16", True),
        ({}, "no", False, True, "no", False),
        ({}, "fp16", True, True, "fp16", False),
        ({"mixed_precision": "no"}, "bf16", True, True, "no", False),
        ({}, "no", True, False, "no", False),  # a run that began on a CPU, or a user's own module
        ({"gpu_precision": "bf16"}, "no", True, False, "bf16", True),
        ({"gpu_precision": "bf16"}, "no", False, False, "no", True),  # moved to a CPU
        ({"gpu_precision": "bf16", "mixed_precision": "no"}, "no", True, False, "no", True),
    ],
)
def test_bf16_is_the_default_only_for_a_run_that_began_on_a_gpu_with_it(
    options, launcher, has_bf16, is_new_job, precision, stored
):
    launch = LaunchOptions(**options).resolved(launcher, has_bf16=has_bf16, is_new_job=is_new_job)
    assert (launch.mixed_precision, launch.gpu_precision == "bf16") == (precision, stored)


def test_the_default_precision_is_stored_and_does_not_reach_an_older_run(tiny, monkeypatch, capsys):
    tiny("--out old --steps 2 --stop-at-step 1")
    monkeypatch.setattr("ddpm_trainer.training.preparation.is_ampere_or_later", lambda _: True)
    tiny("--out new --steps 2 --stop-at-step 1")
    for out, precision in (("old", "fp32"), ("new", "bf16")):
        capsys.readouterr()
        tiny(f"--out {out} --steps 2")
        assert f"precision {precision}" in capsys.readouterr().out
        assert checkpoint(out)["settings"]["gpu_precision"] == ("bf16" if out == "new" else "no")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="there is only one switch")
def test_tf32_is_turned_off_by_the_newer_switch_if_a_program_uses_that():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with in_full_precision(torch.device("cuda")):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
