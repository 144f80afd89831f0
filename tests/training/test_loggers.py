import json
import struct
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.helpers import checkpoint, column, names


def history(path):
    """An offline run is a LevelDB log: blocks of 32 KiB, holding chunks of protobuf records."""
    content, place, payload = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if -place % 32768 in range(1, 7):
            place += -place % 32768
        _, length, kind = struct.unpack_from("<IHB", content, place)
        payload, place = payload + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            if items:
                yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_one_row_a_step_and_the_same_run_after_going_back(tiny):
    tiny("--out run --steps 4 --save-every 2 --num-samples 2 --accumulate 2 --wandb tests")
    tiny("--out run --steps 4 --save-every 2 --num-samples 2 --resume 1")
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{checkpoint('run')['run']['id']}"}
    logged = [row for file in files for row in history(file)]
    assert [row["step"] for row in logged] == [1, 2, 3, 4, 3, 4]
    assert [row["loss"] for row in logged[:4]] == column("run", "loss")
    assert [row["step"] for row in logged if "samples/path" in row] == [2, 4, 4]


def test_wandb_takes_a_team_limits_its_login_and_leaves_a_users_own_run_open(tiny):
    with wandb.init(project="mine", dir=Path.cwd()) as own:
        tiny("--out run --steps 2 --wandb team/tests")
        own.log({"still": 1})
    (ours,), (theirs,) = (Path(folder, "wandb").glob("offline-run-*/*.wandb") for folder in ("run", "."))
    assert [row["step"] for row in history(ours)] == [1, 2]
    assert [row.get("still") for row in history(theirs)] == [1]
    assert b"team" in ours.read_bytes() and wandb.setup().settings.login_timeout == 30


def test_a_wandb_run_that_was_deleted_is_replaced_once(tiny, monkeypatch, capsys):
    def init(id, **_):
        asked.append(id)
        if id == deleted:
            raise wandb.errors.CommError("previously created and deleted")
        return MagicMock()

    tiny("--out run --steps 3 --stop-at-step 1")
    asked, deleted = [], checkpoint("run/model-last.pt")["run"]["id"]
    monkeypatch.setattr(wandb, "init", init)
    for stop in (2, 3):
        tiny(f"--out run --steps 3 --stop-at-step {stop} --wandb tests")
    new = checkpoint("run")["run"]["id"]
    assert asked == [deleted, new, new] and capsys.readouterr().err.count("begins a new one") == 1


def test_tensorboard_gets_curves_and_grids(tiny):
    tiny("--out run --steps 3 --num-samples 2 --tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column("run", "loss"))
    assert [event.step for event in events.Images("samples")] == [3]


def test_a_failing_tracker_costs_one_warning_and_no_checkpoint(tiny, monkeypatch, capsys):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    tiny("--out run --steps 4 --save-every 2 --tensorboard")
    assert names("run", "*.pt") == ["model-1.pt", "model-2.pt"]
    assert capsys.readouterr().err.count("tensorboard failed") == 1
