import os
import re
import sys
from pathlib import Path

import pytest

from ddpm_trainer.config.toml import read_config
from tests.helpers import checkpoint, names, noise_picture, pixels, succeed, write_pictures


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data nowhere", "nowhere does not exist"),
        ("--data empty", "No images in"),
        ("--data damaged", "a.png is empty"),
        ("--data mixed --strict", "a.png is empty"),
        ("--data mixed --class-conditional", "loose.png"),
        ("--data mixed --out mixed", "cannot be the data folder"),
        ("--out damaged/a.png", "is a file"),
        ("--setps 5", "Did you mean --steps?"),
        ("--learning-rate 1", "Did you mean --lr?"),
        ("--resume latest", "no run folder"),
        ("--steps", "expected one argument"),
        ("--steps 0", "greater than 0"),
        ("--lr nan", "finite"),
        ("--steps 5 --minutes 1", "only one of"),
        ("--steps 5 --warmup-steps 6", "longer than"),
        ("--optimizer sgd", "'adamw'"),
        ("--image-size 8by8", "HEIGHTxWIDTH"),
        ("--channels 2", "1, 3 or 4"),
        ("--background mauvish", "--background"),
        ("--batch-size 2 --accumulate 3", "too small"),
        ("--recipe tinny", "Did you mean tiny?"),
        ("--config missing.toml", "missing.toml"),
        ("--prediction v", "needs --objective ddpm"),
        ("--network transformer --res-blocks 2", "--res-blocks needs --network unet or ddpm-unet"),
        ("--guidance 2", "needs a conditional model"),
        ("--lora-rank 4", "needs --from"),
        ("--instance-prompt x", "text-to-image"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(refused, flags, message):
    for folder in ("empty", "damaged", write_pictures("mixed", 2)):
        Path(folder).mkdir(exist_ok=True)
    for path in ("damaged/a.png", "mixed/a.png"):
        Path(path).touch()
    noise_picture(7).save("mixed/loose.png")
    assert message in refused(f"train {flags}")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("stpes = 3", "Did you mean steps?"), ("steps = ", "not valid TOML"), ("lr = true", "not a switch")],
)
def test_a_mistake_in_a_config_names_the_file(refused, text, message):
    Path("mine.toml").write_text(text)
    line = refused("train --config mine.toml")
    assert message in line and "mine.toml" in line


def test_precedence(tiny):
    Path("mine.toml").write_bytes("batch-size\u00a0= 4\r\nlr = 0.5\r\nepochs = 100\r\n".encode("utf-16"))
    tiny("--out run --config mine.toml --lr 0.25 --steps 1")
    stored = read_config(Path("run/config.toml"))
    assert [stored[key] for key in ("widths", "batch_size", "lr", "steps")] == [[16, 16], 4, 0.25, 1]
    assert stored == checkpoint("run")["settings"]


def test_a_dry_run_prints_the_plan_and_writes_nothing(capsys):
    succeed("train --dry-run --cache-dir cache --epochs 2")
    assert "184 steps of 64 examples" in capsys.readouterr().out and not os.listdir()  # noqa: PTH208


def test_data_with_no_length_gets_one_with_an_estimate(pictures, capsys, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.training.calibration._MOST_SECONDS", 0.01)
    succeed(f"train --data {pictures} --dry-run")
    assert "2000 steps of 16 examples, about" in capsys.readouterr().out


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_any_size_and_channel_count(tiny, channels):
    tiny(f"--steps 1 --image-size 9x14 --channels {channels} --num-samples 3")
    assert names("results/pictures") == ["config.toml", "metrics.jsonl", "model-1.pt", "report.html", "sample-1.png"]
    assert pixels("results/pictures/sample-1.png").shape == (24, 34, channels)[: 2 if channels == 1 else 3]


def test_a_config_keeps_the_no_break_spaces_in_its_strings_and_its_encoding_is_named(capsys):
    Path("mine.toml").write_bytes("instance_prompt\u00a0= 'un\u00a0caf\u00e9' # it's\nlr =\u00a01".encode("cp1252"))
    assert read_config(Path("mine.toml")) == {"instance_prompt": "un\u00a0caf\u00e9", "lr": 1}
    assert "read as cp1252" in capsys.readouterr().err


def test_names_that_are_not_utf8_give_a_config_that_reads_back(capsys):
    for number, label in enumerate(("th\udce9", "milk")):
        write_pictures(f"caf\udce9/{label}", 1, first=number)
    for flags in ("--data caf\udce9 --class-conditional --steps 1", "--steps 2"):
        succeed(f"train --recipe tiny --out run --num-samples 0 {flags}")
    stored = read_config(Path("run/config.toml"))
    assert stored["data"].endswith("caf\udce9") and stored["classes"] == ["milk", "th\udce9"]
    assert "set aside" not in capsys.readouterr().err


def test_a_folder_whose_name_is_not_utf8_trains_and_resumes():
    write_pictures("caf\udce9", 2)
    for steps in (1, 2):
        succeed(f"train --recipe tiny --data caf\udce9 --steps {steps} --num-samples 0")
    assert checkpoint("results/caf\udce9")["step"] == 2


def test_a_missing_extra_gets_the_install_command(refused, pictures, monkeypatch):
    monkeypatch.setitem(sys.modules, "prodigyopt", None)
    assert "pip install '.[adaptive]'" in refused(f"train --data {pictures} --optimizer prodigy")


def test_a_run_of_given_steps_tells_the_time_left_and_its_last_line_names_the_report_and_a_command(tiny, capsys):
    tiny("--steps 21 --out 'my run'")
    *lines, last = capsys.readouterr().out.splitlines()
    assert any(re.fullmatch(r"Step 20 of 21; about .* left", line) for line in lines)
    assert "'my run/report.html'" in last
    succeed(last.partition("Next: ddpm-trainer ")[2] + " --count 1")
