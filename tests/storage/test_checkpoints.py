import errno
import os
import random
import resource
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from ddpm_trainer import Trainer, TrainerError
from ddpm_trainer.storage.checkpoints import DamagedCheckpoint, RunMetadata, read_checkpoint
from ddpm_trainer.storage.retention import note_best
from tests.helpers import ROOT, Regression, assert_identical, assert_same_run, checkpoint, loader, names, rows, succeed


def flip_a_byte(content):
    middle = len(content) // 2
    return content[:middle] + bytes(byte ^ 1 for byte in content[middle : middle + 200]) + content[middle + 200 :]


@pytest.mark.parametrize("damage", [flip_a_byte, lambda content: content[:-100], lambda content: b""])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(tiny, capsys, damage):
    tiny("--out whole --steps 6 --save-every 2")
    shutil.copytree("whole", "run")
    Path("run/model-3.pt").write_bytes(damage(Path("run/model-3.pt").read_bytes()))
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    succeed("train --out run")
    assert "model-3.pt is damaged" in capsys.readouterr().err
    assert_same_run("whole", "run")
    assert names("run/set-aside/1") == ["metrics.jsonl", "model-3.pt"]


def test_no_flipped_bit_loads_as_other_values():
    Trainer(Regression(), loader(), out="run", steps=1).train()
    content, good, choose, caught = Path("run/model-1.pt").read_bytes(), checkpoint("run"), random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(content)
        damaged[choose.randrange(len(content))] ^= 1 << choose.randrange(8)
        Path("damaged.pt").write_bytes(damaged)
        try:
            assert_identical(read_checkpoint(Path("damaged.pt")), good)  # the bit was padding
        except DamagedCheckpoint:
            caught += 1
    assert caught > 100


def test_a_folder_of_only_damaged_checkpoints_is_not_started_over(tiny, refused):
    tiny("--out run --steps 2")
    Path("run/model-1.pt").write_bytes(b"")
    assert "No good checkpoint" in refused("train --out run")
    assert len(rows("run")) == 2


def test_newest_means_the_highest_step(tiny, capsys):
    tiny("--out run --steps 9 --save-every 2 --stop-at-step 5")
    shutil.copy("run/model-1.pt", "run/model-99.pt")
    succeed("train --out run --dry-run")
    assert "model-last.pt at step 5" in capsys.readouterr().out


def test_pruning_touches_only_our_checkpoints(tiny):
    Path("run").mkdir()
    theirs = ["model-01.pt", "model-best.pt", "notes.txt"]
    for name in theirs:
        Path("run", name).write_text("mine")
    tiny("--out run --steps 8 --save-every 2 --keep 2 --num-samples 1")
    assert names("run", "*t") == sorted([*theirs, "guide.pt", "model-3.pt", "model-4.pt"])
    assert len(names("run", "sample-*")) == 4


def test_the_best_milestone_is_spared_across_a_resume():
    class Scored(Regression):
        def forward(self, batch):
            return super().forward(batch) if self.training else torch.tensor([3.0, 1, 2, 4, 5][len(rows("run"))])

    for stop in (3, 5):
        options = {"steps": 5, "save_every": 1, "keep": 1, "keep_best": True, "stop_at_step": stop}
        Trainer(Scored(), loader(), out="run", validation=[torch.ones(1)], **options).train()
    assert names("run", "*.pt") == ["model-2.pt", "model-5.pt"]


@pytest.mark.parametrize(("terms", "best"), [(("feature_loss", "critic_loss"), 3), (("critic_loss",), 2)])
def test_with_our_critic_the_best_milestone_is_the_last_whose_loss_is_near_the_lowest(terms, best):
    class Scored(Regression):
        def forward(self, batch):
            if self.training:
                return super().forward(batch) | dict.fromkeys(terms, torch.tensor(1.0))
            return torch.tensor([3.0, 1, 1.04, 1.08, 1.12][len(rows("run"))])  # each near the one before it

    for stop in (3, 5):
        options = {"steps": 5, "save_every": 1, "keep": 1, "keep_best": True, "stop_at_step": stop}
        Trainer(Scored(), loader(), out="run", validation=[torch.ones(1)], **options).train()
    assert names("run", "*.pt") == [f"model-{best}.pt", "model-5.pt"]


