import copy
import re
import runpy
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet18

from ddpm_trainer import Diffusion, Images, Trainer, TrainerError, load
from ddpm_trainer.core.batch import Condition
from tests.api.networks import Listening, Small
from tests.helpers import ROOT, assert_same_run, checkpoint, column, finish, launch, names, trainer_for


@pytest.fixture(scope="module")
def data(pictures):
    return Images(pictures, flip=True, held_out=0.3)


def train(network, data, out="run", steps=4, stop_at_step=None, **settings):
    model = Diffusion(network, data, sample_steps=2, **settings)
    trainer = Trainer(model, data, out=out, steps=steps, batch_size=4, num_samples=2, stop_at_step=stop_at_step)
    trainer.train()
    return model, trainer


def test_our_own_network_through_this_door_takes_the_command_lines_very_steps(pictures):
    flags = {"steps": 3, "batch_size": 4, "lr": 0.01, "optimizer": "adamw", "num_samples": 0}
    theirs = trainer_for(data=pictures, flip=True, network="ddpm-unet", widths="8,8", objective="edm", out="a", **flags)

    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = copy.deepcopy(theirs.model.network)

        def forward(self, x, t):
            return self.inner(x, t, Condition())

    data = Images(pictures, flip=True)
    Trainer(Diffusion(Wrapped(), data, objective="edm"), data, out="b", **flags).train()
    theirs.train()
    assert column("a", "loss") == column("b", "loss") and column("a", "grad_norm") == column("b", "grad_norm")


def test_it_gets_grids_validation_and_a_report_resumes_exactly_and_loads_again(data, refused):
    model, trainer = train(Small(), data, "whole")
    train(Small(), data, "broken", stop_at_step=2)
    train(Small(), data, "broken")
    assert_same_run("whole", "broken")
    assert {"sample-1.png", "report.html"} <= set(names("whole")) and column("whole", "val/loss")[-1] > 0

    images = model.sample(3, sampler="heun", steps=2)
    assert images.shape == (3, 3, 8, 8) and 0 <= images.min() < images.max() <= 1
    assert torch.equal(images, model.sample(3, sampler="heun", steps=2)) and model.network.training
    with trainer.ema_weights():
        assert torch.equal(model.sample(2), load("whole", network=Small()).sample(2))
    assert "your own" in refused("sample whole --out drawn") and "your own" in refused("train --out whole")


def test_another_objective_or_other_data_is_refused_on_resume(data, pictures):
    train(Small(), data, stop_at_step=2)
    with pytest.raises(TrainerError, match="from flow to edm"):
        train(Small(), data, objective="edm")
    with pytest.raises(TrainerError, match="3 removed: even/2"):
        train(Small(), Images(pictures / "odd", flip=True, held_out=0.3))


def test_the_perceptual_losses_and_the_mixture_work_and_resume():
    data = Images(torch.rand(16, 3, 16, 16, generator=torch.Generator().manual_seed(0)))
    save_file(resnet18().state_dict(), "resnet.safetensors")
    settings = {"feature_loss": 0.5, "critic_loss": 0.1, "loss_network": "resnet.safetensors", "mixture_clusters": 2}
    model, _ = train(Small(in_channels=9), data, "whole", steps=2, **settings)
    for stop in (1, None):
        train(Small(in_channels=9), data, "broken", steps=2, stop_at_step=stop, **settings)
    assert_same_run("whole", "broken")
    assert min(column("whole", "feature_loss") + column("whole", "critic_loss")) > 0
    assert checkpoint("whole")["model"]["mixture.mean"].any()
    assert torch.equal(model.sample(2), load("whole", network=Small(in_channels=9), ema=False).sample(2))


def test_a_condition_is_the_third_argument(pictures):
    model, _ = train(Listening(), Images(pictures, class_conditional=True), "classes", steps=1)
    model.sample(1, label="odd", guidance=2, steps=1)
    assert model.network.heard[-1].unique().tolist() == [1, 2]  # its own, and then the hidden one

    model, _ = train(Listening(), Images(pictures, condition="grayscale"), "inputs", steps=1)
    assert model.sample(1, input=torch.full((1, 8, 8), 0.8), steps=1).shape == (1, 3, 8, 8)
    assert model.network.heard[-1][0, :, 0, 0].tolist() == pytest.approx([0.6, 1])

    assert Diffusion(Listening(), pictures).network.heard == [None]


