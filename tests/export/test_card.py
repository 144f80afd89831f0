import contextlib
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants

from ddpm_trainer import load
from ddpm_trainer.config.export import CardOptions
from ddpm_trainer.export.card import Card, CopyNote, write_card
from ddpm_trainer.storage.summary import summarise
from tests.data.layouts import write
from tests.helpers import column, names, pixels, succeed, write_pictures
from tests.pretrained import pipelines


def card(folder="exported"):
    return Path(folder, "README.md").read_text()


def run_snippet(folder="exported"):
    variables = {}
    with contextlib.chdir(folder):
        exec(re.search(r"(`{3,})python\n(.*?)\n\1\n", card("."), re.DOTALL)[2], variables)
    return variables


def test_it_has_the_data_the_steps_and_only_the_scores_and_pictures_of_these_weights(tiny, features, tmp_path):
    other = write_pictures("other", 4, first=10)
    tiny(f"--out kittens --steps 4 --save-every 2 --num-samples 4 --sample-steps 2 --val-data {other}")
    succeed(f"evaluate kittens --count 4 {features}")
    succeed("export kittens --out exported --title Cats --license cc-by-4.0 --credit 'The photographs are mine.'")
    held_out = f"| Held-out loss | {column('kittens', 'val/loss')[-1]:.4g} |"
    facts = [
        "# Cats",
        "10 images from a local data set",
        "| Steps | 4 of 4",
        held_out,
        "| Frechet",
        "photographs are mine",
    ]
    assert [fact for fact in facts if fact not in card()] == [] and str(tmp_path.parent) not in card()
    assert ModelCard(card()).data.license == "cc-by-4.0"
    succeed("sample kittens --count 1 --out drawn")
    assert (pixels("exported/samples.png")[2:10, 2:10] == pixels("drawn/sample-000000.png")).all()
    assert torch.equal(run_snippet()["images"], load("kittens").sample(16))

    succeed("export kittens/model-1.pt --out earlier")
    assert (
        "| Steps | 2 of 4" in card("earlier") and "Frechet" not in card("earlier") and held_out not in card("earlier")
    )
    succeed("export kittens --weights live --sample-steps 3 --out live")
    assert "have not been scored" in card("live") and load("live").spec.sampling.sample_steps == 3
    assert (pixels("live/samples.png") != pixels("exported/samples.png")).any()


def test_a_users_text_in_a_card_is_neither_html_nor_markdown():
    write("a.png b.png", {"metadata.csv": "file,label\na.png,<script>x\nb.png,![a|b](c)```\n"})
    succeed("train --recipe tiny --data data --class-conditional --steps 1 --num-samples 0 --out run")
    succeed("export run --out exported --no-pictures --title '<b>\nbase_model: y' --sample-steps 1")
    _, _, before, _, after = re.split(r"(?m)^(?:---|````(?:python)?)$", card())
    assert "&lt;script&gt;" in after and r"!\[a\|b\](c)" in before and "<" not in before + after
    assert ModelCard(card()).data.base_model is None and len(run_snippet()["images"]) == 16
    assert names("exported") == ["README.md", "model.safetensors"]


def test_a_lora_card_names_its_base_and_its_snippet_runs(pictures):
    base = pipelines.unconditional("stock")
    succeed(f"train --data {pictures} --from {base} --lora-rank 2 --steps 1 --num-samples 0 --sample-steps 2 --out run")
    succeed("export run --format lora --out exported")
    assert "fine-tuned from stock" in card() and "samples.png" in names("exported")
    shutil.move("stock", "exported")
    assert run_snippet()["image"].size == (8, 8)

    shutil.move("exported/stock", ".")
    for kind in ("diffusers", "safetensors"):
        succeed(f"export run --format {kind} --out {kind} --no-pictures")
    told = ["with a domain guidance of 1.5" in card(folder) for folder in ("exported", "diffusers", "safetensors")]
    assert told == [True, True, False] and load("safetensors").spec.sampling.domain_guidance == 1.5


def test_an_export_loads_by_its_name_on_the_hub(tiny, refused, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    repository, commit = Path("hub/models--someone--cats"), "a" * 40
    tiny("--out run --steps 1 --sample-steps 2")
    succeed(f"export run --no-pictures --out {repository}/snapshots/{commit}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for name in ("someone/cats", f"someone/cats@{commit}"):
        assert torch.equal(load(name).sample(2), load("run").sample(2))
    assert "Cannot load someone/dogs" in refused("sample someone/dogs --out drawn")


@pytest.mark.parametrize(
    ("typed", "identifier"), [("MIT", "mit"), (" CC BY-NC 4.0", "cc-by-nc-4.0"), ("Apache_2.0", "apache-2.0")]
)
def test_a_licence_becomes_the_hubs_identifier(typed, identifier):
    assert CardOptions(license=typed).license == identifier


def test_a_licence_that_would_stop_an_upload_is_refused_at_once(refused):
    assert "Did you mean cc0-1.0?" in refused("export run --license cc0-1 --out exported")
    assert "Bad --license" in refused("export run --license 'mit\nbase_model: y' --out exported")


@pytest.mark.parametrize("data", ["hf:{folder}/secret", "hf:secret", "hf:home/secret", "hf:someone/cats@abc"])
def test_only_a_data_set_on_the_hub_is_named(tiny, tmp_path, data):
    Path("home/secret").mkdir(parents=True)
    tiny("--out run --steps 1")
    training = summarise(Path("run/model-1.pt"))
    training = replace(training, settings=training.settings | {"data": data.format(folder=tmp_path)})
    write_card(Card(CardOptions(), "", training, CopyNote()), load("run").spec, "safetensors", "", Path())
    assert "secret" not in card(".")
    assert ModelCard(card(".")).data.datasets == (["someone/cats"] if "cats" in data else None)


def test_slow_sampling_shows_its_progress(tiny, capsys, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.core.console._SECONDS_BETWEEN_LINES", -1)
    tiny("--out run --steps 1 --sample-steps 1")
    succeed("export run --out once --no-pictures")
    succeed("export once --out twice --pictures")
    assert re.search(r"(?s)checking for copies 1/\d+, .* left.*sampling 25/25", capsys.readouterr().out)


def test_a_sampler_is_refused_for_a_format_without_ours(refused):
    assert "--sampler does not apply" in refused("export run --format diffusers --sampler heun --out exported")
