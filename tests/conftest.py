import os
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.helpers")

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(STARTUP / "sitecustomize.py")

os.environ |= {
    "PYTHONPATH": os.pathsep.join(map(str, (STARTUP.parents[1], STARTUP))),
    "ACCELERATE_USE_CPU": "true",
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
torch.set_num_threads(1)

# No test reads or writes the user's caches or accelerate config. Some libraries read these as they are imported.
PRIVATE = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
for name in ("DDPM_TRAINER_CACHE", "HF_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
    os.environ[name] = tempfile.mkdtemp(dir=PRIVATE.name)


def pytest_unconfigure():
    PRIVATE.cleanup()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Ten 8x8 colour images, in the classes even and odd."""
    from tests.helpers import write_pictures

    return write_pictures(tmp_path_factory.mktemp("data") / "pictures", 10)


@pytest.fixture(scope="session")
def features(tmp_path_factory):
    """The flag for a small DINOv2 with random weights."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 56}
    folder = tmp_path_factory.mktemp("dinov2")
    transformers.Dinov2Model(transformers.Dinov2Config(initializer_range=0.2, **sizes)).save_pretrained(folder)
    return f"--features {folder}"


@pytest.fixture
def tiny(pictures):
    """Runs the tiny recipe on those, in this process."""
    from tests.helpers import succeed

    return lambda flags: succeed(f"train --recipe tiny --data {pictures} --num-samples 0 {flags}")


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and returns its one-line message."""
    from tests.helpers import run

    def refused(command):
        capsys.readouterr()
        assert run(command) == 1
        *_, line = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")
        return line

    return refused
