"""Text that is not UTF-8 is read by one guess, which is named, or as --text-encoding says."""

from pathlib import Path

import numpy as np
import pytest

from ddpm_trainer.config.toml import read_config
from ddpm_trainer.errors import TrainerError
from tests.data.layouts import Reading, npz, write

CAPTIONS = {
    "cp1252": ["crème", "été", "l\u2019œuf à 5 €", "über"],
    "cp1251": ["рыжая кошка на диване", "собака в парке", "кот"],
    "cp932": ["青い空と白い雲", "公園で遊ぶ犬", "猫"],
    "gb18030": ["一只狗在草地上奔跑", "蓝色的天空", "风景"],
    "cp949": ["공원에서 노는 강아지", "파란 하늘과 구름", "고양이"],
}


@pytest.mark.parametrize("encoding", CAPTIONS)
@pytest.mark.parametrize("in_a_table", [False, True])
def test_a_code_page_is_detected_and_named(encoding, in_a_table):
    captions = {f"{number}.png": caption for number, caption in enumerate(CAPTIONS[encoding])}
    texts = {f"{name}.txt": caption for name, caption in captions.items()}
    if in_a_table:
        texts = {"metadata.csv": "file_name,text\n" + "\n".join(map(",".join, captions.items()))}
    read = Reading(write(" ".join(captions), {name: text.encode(encoding) for name, text in texts.items()}))
    assert read.captions == captions and not read.faults
    assert f"{len(texts)} text file(s) are not UTF-8, and are read as {encoding}" in read.notes


def test_utf8_is_never_taken_for_anything_else():
    read = Reading(write("a.png b.png", {"a.txt": "½ \u00d7 ¾", "b.txt": "\uff43\uff41\uff54"}))
    assert list(read.captions.values()) == ["½ \u00d7 ¾", "\uff43\uff41\uff54"] and not read.notes


def test_a_stray_byte_is_a_fault_and_spoils_no_other_letter():
    read = Reading(write("a.png b.png", {"metadata.csv": "file,text\na.png,crème\nb.png,tea".encode() + b"\xff"}))
    assert read.captions == {"a.png": "crème", "b.png": "tea"}
    assert "metadata.csv, line 3 has bytes that are not utf-8" in read.faults


def test_a_given_encoding_is_obeyed_but_for_a_byte_order_mark():
    texts = {"a.txt": "żółw".encode("iso8859-2"), "b.txt": "żółw".encode("utf-16"), "c.txt": "é"}
    read = Reading(write("a.png b.png c.png", texts), text_encoding="latin2")
    assert [read.captions[name] for name in ("a.png", "b.png")] == ["żółw"] * 2
    assert "look like UTF-8, but are read as --text-encoding iso8859-2, such as c.txt" in read.notes


@pytest.mark.parametrize(("label", "encoding"), [("café", "cp437"), ("青い空と白い雲", "cp932"), ("été", "utf-8")])
def test_names_in_a_zip(label, encoding):
    raw = label.encode(encoding)
    write(f"{'X' * len(raw)}/a.png", place="a.zip")
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"X" * len(raw), raw))
    read = Reading("a.zip")
    assert read.store.classes == [label] and (encoding in read.notes) == (encoding != "utf-8")


def test_labels_that_an_array_holds_as_bytes():
    labels = np.array(["café".encode("cp1252"), b"tea"])
    read = Reading(write("", {"a.npz": npz(images=np.zeros((2, 8, 8), np.uint8), labels=labels)}))
    assert list(read.labels.values()) == ["café", "tea"] and "cp1252" in read.notes


@pytest.mark.parametrize("caption", ["crème", "été", "über", "niño pequeño", "Größe", "l\u2019œuf à 5 €"])
def test_a_lone_western_word_is_not_taken_for_another_script(caption):
    assert Reading(write("a.png", {"a.txt": caption.encode("cp1252")})).captions == {"a.png": caption}


def test_a_config_with_a_stray_byte_is_refused_by_its_line():
    Path("mine.toml").write_bytes("instance_prompt = 'crème'\ntrigger_word = 'sk".encode() + b"\xff'")
    with pytest.raises(TrainerError, match="line 2, has bytes"):
        read_config(Path("mine.toml"))
