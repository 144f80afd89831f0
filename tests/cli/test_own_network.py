"""`--network FILE.py:CLASS`, in every command that takes it."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from ddpm_trainer import Diffusion, Images, Trainer, load
from ddpm_trainer.core.images import to_pixels
from tests.api.networks import Small
from tests.helpers import assert_same_run, checkpoint, column, pixels, succeed

CODE = """
from pathlib import Path
from torch import nn
from own_layers import WIDTH
from tests.api.networks import Small

Path("imported").touch()

class Net(nn.Module):
    def __init__(self, in_channels, out_channels, image_size, num_classes=0):
        super().__init__()
        assert image_size == 8
        self.first, self.last = nn.Conv2d(in_channels, WIDTH, 1), nn.Conv2d(WIDTH, out_channels, 1)
        self.labels = nn.Embedding(num_classes + 1, WIDTH)
        self.tied = self.labels

    def forward(self, x, t, labels=None):
        shift = t[:, None] / 1000 + (self.tied.weight[:1] if labels is None else self.labels(labels))
        return self.last((self.first(x) + shift[:, :, None, None]).tanh())

class Lookalike(Net):
    pass

def small():
    return Small()

def broken():
    return 1 / 0

def number():
    return 1
"""
NET = "--network code/net.py:Net"


@pytest.fixture
def train(pictures, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("code").mkdir()
    Path("code/net.py").write_text(CODE)
    Path("code/own_layers.py").write_text("WIDTH = 4")
    return f"train --data {pictures} --steps 4 --save-every 2 --batch-size 4 --num-samples 0 --sample-steps 2"


def test_it_trains_resumes_samples_scores_and_exports(train, features, capsys, refused):
    train = f"{train} {NET} --class-conditional"
    succeed(f"{train} --out run")
    assert f"sample run {NET}" in capsys.readouterr().out
    succeed(f"{train} --out broken --stop-at-step 3")
    succeed(f"train --out broken {NET}")
    assert_same_run("run", "broken")
    assert "of your own network, Net" in refused("train --config run/config.toml --out other")

    succeed(f"sample run {NET} --out drawn --count 2 --save-noise")
    succeed(f"sample run {NET} --out guided --count 2 --autoguidance 3 --ema-length 0.1")
    expected = np.stack([pixels(path) for path in sorted(Path("drawn").glob("sample-*.png"))])
    assert (pixels("guided/sample-000000.png") != expected[0]).any()
    succeed(f"evaluate run {NET} --count 8 {features}")
    assert json.loads(Path("run/evaluation/scores.json").read_text())["by_class"].keys() == {"even", "odd"}

    succeed(f"export run {NET} --out exported --no-pictures")
    assert 'network="network.py:Net"' in Path("exported/README.md").read_text()
    assert (to_pixels(load("exported", network="code/net.py:Net").sample(2)) == expected).all()
    succeed(f"export run {NET} --out portable --format onnx --no-pictures")
    given = {"noise": np.load("drawn/noise.npz")["noise"], "label": np.arange(2)}
    (images,) = onnxruntime.InferenceSession("portable/model.onnx").run(None, given)
    assert np.abs(to_pixels(torch.from_numpy(images)) - expected).max() <= 1


def test_the_command_and_a_program_take_the_same_steps_and_open_each_others_runs(train, pictures):
    succeed(f"{train} --network code/net.py:Small --out command")
    data = Images(pictures)
    settings = {"steps": 4, "save_every": 2, "batch_size": 4, "num_samples": 0}
    Trainer(Diffusion(Small(), data, sample_steps=2), data, out="program", **settings).train()
    assert column("command", "loss") == column("program", "loss")
    succeed("sample program --network code/net.py:small --out drawn --count 1")
    assert (pixels("drawn/sample-000000.png") == to_pixels(load("command", network=Small()).sample(1))[0]).all()
    succeed("train --out program --network code/net.py:Small --steps 5")
    assert checkpoint("program")["step"] == 5


def test_no_stored_file_names_the_code_or_makes_it_run(train, refused, features):
    succeed(f"{train} {NET} --out run")
    assert not [path for path in Path("run").iterdir() if b"net.py" in path.read_bytes()]
    Path("imported").unlink()
    commands = ["train --out run", "sample run --out drawn", f"evaluate run {features}", "export run --out exported"]
    for key in ("network", "network_file"):
        Path("mine.toml").write_text(f'{key} = "code/net.py:Net"')
        assert "cannot name code" in refused(f"{train} --config mine.toml")
        saved = torch.load("run/model-2.pt")
        torch.save(saved | {"settings": saved["settings"] | {key: "code/net.py:Net"}}, "run/model-2.pt")
        assert all("--network FILE.py:Net" in refused(command) for command in commands)
    assert "cannot fine-tune" in refused(f"{train} --from run --out tuned")
    assert not Path("imported").exists()


def test_other_code_is_refused_even_if_the_weights_fit(train, tiny, refused):
    succeed(f"{train} {NET} --out run")
    tiny("--out ours --steps 1")
    other = "--network code/net.py:Lookalike"
    assert "is of Net, and --network names Lookalike" in refused(f"sample run {other} --out drawn")
    assert "Cannot change the network's class" in refused(f"train --out run {other}")
    assert "Cannot change the kind of model" in refused(f"train --out ours {NET}")
    assert "does not apply" in refused(f"sample ours {NET} --out drawn")
    Path("net.py").write_text(CODE)
    assert "may be of either" in refused(f"sample run {NET} --network net.py:Net --out drawn")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--network code/net.py", "as FILE.py:CLASS"),
        ("--network net.py:Net", "there is no file"),
        ("--network code/net.py:Nett", r"Did you mean Net\?"),
        ("--network code/net.py:broken", r"broken\(\) fails at line \d+: ZeroDivisionError"),
        ("--network code/net.py:number", "must give an nn.Module"),
        ("--network script.py:Net", "script.py fails at line 1: SystemExit"),
        (f"{NET} --image-size 4", r"Net\(in_channels=3, out_channels=3, image_size=4\) fails"),
        (f"{NET} --widths 8", "--widths cannot be added .* network of your own"),
        (f"{NET} --recipe tiny", "--recipe cannot go with"),
        (f"{NET} --lora-rank 2", "--lora-rank"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(train, refused, flags, message):
    Path("script.py").write_text("raise SystemExit(2)")
    assert re.search(message, refused(f"{train} {flags} --out run")) and not Path("run").exists()
