import shutil
from pathlib import Path

import pytest

from ddpm_trainer.data.stream import TrainingStream
from tests.helpers import (
    assert_identical,
    assert_same_run,
    checkpoint,
    column,
    names,
    pixels,
    rows,
    succeed,
    write_pictures,
)

HARD = "--steps 12 --batch-size 3 --accumulate 2 --dropout 0.2 --flip --shift 1 --warmup-steps 5 --save-every 5"


@pytest.mark.parametrize(
    "variant",
    [
        *(f"--optimizer {name}" for name in ("adamw", "muon", "prodigy", "dadapt-adam", "dadapt-adan")),
        "--mixed-precision bf16",
        "--mixed-precision fp16",
        "--class-conditional --held-out 0.3 --objective edm",
    ],
)
def test_an_interrupted_run_ends_on_the_same_bits(tiny, variant):
    tiny(f"--out whole {HARD} {variant}")
    for stop in (3, 5, 7, 12):
        tiny(f"--out broken {HARD} {variant} --stop-at-step {stop}")
    assert_same_run("whole", "broken")
    assert names("broken") == names("whole")


def test_the_folder_alone_or_its_config_is_enough(tiny):
    tiny(f"--out whole {HARD}")
    tiny(f"--out broken {HARD} --stop-after-minutes 1e-9")
    assert len(rows("broken")) == 1
    succeed("train --out broken")
    succeed("train --config whole/config.toml --out again")
    assert_same_run("whole", "broken")
    assert_same_run("whole", "again")


def test_a_resume_reads_no_earlier_batch(tiny, monkeypatch):
    tiny("--out run --steps 6 --stop-at-step 4")
    steps, batch_at = [], TrainingStream.batch_at
    monkeypatch.setattr(TrainingStream, "batch_at", lambda *given: steps.append(given[2]) or batch_at(*given))
    tiny("--out run --steps 6")
    assert steps == [5, 6]


@pytest.mark.parametrize(
    "change",
    ["--seed 1", "--batch-size 4", "--optimizer muon", "--widths 8,8", "--objective ddpm", "--image-size 16", "--flip"],
)
def test_changes_that_make_another_run_are_refused_by_name(tiny, refused, change):
    tiny("--out run --steps 4 --stop-at-step 2")
    before = Path("run/config.toml").read_text()
    message = refused(f"train --out run {change}")
    flag = change.split()[0]
    assert flag in message and "--out" in message
    assert ("--from" in message) == (flag not in ("--widths", "--objective"))  # which a base decides
    assert Path("run/config.toml").read_text() == before


def test_moved_and_renamed_data_resumes_and_changed_data_does_not(tiny, refused, pictures):
    tiny("--out whole --steps 4")
    tiny("--out run --steps 4 --stop-at-step 2")
    shutil.copytree(pictures, "moved")
    Path("moved/odd/1.png").rename("moved/odd/one.png")
    tiny("--out run --steps 4 --data moved")
    assert_same_run("whole", "run")
    write_pictures("moved", 1, first=50)
    assert "Cannot change the data" in refused("train --out run")


def test_a_new_rate_and_length_are_applied_announced_and_recorded(tiny, capsys):
    tiny("--out run --steps 4 --warmup-steps 2 --lr 0.002 --lr-schedule linear")
    succeed("train --out run --steps 6 --lr 0.004 --accumulate 2 --mixed-precision fp16")
    assert column("run", "lr") == pytest.approx([0.001, 0.002, 0.002, 0.001, 0.002, 0.001])
    change = "lr changed from 0.002 to 0.004"
    assert change in capsys.readouterr().out and change in Path("run/config.toml").read_text()
    assert f"after step 4: {change}" in checkpoint("run")["run"]["changes"]
    assert checkpoint("run")["scaler"]["scale"] > 1
    succeed("train --out run --steps 7")
    assert checkpoint("run")["scaler"] is None


def test_a_length_already_passed_and_a_missing_checkpoint_are_refused(tiny, refused):
    tiny("--out run --steps 4")
    assert "past this length" in refused("train --out run --steps 3")
    assert "no milestone 7 in run; it has 1" in refused("train --out run --resume 7")
    assert "modle-1.pt" in refused("train --out run --resume run/modle-1.pt")


def test_going_back_sets_later_work_aside_and_happens_once(tiny):
    tiny("--out run --steps 9 --save-every 3 --num-samples 1")
    shutil.copytree("run", "before")
    succeed("train --out run --resume 1 --stop-at-step 5")
    assert names("run/set-aside/1") == ["metrics.jsonl", "model-2.pt", "model-3.pt", "sample-2.png", "sample-3.png"]
    assert rows("run/set-aside/1") == rows("before")[3:] and rows("run") == rows("before")[:5]
    succeed("train --out run --resume 1")
    assert names("run/set-aside") == ["1"]
    assert_same_run("before", "run")
    succeed("train --out run --resume 1 --lr 1e-4")  # another command, so another request
    assert column("run", "lr")[3] == 1e-4


def test_a_file_from_elsewhere_goes_on_in_a_new_folder_even_once_it_is_gone(tiny):
    tiny("--out first --steps 6 --save-every 2")
    shutil.copy("first/model-1.pt", "loose.pt")
    succeed("train --out second --resume loose.pt --stop-at-step 3")
    Path("loose.pt").unlink()
    succeed("train --out second --resume loose.pt")
    assert names("second", "*.pt") == ["model-2.pt", "model-3.pt"] and rows("second") == rows("first")[2:]


def test_missing_grids_are_redrawn_as_they_were(tiny):
    tiny("--out whole --steps 6 --save-every 2 --num-samples 2")
    tiny("--out run --steps 6 --save-every 2 --stop-at-step 5")
    succeed("train --out run --num-samples 2")
    assert all((pixels(f"run/sample-{n}.png") == pixels(f"whole/sample-{n}.png")).all() for n in (1, 2, 3))
    assert_identical(checkpoint("whole")["model"], checkpoint("run")["model"])


def test_a_run_that_never_saved_starts_afresh_with_other_settings(tiny):
    tiny("--out run --steps 3")
    Path("run/model-1.pt").unlink()
    tiny("--out run --steps 2 --batch-size 2")
    assert len(rows("run")) == 2 and len(rows("run/set-aside/1")) == 3


def test_a_stored_warm_up_and_default_interval_follow_a_new_length(tiny):
    tiny("--out run --steps 100000 --stop-at-step 1")
    succeed("train --out run --steps 2000 --stop-at-step 2")
    settings = checkpoint("run/model-last.pt")["settings"]
    assert (settings["warmup_steps"], settings["save_every"]) == (200, 400)


def test_a_run_cut_short_at_a_pause_still_ends_in_a_milestone(tiny):
    tiny("--out run --steps 9 --stop-at-step 2 --num-samples 1")
    succeed("train --out run --steps 2")
    assert names("run", "*-*") == ["model-1.pt", "sample-1.png"]


def test_a_checkpoint_in_a_run_folder_goes_on_there(tiny):
    tiny("--out run --steps 4 --save-every 2")
    succeed("train --resume run/model-1.pt")
    assert names(".") == ["run"] and names("run/set-aside/1", "*.pt") == ["model-2.pt"]


def test_another_runs_config_serves_for_other_data_and_resumes(tiny):
    tiny("--out old --steps 1")
    write_pictures("more", 24)
    for stop in (1, 6):
        succeed(f"train --config old/config.toml --data more --batch-size 4 --epochs 1 --stop-at-step {stop}")
    assert len(rows("results/more")) == 6
