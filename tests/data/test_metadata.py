from pathlib import Path

import pytest

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store
from tests.helpers import noise_picture

CSV = 'file_name,label,text\na.png,1,"red, round"\nsub/caf\u00e9.png,2,cr\u00e8me\n'
FIRST = '{"file_name": "a.png", "label": 1, "text": "red, round"}'
SECOND = '{"file_name": "sub/caf\u00e9.png", "label": 2.0, "text": ["cr\u00e8me", "other"]}'


def read(name, content, **settings):
    Path("data/sub").mkdir(parents=True)
    noise_picture(0).save("data/a.png")
    noise_picture(1).save("data/sub/cafe\u0301.png")  # as macOS spells it
    Path("data", name).write_bytes(content.encode() if isinstance(content, str) else content)
    store = open_store("data", ReadingOptions(**settings))
    return [([*store.classes, None][store.labels[row]], store.caption(row)) for row in range(2)], store.findings.skipped


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", CSV),
        ("metadata.csv", CSV.replace("round", "round\0")),
        ("Metadata.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("metadata.csv", CSV.replace("\n", "\r").encode("cp1252")),
        (
            "metadata.tsv",
            "file_name\tlabel\ttext\na.png\t1\tred, round\nsub/caf\u00e9.png\t2\tcr\u00e8me".encode("utf-16"),
        ),
        (
            "metadata.csv",
            "sep=;\nMy pictures;;\n\nFile Name;Class;Caption;\n"
            "a.png;1,0;red, round;\n;;;\nsub\\caf\u00e9.png;2;cr\u00e8me;",
        ),
        ("metadata.csv", ',text, label, image\n0,"red, round", 1, ./A.PNG\n1, cr\u00e8me , 2, C:\\old\\caf\u00e9.png'),
        ("metadata.jsonl", f"{FIRST}\n\n{SECOND}"),
        ("metadata.json", f"[\n{FIRST},\n{SECOND}\n]"),
    ],
)
def test_as_people_save_it(name, content):
    assert read(name, content) == ([("1", "red, round"), ("2", "cr\u00e8me")], [])


def test_columns_can_be_chosen():
    found, _ = read("metadata.csv", CSV, label_column="text", caption_column="label")
    assert found == [("red, round", "1"), ("cr\u00e8me", "2")]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("metadata.csv", CSV.replace('"', ""), "line 2 has more cells"),
        ("metadata.csv", CSV + "a.png,3,blue\n", "line 4 describes a.png again"),
        ("metadata.csv", CSV + "gone.png,3,blue\n", "such as gone.png"),
        ("metadata.jsonl", "", "gives no labels"),
        ("metadata.csv", "what,how\nsky,1\n", "no header row"),
        ("metadata.csv", "file_name,species\na.png,1\n", "--label-column"),
        ("metadata.jsonl", f"{FIRST}\n{SECOND[:-9]}\n", "line 2 is not valid JSON"),
    ],
)
def test_what_cannot_be_read_is_named(name, content, complaint):
    _, skipped = read(name, content)
    assert complaint in " ".join(skipped[0])


def test_a_misspelt_column_is_named():
    assert read("metadata.csv", CSV, label_column="lable")[1] == [["metadata.csv", "has no column lable"]]
