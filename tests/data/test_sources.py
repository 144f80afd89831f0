import gzip
import io
import struct
import tarfile
import urllib.error
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ddpm_trainer import TrainerError
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.private_cache import private_folder
from tests.helpers import names, noise_picture, succeed

IMAGES = np.stack([noise_picture(seed, (6, 8)) for seed in range(4)])
LABELS = ["cat", "dog", "cat", "dog"]


def png(index):
    file = io.BytesIO()
    noise_picture(index, (6, 8)).save(file, "PNG")
    return file.getvalue()


def write(path, members):
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    elif ".tar" in path:
        with tarfile.open(path, "w:gz" if path.endswith(".gz") else "w") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    else:
        for name, content in members.items():
            Path(path, name).parent.mkdir(parents=True, exist_ok=True)
            Path(path, name).write_bytes(content)
    return path


def idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.astype(np.uint8).tobytes()


def store_of(location, **settings):
    return open_store(location, ReadingOptions(**settings))


def contents(location, **settings):
    """(label, caption, held out) for each of IMAGES, which must come back exactly."""
    store = store_of(location, **settings)
    assert len(store) == 4 and not store.findings.skipped
    found = [next(row for row in range(4) if np.array_equal(store.pixels[row], image)) for image in IMAGES]
    return [([*store.classes, None][store.labels[row]], store.caption(row), bool(store.held_out[row])) for row in found]


@pytest.mark.parametrize("path", ["folder", "a.zip", "a.tar", "a.tar.gz"])
def test_a_tree_reads_alike_in_any_container(path):
    members = {f"./pets/{label}/deep/{index}.png": png(index) for index, label in enumerate(LABELS)}
    members |= {
        "pets/cat/deep/0.txt": b"\xef\xbb\xbfa cat\r\n",
        "pets/dog/deep/1.png.TXT": "\u00e9t\u00e9".encode("utf-16"),
    }
    members |= {"__MACOSX/pets/._0.png": b"junk"}
    assert contents(write(path, members)) == [
        ("cat", "a cat", False),
        ("dog", "\u00e9t\u00e9", False),
        ("cat", "", False),
        ("dog", "", False),
    ]


def test_train_and_test_folders_are_splits():
    members = {
        f"{'train' if index < 3 else 'test'}/{label}/{index}.png": png(index) for index, label in enumerate(LABELS)
    }
    assert contents(write("data", members)) == [(label, "", index == 3) for index, label in enumerate(LABELS)]


@pytest.mark.parametrize("location", ["shards", "shards/*.tar", "shards/part-{00..01}.tar"])
def test_webdataset_shards(location):
    Path("shards").mkdir()
    for shard in (0, 1):
        first, second = 2 * shard, 2 * shard + 1
        members = {"a.rgb.png": png(first), "a.cls": b"10", "a.txt": b"one", "b.png": png(second)}
        write(f"shards/part-0{shard}.tar", members | {"b.json": b'{"caption": "two", "label": 9}'})
    assert contents(location) == [("10", "one", False), ("9", "two", False)] * 2
    assert store_of(location).classes == ["9", "10"]


def test_a_missing_shard_is_named():
    write("part-0.tar", {"a.png": png(0)})
    with pytest.raises(TrainerError, match=r"part-1\.tar does not exist"):
        store_of("part-{0..1}.tar")


@pytest.mark.parametrize(
    "array",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES / 255,
        IMAGES / 127.5 - 1,
        IMAGES.astype(np.float32),
        IMAGES.astype(np.int64),
        IMAGES.astype(np.uint16) * 257,
    ],
)
def test_arrays_of_any_layout_and_range(array):
    np.save("images.npy", array)
    assert contents("images.npy") == [(None, "", False)] * 4


def test_npz_with_labels_and_a_test_split():
    np.savez("d.npz", x_train=IMAGES[:2], y_train=[[3], [4]], x_test=IMAGES[2:], y_test=[4, 3])
    assert contents("d.npz") == [("3", "", False), ("4", "", False), ("4", "", True), ("3", "", True)]


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.zeros((5, 784)), "shape"),
        (IMAGES * np.nan, "not finite"),
        (IMAGES * 1e6, "scale them"),
        ((IMAGES - 128.0) / 60, "scale them"),
        (np.array([print]), "as an array"),
    ],
)
def test_arrays_that_are_not_images_say_why(array, reason, refused):
    np.save("images.npy", array)
    assert reason in refused("train --data images.npy")


