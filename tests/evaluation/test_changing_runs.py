"""Scoring and sampling a run whose folder or data is not as it was."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from ddpm_trainer.evaluation.scoring import Scorer
from ddpm_trainer.weights import history, posthoc_ema
from tests.helpers import pixels, succeed, write_pictures
from tests.pretrained.pipelines import text_to_image


def scores(folder):
    return json.loads(Path(folder, "scores.json").read_text())


def train_on_once_before(monkeypatch, owner, name, *, after=False):
    """Have the run go on and prune, just before or after the first call of a function."""
    function = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, function)
        result = function(*arguments) if after else None
        succeed("train --out run")
        return result if after else function(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.fixture
def paused(tiny):
    tiny("--out run --steps 14 --save-every 2 --keep 3 --lr 2e-2 --stop-at-step 8")
    shutil.copytree("run", "still")


def test_a_search_is_not_disturbed_by_pruning(paused, features, monkeypatch):
    flags = f"--search --count 4 --sample-steps 1 {features}"
    succeed(f"evaluate still {flags}")
    train_on_once_before(monkeypatch, Scorer, "score")
    succeed(f"evaluate run {flags}")
    assert not Path("run/model-4.pt").exists()
    assert scores("run/evaluation")["trials"] == scores("still/evaluation")["trials"]


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("module", "flags"), [(posthoc_ema, "--ema-length 0.1"), (history, "--autoguidance 2")])
def test_sampling_uses_what_pruning_has_left(paused, monkeypatch, module, flags, after):
    flags += " --count 1 --steps 2"
    for number in (2, 3):
        Path(f"still/model-{number}.pt").unlink()
    succeed(f"sample still {flags} --out expected")
    train_on_once_before(monkeypatch, module, "history_of", after=after)
    succeed(f"sample run {flags} --out drawn")
    assert (pixels("drawn/sample-000000.png") == pixels("expected/sample-000000.png")).all()


def test_other_images_are_not_taken_for_the_training_images(tiny, refused, features):
    write_pictures("data", 6)
    tiny("--data data --out run --steps 1")
    write_pictures("data", 1, first=50)
    command = f"evaluate run --count 4 --sample-steps 1 {features}"
    assert "no longer what" in refused(command)
    succeed(f"{command} --reference data")
    assert scores("run/evaluation")["reference"] == "data"


def test_dreambooth_is_scored_on_its_prompt_and_not_on_captions_that_it_never_saw(features):
    write_pictures("data", 4)
    flags = "--instance-prompt 'a sks dog' --lora-rank 1 --steps 1 --batch-size 1 --num-samples 0"
    succeed(f"train --from {text_to_image(Path('base'))} --data data --out run {flags}")
    succeed(f"evaluate run --count 4 --sample-steps 1 --out plain {features}")
    for path in Path("data").glob("*/*.png"):
        path.with_suffix(".txt").write_text("an odd one")
    succeed(f"evaluate run --count 4 --sample-steps 1 --out captioned {features}")
    assert scores("captioned") == scores("plain")


def test_a_read_only_run_is_scored(tiny, features, monkeypatch, capsys):
    tiny("--out run --steps 1")
    mkdir = Path.mkdir

    def guarded(path, *arguments, **options):
        if "run" in path.parts:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", guarded)
    succeed(f"evaluate run --count 4 --sample-steps 1 {features}")
    printed = capsys.readouterr()
    assert "frechet" in printed.out and "written to" not in printed.out and "give --out" in printed.err
