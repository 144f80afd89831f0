"""What a launch takes from a folder that is not empty, and what it leaves there."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from torch import nn

from ddpm_trainer import Hook, Trainer, TrainerError
from tests.helpers import Regression, assert_same_run, checkpoint, loader, names, succeed, write_pictures


def test_a_launch_that_never_saved_leaves_nothing_to_a_whole_command(tiny):
    write_pictures("growing", 4)
    tiny("--data growing --out run --steps 2 --lr 0.5 --clip-grad 3")
    Path("run/model-1.pt").unlink()
    write_pictures("growing", 500, first=4)
    for out in ("run", "fresh"):
        tiny(f"--data growing --out {out} --steps 2")
    assert checkpoint("run")["settings"] == checkpoint("fresh")["settings"]
    assert checkpoint("run")["settings"]["held_out"] > 0


@pytest.mark.parametrize("flags", ["", "--save-minutes 5"])
def test_a_command_that_names_no_data_inherits_them_and_says_so(tiny, capsys, flags):
    tiny("--out run --steps 2")
    shutil.copytree("run", "whole")
    Path("run/model-1.pt").unlink()
    succeed(f"train --out run {flags}")
    assert "inherits run/config.toml" in capsys.readouterr().err
    assert_same_run("whole", "run")


def test_a_config_that_was_cut_short_is_completed_from_the_checkpoint(tiny, capsys):
    tiny("--out whole --steps 6")
    tiny("--out run --steps 6 --stop-at-step 3")
    config = Path("run/config.toml")
    config.write_text(config.read_text().partition("\nsteps =")[0])
    succeed("train --out run --stop-at-step 6")
    assert "config.toml lacks steps" in capsys.readouterr().err
    assert config.read_text() == Path("whole/config.toml").read_text()
    assert_same_run("whole", "run")


def test_a_finished_run_does_not_record_settings_that_it_never_used(tiny, capsys):
    tiny("--out run --steps 2")
    before = [Path("run", name).read_text() for name in ("config.toml", "report.html")]
    succeed("train --out run --lr 0.5 --lr-schedule cosine --ema-decay 0.5")
    assert "--lr, --lr-schedule, --ema-decay is not applied" in capsys.readouterr().err
    assert [Path("run", name).read_text() for name in ("config.toml", "report.html")] == before


def test_training_again_from_weights_that_were_never_saved_is_refused():
    class Failing(Hook):
        def after_step(self, trainer):
            if trainer.step == 2:
                raise KeyError

    trainer = Trainer(Regression(), loader(), out="run", steps=4, hooks=[Failing()])
    with pytest.raises(KeyError):
        trainer.train()
    with pytest.raises(TrainerError, match=r"trained to step 2.*new model"):
        trainer.train()


def test_a_users_files_with_our_names_are_set_aside(tiny):
    theirs = ["diverged.json", "evaluation/copies.png", "evaluation/scores.json", "report.html"]
    Path("mine/evaluation").mkdir(parents=True)
    for name in theirs:
        Path("mine", name).write_text("mine")
    tiny("--out mine --steps 1")
    assert [path.read_text() for path in Path("mine/set-aside/1").iterdir()] == ["mine"] * 4


def test_writing_our_pictures_into_the_runs_data_gets_a_warning(tiny, capsys, features):
    write_pictures(".", 6)
    tiny("--data . --out results/run --steps 4 --stop-at-step 2 --num-samples 1 --sample-every 1")
    for command in ("sample results/run", f"evaluate results/run {features}"):
        succeed(f"{command} --count 4 --out drawn")
        assert "inside the run's data" in capsys.readouterr().err
        shutil.rmtree("drawn")
    for out in ("results/run/drawn", ".hidden"):
        succeed(f"sample results/run --count 1 --steps 1 --out {out}")
    assert "inside the run's data" not in capsys.readouterr().err
    succeed("train --out results/run")


def test_a_folder_of_the_data_cannot_become_the_run_folder(refused):
    write_pictures("data", 6)
    assert "holds files of" in refused("train --recipe tiny --steps 1 --data data --out data/odd")
    assert names("data/odd") == ["1.png", "3.png", "5.png"]


@pytest.fixture
def private(monkeypatch):
    """Has the folder `private` refuse entry. Its mode would not stop root, who may be running the tests."""
    Path("private").mkdir()
    stat = Path.stat

    def guarded(path, **options):
        if "private" in path.parts[:-1]:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", guarded)


@pytest.mark.parametrize(
    "command",
    ["train --out private/run", "train --data private/x", "sample private/run --out o", "export run --out private/o"],
)
def test_a_folder_that_cannot_be_entered_gets_one_line(tiny, refused, private, command):
    tiny("--out run --steps 1")
    message = refused(command)
    assert "private" in message and os.strerror(errno.EACCES) in message


def test_and_so_it_does_in_a_program(private):
    with pytest.raises(TrainerError, match="Cannot reach private/run"):
        Trainer(Regression(), loader(), out="private/run", steps=1)


def test_an_export_that_was_killed_does_not_block_the_next(tiny):
    tiny("--out run --steps 1")
    Path("exported/.partial").mkdir(parents=True)
    Path("exported/.partial/model.safetensors").write_text("half")
    succeed("export run --out exported")
    assert sorted(path.name for path in Path("exported").iterdir()) == ["README.md", "model.safetensors", "samples.png"]


@pytest.mark.parametrize("line", ['{"step": 1, "note": "hi"}', '{"val/loss": [1]}', '"val/"', "[1, 2]", "7"])
def test_another_programs_row_in_the_log_spoils_no_report(tiny, capsys, line):
    tiny("--out run --steps 4 --stop-at-step 2")
    log = Path("run/metrics.jsonl")
    log.write_text(f"{line}\n{log.read_text()}")
    tiny("--out run --steps 4")
    assert "warning" not in capsys.readouterr().err
    assert "gradient norm" in Path("run/report.html").read_text()


@pytest.mark.parametrize(("kept", "warning"), [(0, "lacks steps 1 to 3"), (2, "lacks steps 3 to 3"), (3, "")])
def test_a_log_that_has_lost_rows_gets_a_warning(tiny, capsys, kept, warning):
    tiny("--out run --steps 4 --stop-at-step 3")
    log = Path("run/metrics.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:kept]))
    tiny("--out run --steps 4")
    said = capsys.readouterr().err
    assert warning in said and ("gap" in said) == bool(warning)


def test_a_format_version_in_quotes_is_named_as_such(refused):
    Path("mine.toml").write_text('format_version = "1"')
    assert "without quotes" in refused("train --config mine.toml")


def test_a_model_with_lazy_layers_is_refused_before_anything_is_written():
    with pytest.raises(TrainerError, match="lazy layers"):
        Trainer(nn.LazyLinear(1), loader(), out="run", steps=1)
    assert not Path("run").exists()