def write_mnist(folder):
    grey, members = IMAGES[..., 0], {}
    for split, part in (("train", slice(3)), ("t10k", slice(3, 4))):
        members[f"{split}-images-idx3-ubyte"] = idx(grey[part])
        members[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(idx(grey[part]))
        members[f"{split}-labels-idx1-ubyte"] = idx(np.arange(4)[part])
    return write(folder, members)


def test_idx_holds_t10k_out(capsys):
    store = store_of(write_mnist("mnist-like"))
    assert np.array_equal(store.pixels[np.argsort(store.labels)], IMAGES[..., :1])
    succeed("train --data mnist-like --dry-run --steps 1")
    assert "3 images of 8x6x1, 1 held out" in capsys.readouterr().out


@pytest.fixture
def offline(monkeypatch):
    def download(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", download)


def test_data_by_name_says_that_the_machine_is_offline(offline):
    with pytest.raises(TrainerError, match="offline"):
        store_of("fashion-mnist", cache_dir="cache")


def test_data_by_name_comes_through_torchvision(offline):
    write_mnist(f"{private_folder(Path('cache'))}/downloads/FashionMNIST/raw")
    store = store_of("fashion-mnist", cache_dir="cache")
    assert store.classes == ["T-shirt/top", "Trouser", "Pullover", "Dress"] and store.held_out.tolist() == [0, 0, 0, 1]


def test_a_dry_run_leaves_no_download_in_the_cache(monkeypatch, capsys):
    monkeypatch.setattr("torchvision.datasets.MNIST.download", lambda self: write_mnist(self.raw_folder))
    succeed("train --data mnist --recipe tiny --dry-run --cache-dir cache")
    assert "3 images" in capsys.readouterr().out and not Path("cache").exists()


@pytest.mark.parametrize("location", ["saved", "hub", "hf:hub"])
def test_hugging_face_datasets(location):
    import datasets

    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"]), text=datasets.Value("string")
    )
    columns = {"image": [{"bytes": png(index)} for index in range(4)], "label": LABELS, "text": list("abcd")}
    whole = datasets.Dataset.from_dict(columns, features)
    splits = datasets.DatasetDict(train=whole.select(range(3)), test=whole.select([3]))
    splits.save_to_disk("saved")
    for name, split in splits.items():
        split.to_parquet(f"hub/data/{name}-00000-of-00001.parquet")
    assert contents(location) == list(zip(LABELS, "abcd", [False, False, False, True], strict=True))
    assert store_of(location).classes == ["dog", "cat"]


def test_images_win_over_the_archive_that_they_came_from():
    members = {f"{index}.png": png(index) for index in range(4)}
    write("data", members)
    write("data/photos.zip", members)
    assert len(contents("data")) == 4 and "photos.zip" in store_of("data").findings.notes[0]


def test_a_zip_member_that_claims_to_be_too_large_is_skipped():
    write("big.zip", {"a.png": png(0), "bomb.png": b"0"})
    content = bytearray(Path("big.zip").read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 2**31)  # the size that it claims
    Path("big.zip").write_bytes(content)
    assert store_of("big.zip").findings.skipped == [["bomb.png", "is over the limit of 512 MiB"]]


def test_a_compressed_tar_with_too_large_a_member_is_skipped():
    member = tarfile.TarInfo("bomb.png")
    member.size = 2**40
    Path("big.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    assert "over the limit" in store_of("big.tar.gz").findings.skipped[0][1]


def test_a_cut_tar_gives_the_images_before_the_damage():
    write("cut.tar", {f"{index}.png": png(index) for index in range(4)})
    Path("cut.tar").write_bytes(Path("cut.tar").read_bytes()[: 3 * 1024 + 600])
    assert len(store_of("cut.tar")) == 3 and store_of("cut.tar").findings.skipped


def test_an_archive_with_too_many_members_is_skipped(monkeypatch):
    monkeypatch.setattr("ddpm_trainer.data.sources.archives.MOST_MEMBERS", 1)
    assert "limit of 1 members" in store_of(write("many.zip", {"a": b"", "b": b""})).findings.skipped[0][1]


def test_member_names_cannot_lead_out_of_a_dump():
    write("a.tar", {"../../up.png": png(0), "/root.png": png(1)})
    succeed("check-data a.tar --dump deep/dump")
    assert names("deep/dump") == ["root.png.png", "up.png.png"]


@pytest.mark.parametrize("kind", ["npy", "zip", "folder"])
def test_a_test_split_is_held_out_in_any_container(kind):
    Path("data").mkdir()
    for split, part in (("train", range(3)), ("test", [3])):
        if kind == "npy":
            np.save(f"data/x_{split}.npy", IMAGES[part])
            np.save(f"data/y_{split}.npy", np.array(LABELS)[part])
        else:
            suffix = ".zip" if kind == "zip" else ""
            write(f"data/{split}{suffix}", {f"{LABELS[n]}/{n}.png": png(n) for n in part})
    assert contents("data") == [(label, "", index == 3) for index, label in enumerate(LABELS)]


def test_a_picture_beside_the_split_folders_changes_neither_classes_nor_splits():
    members = {
        f"{'train' if index < 3 else 'test'}/{label}/{index}.png": png(index) for index, label in enumerate(LABELS)
    }
    store = store_of(write("data", members | {"preview.png": png(9)}))
    assert store.classes == ["cat", "dog"] and store.held_out.sum() == 1


@pytest.mark.parametrize("location", ["data", "data/*/[0-9]"])
def test_files_without_suffixes_have_classes_and_captions_in_a_folder_or_a_pattern(location):
    write("data", {f"{label}/{index}": png(index) for index, label in enumerate(LABELS)} | {"cat/0.txt": b"one"})
    assert contents(location) == list(zip(LABELS, ["one", "", "", ""], [False] * 4, strict=True))


def test_one_array_for_each_picture():
    Path("data").mkdir()
    for index, image in enumerate(IMAGES):
        np.save(f"data/{index}.npy", image.transpose(2, 0, 1))
    assert contents("data") == [(None, "", False)] * 4


def test_an_npz_with_objects_in_it():
    np.savez("d.npz", images=IMAGES, names=np.array([Path("a")] * 4))
    assert contents("d.npz") == [(None, "", False)] * 4
