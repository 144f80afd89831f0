import pytest
import torch

from ddpm_trainer.config import recipe
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.core import devices
from ddpm_trainer.core.devices import in_full_precision
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError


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


PREFERRED = {"preferred_precision": "bf16"}


@pytest.mark.parametrize(
    ("options", "launcher", "facts", "precision", "stored"),
    [
        ({}, "no", "has_bf16 is_new on_gpu", "bf16", "bf16"),
        ({}, "no", "is_new on_gpu", "no", "no"),
        ({}, "no", "has_bf16 is_new", "no", "no"),
        ({}, "fp16", "has_bf16 is_new on_gpu", "fp16", "no"),
        ({"mixed_precision": "no"}, "bf16", "has_bf16 is_new on_gpu", "no", "no"),
        ({}, "no", "has_bf16 on_gpu", "no", "no"),  # a run that began on a CPU, or a user's own module
        (PREFERRED, "no", "has_bf16", "bf16", "bf16"),
        (PREFERRED, "no", "is_new", "no", "bf16"),
        (PREFERRED | {"mixed_precision": "no"}, "no", "has_bf16", "no", "bf16"),
        (PREFERRED | {"mixed_precision": "no"}, "no", "has_bf16 is_new", "no", "no"),
    ],
)
def test_bf16_is_the_default_where_it_is_native_and_a_gpu_or_the_recipe_prefers_it(
    options, launcher, facts, precision, stored
):
    are_true = {fact: fact in facts for fact in ("has_bf16", "is_new", "on_gpu")}
    launch = LaunchOptions(**options).resolved(launcher, **are_true)
    assert (launch.mixed_precision, launch.preferred_precision) == (precision, stored)


@pytest.mark.parametrize(("flags", "precision"), [("", "bf16"), ("--mixed-precision no", "fp32")])
def test_a_run_goes_on_in_the_precision_that_it_began_with(flags, precision, tiny, monkeypatch, capsys):
    monkeypatch.setattr("ddpm_trainer.training.preparation.has_native_bf16", lambda _: True)
    values_of = recipe.values_of
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "values_of", lambda *name, **device: values_of(*name, **device) | PREFERRED)
        tiny(f"--out run --steps 2 --stop-at-step 1 {flags}")
    capsys.readouterr()
    tiny("--out run --steps 2")
    assert f"precision {precision}" in capsys.readouterr().out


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