@pytest.mark.parametrize(
    ("network", "images", "settings", "message"),
    [
        (Small(out_channels=6), {}, {}, "[2, 3, 8, 8], and it returned [2, 6, 8, 8]"),
        (nn.Conv2d(3, 3, 1), {}, {}, "Conv2d has forward(input), and on this data it is called as forward(x, t)"),
        (Small(), {"class_conditional": True}, {}, "called as forward(x, t, labels)"),
        (Small(in_channels=1), {}, {}, "It was given x of shape [2, 3, 8, 8]"),
        (Small, {}, {}, "has been built"),
        (Small(), {}, {"flip": True}, "It belongs to Images()"),
        (Small(), {}, {"widths": [8]}, "Unknown setting widths in Diffusion()"),
        (Small(), {}, {"prediction": "v"}, "needs --objective ddpm"),
        (Small(), {"resolution": 8}, {}, "Did you mean image_size?"),
    ],
)
def test_a_mistake_is_named_before_there_is_a_trainer(pictures, network, images, settings, message):
    with pytest.raises(TrainerError, match=re.escape(message)):
        Diffusion(network, Images(pictures, **images), **settings)


def test_other_data_and_a_loaded_model_are_refused_by_the_trainer(data, pictures):
    with pytest.raises(TrainerError, match="the data that it was made with"):
        Trainer(Diffusion(Small(), data), Images(pictures), out="run")
    with pytest.raises(TrainerError, match="train --from"):
        Trainer(load(ROOT / "tests/fixtures/release-1/export"), [torch.rand(2, 3, 8, 8)], out="run", steps=1).train()


def test_two_processes_resume_to_the_bit_and_end_their_message_threads_before_python_exits(pictures):
    Path("program.py").write_text(f"""
import atexit
from pathlib import Path

def gloo_threads():
    return sum("runloop" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

atexit.register(lambda: print(f"threads ended: {{gloo_threads() < at_the_end}}"))  # which then runs last

from ddpm_trainer import Diffusion, Images, Trainer
from tests.api.networks import Small

for out, stop in (("whole", None), ("broken", 2), ("broken", None)):
    data = Images({str(pictures)!r}, image_size=8, channels=3, flip=True)
    model = Diffusion(Small(), data, objective="edm")
    Trainer(model, data, out=out, steps=4, batch_size=6, num_samples=0, stop_at_step=stop).train()
at_the_end = gloo_threads()
""")
    output = finish(launch("program.py", processes=2))
    assert "2 process(es)" in output
    assert output.count("threads ended: True") == 2
    assert_same_run("whole", "broken")


def test_a_notebook_shows_a_bar_and_the_newest_grid(pictures):
    cell = nbformat.v4.new_code_cell(f"""
from ddpm_trainer import Diffusion, Images, Trainer
from tests.api.networks import Small

data = Images({str(pictures)!r})
Trainer(Diffusion(Small(), data), data, out="run", steps=4, save_every=2, num_samples=2).train()
""")
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]))
    bar, grid = (output.data["text/html"] for output in cell.outputs if output.output_type == "display_data")
    assert '<progress value="4" max="4">' in bar and "data:image/png" in grid and "Samples at step 4" in grid


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_each_example_trains_and_samples(example, pictures, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example), str(pictures), "2"])
    runpy.run_path(str(example), run_name="__main__")
    (run,) = Path("results").iterdir()
    assert checkpoint(run)["step"] == 2 and "sample-1.png" in names(run)


def test_another_class_is_refused_even_if_the_weights_fit(pictures):
    class Other(Small):
        pass

    Trainer(Diffusion(Small(), pictures), pictures, out="run", steps=1, batch_size=2, num_samples=0).train()
    with pytest.raises(TrainerError, match="is of Small"):
        load("run", network=Other())