def test_a_critics_run_that_stores_no_lowest_loss_is_held_to_its_best_one():
    metadata = RunMetadata(best={"val/loss": [1.0, 2]})
    note_best(metadata, {"val/loss": 2.0, "feature_loss": 1.0, "critic_loss": 1.0}, milestone=3)
    assert metadata.best == {"val/loss": [1.0, 2], "lowest_loss": [1.0, 2]}


def test_a_full_disk_is_named_and_loses_nothing(tiny, refused):
    tiny("--out whole --steps 6 --save-every 2 --keep 1")
    tiny("--out run --steps 6 --save-every 2 --keep 1 --stop-at-step 2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # real failing writes, half-way through the save
    try:
        message = refused("train --out run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "model-2.pt" in message and os.strerror(errno.EFBIG) in message
    assert [path.name for path in Path("run").glob("*model*")] == ["model-1.pt"]
    succeed("train --out run")
    assert_same_run("whole", "run")


def test_the_log_and_the_file_reach_the_disk_before_the_rename_and_the_folder_after(tiny, monkeypatch):
    events, replace = [], Path.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", lambda old, new: events.append(new.name) or replace(old, new))
    tiny("--out run --steps 1")
    log, file, folder = (Path(name).stat().st_ino for name in ("run/metrics.jsonl", "run/model-1.pt", "run"))
    rename = events.index("model-1.pt")
    assert events[rename - 2 : rename + 2] == [log, file, "model-1.pt", folder]


def test_the_timer_bounds_what_a_crash_loses():
    class Crashing(Regression):
        def forward(self, batch):
            assert len(rows("run")) < 4
            return super().forward(batch)

    with pytest.raises(AssertionError):
        Trainer(Crashing(), loader(), out="run", steps=9, save_minutes=1e-9).train()
    assert checkpoint("run/model-last.pt")["step"] == 4


def test_two_jobs_cannot_share_a_folder(tiny, refused, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.storage.takeover._SECONDS_FOR_A_DYING_JOB", 0.1)
    tiny("--out run --steps 4 --stop-at-step 2")
    with FileLock("run/.ddpm-trainer.lock"):
        assert "Another job" in refused("train --out run")


def test_a_job_that_was_waiting_goes_on_from_where_the_other_ended():
    waiting = Trainer(Regression(), loader(), out="run", steps=6)
    Trainer(Regression(), loader(), out="run", steps=6, stop_at_step=4).train()
    waiting.train()
    assert len(rows("run")) == 6 and "set-aside" not in names("run")


def test_no_checkpoint_can_run_code(refused):
    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    torch.save(dict.fromkeys(["step", "model", "opt", "ema", "scaler"], Trap()), "trap.pt")
    for command in (
        "sample trap.pt --out o",
        "train --resume trap.pt",
        "train --from trap.pt",
        "export trap.pt --out o",
    ):
        assert "more than tensors" in refused(command)
    assert not Path("sprung").exists()


def test_a_newer_format_is_refused_by_name(tiny, refused):
    tiny("--out run --steps 2 --save-every 1")
    torch.save(checkpoint("run") | {"format_version": 99}, "run/model-2.pt")
    assert "format version 99" in refused("train --out run")
    Path("newer.toml").write_text("format_version = 99\nsomething_new = 1")
    assert "format version 99" in refused("train --config newer.toml")


def test_a_checkpoint_of_another_module_gets_one_line():
    Trainer(Regression(), loader(), out="run", steps=1).train()
    other = Regression()
    other.head = torch.nn.Linear(16, 2)
    with pytest.raises(TrainerError, match=r"head.weight is \[1, 16\] there and \[2, 16\] here"):
        Trainer(other, loader(), out="run", steps=2)


def test_a_run_folder_of_format_1_goes_on_as_it_did_when_it_was_written():
    fixture = ROOT / "tests/fixtures/format-1"
    shutil.copytree(fixture / "run", "run")
    succeed(f"train --out run --data {fixture / 'images.npy'}")
    for row, then in zip(rows("run"), rows(fixture), strict=True):
        assert {key: row[key] for key in then} == pytest.approx(then, rel=1e-3)
    succeed(f"sample {fixture / 'run/model-1.pt'} --count 1 --out drawn")
