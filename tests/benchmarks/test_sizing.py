import json
from pathlib import Path

from benchmarks.common import print_table, read_rows
from benchmarks.sizing import __main__ as sizing
from benchmarks.sizing.summary import table_of
from tests.helpers import ROOT, write_pictures

COMMAND = "set --image-size 16 --results rows --work work --count 6 --turns 1 --turn-minutes 0.001"


def test_the_docs_show_the_stored_results(capsys):
    rows = read_rows(ROOT / "benchmarks/sizing/scores.jsonl")
    print_table(*table_of(rows))
    assert rows and capsys.readouterr().out in (ROOT / "docs/speed.md").read_text()


def test_it_times_each_network_and_trains_for_the_steps_of_the_recorded_pace(features):
    write_pictures("set/train", 8)
    write_pictures("set/test", 8, first=8)
    sizing.main(COMMAND.split())
    paces = read_rows(Path("rows/paces.jsonl"))
    assert len({row["network"] for row in paces}) == 3 and all(row["seconds"] > 0 for row in paces)

    Path("rows/paces.jsonl").write_text("".join(json.dumps(row | {"seconds": 20}) + "\n" for row in paces))
    for _ in range(2):  # the second call finds its row
        sizing.main(f"{COMMAND} {features} --minutes 1 --networks medium".split())
    (row,) = read_rows(Path("rows/scores.jsonl"))
    assert (row["steps"], row["network"]) == (3, paces[1]["network"]) and row["frechet"] > 0
    assert Path("work/set-16.png").exists()
