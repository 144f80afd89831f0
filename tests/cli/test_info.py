import json
import pickle
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from ddpm_trainer import Hook, Trainer
from ddpm_trainer.config.given import from_flags
from ddpm_trainer.jobs.train import job_for
from tests.helpers import ROOT, Regression, checkpoint, column, loader, succeed, write_pictures

RELEASE_1 = ROOT / "tests/fixtures/release-1"


@pytest.fixture
def info(capsys):
    def info(arguments):
        capsys.readouterr()
        succeed(f"info {arguments}")
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return info


def test_it_tells_what_the_checkpoint_and_the_log_hold_and_its_command_continues_the_run(tiny, info):
    other = write_pictures("other", 4, first=10)
    tiny(f"--out 'my run' --steps 6 --save-every 2 --stop-at-step 5 --val-data {other} --class-conditional")
    before = {path: path.read_bytes() for path in Path("my run").iterdir()}
    told = info("'my run' --json")
    assert before == {path: path.read_bytes() for path in Path("my run").iterdir()}

    weights = checkpoint("my run/model-last.pt")["model"].values()
    held_out = [loss for loss in column("my run", "val/loss") if loss]
    assert (told["state"], told["step"], told["total_steps"], told["data"]["images"]) == ("paused", 5, 6, 10)
    assert told["model"]["parameters"] == sum(tensor.numel() for tensor in weights)
    assert told["loss"] == pytest.approx(sum(column("my run", "loss")) / 5)
    assert told["best"]["checkpoint"] == f"my run/model-{1 + held_out.index(min(held_out))}.pt"
    assert "10 images of 8x8x3 in 2 classes" in info("'my run'")
    assert info("'my run/model-1.pt' --json")["held_out_loss"] == held_out[0]

    for step in (6, 12):
        succeed(shlex.join(shlex.split(told["command"])[1:]))
        told = info("'my run' --json")
        assert (told["state"], told["checkpoint"]["step"]) == ("finished", step)


def test_a_users_own_critic_counts_among_the_parameters(info):
    model = Regression()
    model.critic = torch.nn.Linear(3, 3)
    Trainer(model, loader(), out="run", steps=1).train()
    assert info("run --json")["model"]["parameters"] == sum(parameter.numel() for parameter in model.parameters())


def test_several_runs_give_what_differs_and_how_each_did(tiny, info):
    for name, rate in (("a", 0.01), ("b", 0.02)):
        tiny(f"--out runs/{name} --steps 2 --lr {rate}")
    Path("runs/notes").mkdir()
    table = [line.split() for line in info("runs/a runs/b runs/notes").splitlines()]
    assert table[:4] == [["runs/a", "runs/b"], ["lr", "0.01", "0.02"], [], ["state", "finished", "finished"]]
    assert [told["settings"]["lr"] for told in info("runs/a runs/b --json")] == [0.01, 0.02]


def test_a_size_is_printed_as_width_by_height(tiny, pictures, info, capsys):
    tiny("--out run --steps 1 --image-size 8x12")
    assert "images of 12x8x3" in capsys.readouterr().out and "images of 12x8x3" in info("run")
    succeed(f"check-data {pictures} --image-size 8x12")
    assert "at 12x8x3" in capsys.readouterr().out


def test_it_says_where_a_page_went_unless_that_would_spoil_the_json(tiny, info):
    tiny("--out run --steps 1")
    assert info("run --html page.html").endswith("Wrote page.html\n")
    assert info("run --html other.html --json")["step"] == 1 and Path("other.html").exists()


def test_a_live_run_is_called_so_and_goes_on(pictures, info):
    class Asking(Hook):
        def on_log(self, trainer, row):
            told = info("run --json")
            seen.append((told["state"], told["step"], told["command"]))

    seen = []
    flags = {"recipe": "tiny", "data": pictures, "out": "run", "steps": 3, "save_every": 2, "keep": 1, "num_samples": 0}
    Trainer._of_job(job_for(from_flags(flags)), [Asking()]).train()
    assert seen == [("running", step, None) for step in (1, 2, 3)]


def test_damage_is_passed_over_or_named(info, refused):
    Trainer(Regression(), loader(), out="run", steps=4, save_every=2).train()
    Path("run/model-2.pt").write_bytes(b"torn")
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('[]\n{"step": 5, "val/lo')
    told = info("run --json")
    assert (told["state"], told["step"], told["checkpoint"]["step"], told["command"]) == ("paused", 4, 2, None)
    assert "run the program that began it" in info("run")
    assert "damaged" in refused("info run/model-2.pt")
    assert "no run folder" in refused("info nowhere") and "holds no run" in refused("info .")


def test_a_checkpoint_cannot_run_code(refused):
    class Planting:
        def __reduce__(self):
            return open, ("planted", "w")

    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Planting()))
    assert "not a checkpoint" in refused("info model.pt") and not Path("planted").exists()


def test_every_run_of_release_1_and_its_export_are_read_without_torch():
    shutil.copytree(RELEASE_1 / "runs", "runs")
    paths = [*map(str, Path("runs").iterdir()), str(RELEASE_1 / "export")]
    program = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from ddpm_trainer.cli.main import main
statuses = [main(["info", path]) for path in {paths}] + [main(["info", *{paths}])]
assert not any(statuses) and "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr
    assert result.stdout.count("(paused)") == len(paths) - 1
