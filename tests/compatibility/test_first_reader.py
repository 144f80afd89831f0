"""A run of release 1 keeps the examples that it had, even where today's reader knows better."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.toml import read_config
from ddpm_trainer.data.dataset import DataReader
from tests.compatibility import cases
from tests.data.layouts import npy, npz, ramp, write
from tests.helpers import ROOT, checkpoint

STACK = np.arange(256, dtype=np.uint8).reshape(2, 8, 16)
TWO = "cat/a.png dog/b.png"

# Each is misread by release 1, and has the names of its pictures and its other files.
DATA_SETS = {
    "table": (TWO, {"dataset.json": json.dumps({"labels": [["cat/a.png", 7], ["dog/b.png", 3]]})}),
    "id column": (TWO, {"metadata.csv": "image_id,label\na,7\nb,3\n"}),
    "json in the path": (TWO, {"a.json_export/metadata.csv": "file_name,label\na.png,7\nb.png,3\n"}),
    "split names": ("my_train/cat/a.png my_train/dog/b.png my_test/cat/c.png", {}),
    "split column": (TWO, {"metadata.csv": "file_name,label,split\na.png,7,train\nb.png,3,test\n"}),
    "masks": (f"{TWO} cat/a_mask.png", {}),
    "code pages": (TWO, {"cat/a.txt": "青い空と白い雲".encode("cp932"), "dog/b.txt": "crème".encode() + b"\x81"}),
    "hounsfield": ("", {"x.npy": npy(ramp(-1000, 3000, np.int16)[None]), "y.npy": npy([1])}),
    "npz keys": (
        "",
        {"d.npz": npz(X_Train=STACK, Y_Train=[0, 1], X_Test=STACK, Y_Test=[2, 3], X_Val=STACK, Y_Val=[4, 5])},
    ),
    "dev split": ("", {f"{split}.npz": npz(x=STACK + n, y=[0, 1]) for n, split in enumerate(("train", "dev"))}),
}

# What commit e5b411e makes of each: the fingerprint, the classes, the labels in order, and the number held out.
RELEASE_1 = {
    "table": ("bf37898af3eac3b6cbb567ed72058c7e", "cat dog", [0, 1], 0),
    "id column": ("bf37898af3eac3b6cbb567ed72058c7e", "cat dog", [0, 1], 0),
    "json in the path": ("bf37898af3eac3b6cbb567ed72058c7e", "cat dog", [0, 1], 0),
    "split names": ("94f39d3c1bc52496f14ff99552beebdc", "my_test my_train", [1, 1, 0], 0),
    "split column": ("d83237496e3236d91dcce0a97bef7f3e", "3 7", [1, 0], 0),
    "masks": ("9577020b73e86dc4fa89e10bb3e853c1", "cat dog", [0, 1, 0], 0),
    "code pages": ("82aecd218e3e685867dcd04114b94eb2", "cat dog", [0, 1], 0),
    "hounsfield": ("6d48b3c1361e1aa7c21b49f01e97a3e2", "1", [0], 0),
    "npz keys": ("5e040656df94c377237a91538f0463f4", "0 1 2 3", [0, 1], 4),
    "dev split": ("56cb5b5f1adb475a0279b57b59afc91d", "0 1", [0, 1, 1, 0], 0),
}


def read(version):
    reading = ReadingOptions(data="data", reader_version=version)
    data = DataReader(print).dataset(reading, UsageOptions(class_conditional=True), with_captions=True)
    labels = data.training.class_ids(data.training.rows).tolist()
    return data.spec.usage.fingerprint, " ".join(data.spec.classes), labels, len(data.held_out or ())


@pytest.mark.parametrize("name", DATA_SETS)
def test_the_first_reader_gives_what_release_1_gave(name):
    write(*DATA_SETS[name])
    assert read(version=1) == RELEASE_1[name] != read(version=2)


def test_a_run_without_the_key_resumes_with_the_first_reader_and_a_new_run_gets_the_newest():
    shutil.copytree(ROOT / "tests/fixtures/release-1", ".", dirs_exist_ok=True)
    before = read_config(Path("runs/classes/config.toml"))
    Path("pictures/answers.csv").write_text("file,label\n" + "".join(f"{n}.png,{n % 3}\n" for n in range(12)))
    for stop in (cases.PAUSE + 1, cases.END):
        cases.train("classes", "runs/classes", stop)
    cases.train("classes", "new", cases.PAUSE)

    old, new = checkpoint("runs/classes")["settings"], checkpoint("new")["settings"]
    assert (
        "reader_version" not in before and "reader_version changed" not in Path("runs/classes/config.toml").read_text()
    )
    assert (old["reader_version"], old["classes"], old["fingerprint"]) == (1, ["even", "odd"], before["fingerprint"])
    assert (new["reader_version"], new["classes"]) == (3, ["0", "1", "2"])
