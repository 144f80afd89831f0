import json
from pathlib import Path

import pytest

from ddpm_trainer.evaluation.features import Extractor
from tests.helpers import assert_identical, checkpoint, rows, succeed


def scores(folder):
    return json.loads(Path(folder, "scores.json").read_text())


def test_images_against_themselves_are_perfect_copies(features, pictures):
    succeed(f"evaluate {pictures} --reference {pictures} {features}")
    result = scores("results/evaluation")
    assert result["frechet"] < 1e-6
    assert [result[key] for key in ("precision", "recall", "copies", "samples")] == [1, 1, 1, 10]


def test_a_run_scores_as_its_milestone_did_and_as_a_folder_of_its_samples_does(tiny, features, pictures, capsys):
    tiny(f"--out run --steps 4 --save-every 2 --score-samples 20 {features}")
    assert "a milestone\n" in capsys.readouterr().out
    tiny("--out unscored --steps 4")
    assert_identical(checkpoint("run")["ema"], checkpoint("unscored")["ema"])
    succeed(f"evaluate run --count 20 {features}")
    succeed("sample run --count 20 --out drawn --grid")
    succeed(f"evaluate drawn --reference {pictures} --out folder {features}")
    result = scores("run/evaluation")
    assert result["frechet"] == pytest.approx(rows("run")[-1]["val/frechet"], rel=1e-4) and result["frechet"] > 0.1
    assert result["frechet"] == pytest.approx(scores("folder")["frechet"], rel=1e-4)
    assert (result["reference"], result["step"], result["copies"]) == ("training images", 4, 0)
    assert "The last evaluation" in Path("run/report.html").read_text()


def test_a_search_reports_guided_scores_apart_and_its_trials_can_be_repeated(tiny, features, capsys):
    tiny("--out run --steps 20 --save-every 2 --lr 2e-2")
    command = f"evaluate run --count 10 --sample-steps 2 {features}"
    succeed(f"{command} --search")
    assert "The lowest distance is with" in capsys.readouterr().out
    result = scores("run/evaluation")
    plain, guided = result["trials"][:4], result["trials"][4:]
    assert len({trial["frechet"] for trial in result["trials"]}) == 7
    assert (result["frechet"], result["autoguidance"]) == (min(trial["frechet"] for trial in plain), 1)
    assert result["best_guided"] == min(guided, key=lambda trial: trial["frechet"])
    for trial in (plain[0], plain[2], guided[1]):
        length = f"--ema-length {trial['ema_length']}" if trial["ema_length"] else ""
        succeed(f"{command} {length} --autoguidance {trial['autoguidance']} --out again --overwrite")
        assert scores("again")["frechet"] == pytest.approx(trial["frechet"], rel=1e-5)


def test_a_search_needs_a_guide_only_if_guidance_is_asked_for(tiny, features, refused):
    tiny("--out run --steps 4")
    command = f"evaluate run --count 4 --sample-steps 2 --search {features}"
    assert "no earlier milestone" in refused(f"{command} --autoguidance 2")
    succeed(command)
    assert [trial["autoguidance"] for trial in scores("run/evaluation")["trials"]] == [1] * 4


def test_reference_features_are_cached(features, pictures, monkeypatch):
    counts, of = [], Extractor.of
    monkeypatch.setattr(Extractor, "of", lambda self, batches, count: counts.append(count) or of(self, batches, count))
    for _ in range(2):
        succeed(
            f"evaluate {pictures} --reference {pictures} --count 4 --reference-count 9 --cache-dir cache {features}"
        )
    assert counts == [4, 9, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{pictures} {features}", "give --reference"),
        ("{pictures} --reference {pictures} --search {features}", "--search does not apply"),
        ("{pictures} --reference {pictures} --sampler heun {features}", "--sampler does not apply"),
        ("nowhere {features}", "does not exist"),
        ("{pictures} --reference {pictures}", "offline"),
        ("{pictures}/odd/1.png --reference {pictures} {features}", "at least 4"),
    ],
)
def test_mistakes(refused, features, pictures, arguments, message):
    assert message in refused(f"evaluate {arguments.format(pictures=pictures, features=features)}")
