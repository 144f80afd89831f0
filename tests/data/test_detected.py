"""A run stores what the reader detected, so that another guess in a later version does not strand it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ddpm_trainer import Images, Trainer
from ddpm_trainer.cli.main import main
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.storage.exports import read_export_settings
from tests.data.layouts import Reading, npy, npz, picture, ramp, write
from tests.helpers import checkpoint, rows, succeed

TRAIN = "train --data data --recipe tiny --steps 2 --batch-size 2 --num-samples 0 --cache-dir cache"
TABLE = "file,label,class\na.png,crème,x\nb.png,thé,x\nc.png,thé,y\n"
SOURCES = "ddpm_trainer.data.sources"


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (2, 8, 8, 3), np.uint8)


# The pictures, the other files, and a later version's guess.
GUESSES = {
    "encoding": (
        "a.png b.png c.png",
        {"metadata.csv": TABLE.encode("cp1252")},
        ("ddpm_trainer.core.text.encoding_of.__defaults__", (None, ("cp1251",))),
    ),
    "table": ("a.png b.png c.png", {"answers.csv": TABLE}, (f"{SOURCES}.catalog._MOST_TABLES_TRIED", 0)),
    "column": ("a.png b.png c.png", {"metadata.csv": TABLE}, (f"{SOURCES}.metadata.LABEL_COLUMNS", ("class",))),
    "delimiter": (
        "a.png b.png c.png",
        {"metadata.csv": TABLE.replace(",", ";")},
        (f"{SOURCES}.records._DELIMITERS", ","),
    ),
    "spaces": (
        "a.png b.png c.png",
        {"labels.txt": "a.png cat\nb.png dog\nc.png dog\n"},
        (f"{SOURCES}.catalog._MOST_TABLES_TRIED", 0),
    ),
    "classes": ("set/cat/a.png set/dog/b.png set/dog/c.png", {}, (f"{SOURCES}.splits._past_common_folders", dict)),
    "splits": (
        "train/cat/a.png train/dog/b.png test/cat/c.png",
        {},
        (
            f"{SOURCES}.splits._splits_among",
            lambda siblings, spec, declared: siblings & set(spec.train_split or ()) and siblings,
        ),
    ),
    "masks": (
        "cat/a.png cat/a_x.png dog/b.png",
        {},
        (f"{SOURCES}.folders.find_companions", lambda *_, **__: {"cat/a_x.png"}),
    ),
    "arrays": (
        "",
        {"set.npz": npz(images=noise(0), other=noise(1), labels=[0, 1])},
        (f"{SOURCES}.arrays._IMAGES_KEY", re.compile("other")),
    ),
    "range": (
        "",
        {"x.npy": npy([ramp(0, high, np.int16) for high in (3000, 4000)]), "y.npy": npy([0, 1])},
        ("ddpm_trainer.data.images.value_ranges._LEAST_SHARE_USED", 0),
    ),
}


@pytest.mark.parametrize("case", GUESSES)
def test_a_run_goes_on_alike_after_a_guess_has_changed(case, monkeypatch, capsys):
    pictures, others, guess = GUESSES[case]
    write(pictures, others)
    succeed(f"{TRAIN} --class-conditional --out whole")
    succeed(f"{TRAIN} --class-conditional --out run --stop-at-step 1")
    shutil.rmtree("cache")
    monkeypatch.setattr(*guess)
    succeed(f"{TRAIN} --class-conditional --out run")
    assert "read as it was when the run began" in capsys.readouterr().err
    assert rows("run") == rows("whole") and checkpoint("run")["settings"] == checkpoint("whole")["settings"]


class Mean(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch[0]).mean()


def test_a_program_goes_on_too(monkeypatch):
    pictures, others, guess = GUESSES["column"]
    write(pictures, others)
    for stop in (1, 2):
        images = Images("data", class_conditional=True, cache_dir=f"cache-{stop}")
        Trainer(Mean(8, 1), images, out="run", steps=2, batch_size=2, stop_at_step=stop).train()
        monkeypatch.setattr(*guess)
    assert checkpoint("run")["settings"]["classes"] == ["crème", "thé"] and len(rows("run")) == 2


def test_altered_labels_are_still_refused(capsys):
    write("a.png b.png c.png", {"metadata.csv": TABLE})
    succeed(f"{TRAIN} --class-conditional --out run --stop-at-step 1")
    Path("data/metadata.csv").write_bytes(TABLE.replace("b.png,thé", "b.png,crème").encode("cp1252"))
    assert main(f"{TRAIN} --class-conditional --out run".split()) != 0
    assert "1 altered: b.png" in capsys.readouterr().err


def test_neither_other_data_nor_an_export_inherits_what_was_detected():
    write("a.png b.png c.png", {"answers.csv": TABLE.encode("cp1252")})
    write("a.png b.png", {"metadata.csv": "image,category\na.png,crème\nb.png,thé\n"}, place="other")
    succeed(f"{TRAIN} --class-conditional --out run")
    succeed("train --config run/config.toml --data other --out new")
    first, second = (checkpoint(run)["settings"] for run in ("run", "new"))
    assert [each["detected"]["metadata"] for each in (first, second)] == ["answers.csv", "metadata.csv"]
    assert first["classes"] == second["classes"]

    succeed("export run --out export --allow-copies")
    assert "detected" not in read_export_settings(Path("export/model.safetensors"))


def test_a_second_set_is_judged_by_itself(monkeypatch):
    pictures, others, guess = GUESSES["column"]
    write(pictures, others)
    write("", {"d.png": picture(90), "metadata.csv": "image,class\nd.png,thé\n"}, place="other")
    usage = UsageOptions(class_conditional=True, val_data="other")
    spec = DataReader(print).dataset(ReadingOptions(data="data"), usage).spec
    monkeypatch.setattr(*guess)
    held_out = DataReader(print).dataset(spec.reading.but(cache_dir="cache"), spec.usage).held_out
    assert held_out.class_ids(held_out.rows).tolist() == [1]


@pytest.mark.parametrize(
    ("pictures", "others", "then", "now"),
    [
        ("img/1.png img/1-condlabel.png img/1_mask.png reg/1.png model/sample/1.png", {}, 4, 1),
        ("", {"a.npy": npy(np.zeros((16, 16, 12), np.uint8))}, 16, 1),
        ("", {"a.npy": npy(np.zeros((3, 8, 8), np.uint8))}, 1, 1),
        ("", {"a.npz": npz(images=np.zeros((3, 8, 8), np.uint8))}, 3, 1),
    ],
)
def test_a_run_of_release_2_keeps_that_readers_guesses(pictures, others, then, now):
    write(pictures, others)
    assert [len(Reading(splits_by_file=is_old).names) for is_old in (True, False)] == [then, now]


def test_a_run_of_release_2_keeps_the_numbers_of_its_classes():
    write("", {"images.npy": npy(noise(0)), "labels.npy": npy([0, 2]), "classes.txt": "cat\nant\ndog"})
    usage = UsageOptions(class_conditional=True, classes=("0", "2"))
    dataset = DataReader(print).dataset(ReadingOptions(data="data", splits_by_file=True), usage)
    assert dataset.spec.usage.classes == ("0", "2")


def test_a_fine_tune_knows_its_bases_data_by_a_relative_path():
    write("a/1.png a/2.png b/3.png")
    succeed(f"{TRAIN} --val-split b --train-split a --out base")
    succeed("train --from base --data data/ --steps 1 --batch-size 2 --num-samples 0 --out tuned")
    assert checkpoint("tuned")["settings"]["fingerprint"] == checkpoint("base")["settings"]["fingerprint"]
