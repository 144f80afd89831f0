from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks import prompt_following
from tests.benchmarks.output import numbers
from tests.helpers import checkpoint, names


def test_the_score_counts_the_colours_that_match_their_prompts(monkeypatch):
    images = prompt_following.write_pictures(Path("shapes")) / 2 + 0.5
    captions = [Path(f"shapes/{index}.txt").read_text() for index in range(len(images))]

    def score_of(draw):
        model = SimpleNamespace(sample=lambda count, prompt, **_: draw(prompt)[:count])
        monkeypatch.setattr(prompt_following, "load", lambda _: model)
        return prompt_following.score(Path("unread"), per_prompt=50)

    def pictures_of(prompt):
        return images[[caption == prompt for caption in captions]]

    assert score_of(pictures_of) == "400 of 400 (100.0%)"
    assert score_of(lambda _: pictures_of("a red circle")) == "100 of 400 (25.0%)"
    assert score_of(lambda _: torch.full_like(images, 0.5)) == "0 of 400 (0.0%)"


def test_it_trains_the_text_encoder_too_and_scores_both_models(monkeypatch, capsys):
    monkeypatch.setattr(prompt_following, "_PIPELINE_WIDTH", 8)
    monkeypatch.setattr(prompt_following, "_PICTURES", 16)
    monkeypatch.setattr(prompt_following, "_SAMPLES_IN_THE_GRID", 4)
    monkeypatch.setattr(prompt_following, "_SHAPES", ("square",))
    prompt_following.main(["--steps", "2", "--autoencoder-steps", "2", "--per-prompt", "1"])
    assert numbers(r"before \d+ of #.*, after \d+ of #", capsys.readouterr().out) == [[4, 4]]
    assert names("results/shapes", "*.png") == ["sample-1.png"]
    saved = checkpoint("results/shapes")
    assert saved["step"] == 2 and any("text_encoder" in name for name in saved["model"])
