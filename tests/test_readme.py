import os
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

from benchmarks.fid_agreement import write_random_weights
from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.config.formulas import ScalingOptions
from ddpm_trainer.config.section import flag
from scripts.write_reference import PAGE, RECIPES_PAGE, recipes_page, reference
from tests.helpers import ROOT, noise_picture, succeed, trainer_for, write_pictures
from tests.manual import blocks_of, follow
from tests.pretrained import flow_pipelines, pipelines

BENCHMARKS_PAGE = ROOT / "benchmarks/README.md"
PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "samples/README.md")),
    BENCHMARKS_PAGE,
    *sorted((ROOT / "docs").glob("*.md")),
]


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """What the pages take a reader to have, and tiny stand-ins for the models that they name."""
    folder = tmp_path_factory.mktemp("reader")
    for name in ("photos", "rex", "sketches", "boots"):
        write_pictures(folder / name, 8)
    for name in ("picture.png", "small.jpg", "old.png", "cat.jpg"):
        noise_picture(0).save(folder / name)
    Image.fromarray(np.eye(8, dtype=bool)).save(folder / "hole.png")
    write_pictures(folder / "scans/train", 8)
    write_pictures(folder / "scans/test", 4, first=8)
    for path in list(folder.glob("scans/*/*/*.png")):
        shutil.copy(folder / "hole.png", path.with_stem(f"{path.stem}_mask"))
    for name in ("bands", "surface", "sprites"):
        (folder / name).mkdir()
    noise_picture(0, (48, 48)).save(folder / "surface/grass.png")
    for number in range(8):
        noise_picture(number).quantize(4).save(folder / f"sprites/{number}.png")
    np.save(folder / "bands/tiles.npy", np.random.default_rng(0).random((4, 8, 8, 6)))
    shutil.copytree(ROOT / "samples", folder / "samples")
    job = "--recipe tiny --steps 1 --num-samples 1 --held-out 0.25"
    succeed(f"train --data {folder}/photos {job} --out {folder}/results/photos")
    succeed(f"sample {folder}/results/photos --count 4 --out {folder}/drawn")
    write_random_weights(inception := tmp_path_factory.mktemp("inception") / "inception.pth")
    text = str(pipelines.text_to_image(tmp_path_factory.mktemp("text")))
    classes = write_pictures(tmp_path_factory.mktemp("classes"), 10)
    for number, path in enumerate(list(classes.glob("*/*.png"))):
        os.renames(path, classes / str(number) / "a.png")
    return folder, {
        "BASE": text,
        "network.py:MyNetwork": f"{ROOT}/tests/api/networks.py:Small",
        "inception.pth": str(inception),
        "stabilityai/sd-vae-ft-mse": f"{text}/vae",
        "black-forest-labs/FLUX.2-klein-base-4B": str(flow_pipelines.z_image(tmp_path_factory.mktemp("flow"))),
        "google/ddpm-cifar10-32": str(pipelines.unconditional(tmp_path_factory.mktemp("plain"))),
        "/usr/share/datasets/fashion-mnist": str(classes),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_and_code_run_from_top_to_bottom(page, readers_folder, features, monkeypatch):
    folder, stand_ins = readers_folder
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    if re.search(r"train(\.py)? --data photos(?!.*--out)", page.read_text()):  # the page makes that run itself
        shutil.rmtree("results")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    follow(page, stand_ins, features)


def test_the_reference_is_what_the_settings_say():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run: python scripts/write_reference.py"


def test_the_table_of_recipes_is_what_their_files_say():
    assert RECIPES_PAGE.read_text(encoding="utf-8") == recipes_page(), "run: python scripts/write_reference.py"


def test_every_flag_that_a_page_gives_as_code_exists():
    known = {flag(key) for name in COMMANDS for key in COMMANDS[name].fields()} | {"--help", "--help-all"}
    for page in set(PAGES) - {BENCHMARKS_PAGE}:  # which names the benchmarks' flags
        named = re.findall(r"`(--[a-z][a-z0-9-]*[a-z0-9])[` ]", page.read_text())
        assert [name for name in named if name.replace("--no-", "--") not in known] == [], page


@pytest.mark.parametrize("text", [text for page in PAGES for language, text in blocks_of(page) if language == "toml"])
def test_each_config_resolves_to_what_it_says(text):
    Path("mine.toml").write_text(text)
    config = tomllib.loads(text)
    flags = {"data": str(write_pictures("photos", 4))}
    if "train_text_encoder" in config:
        flags |= {"from_": str(pipelines.text_to_image("base")), "instance_prompt": "a dog"}
    resolved = trainer_for(config="mine.toml", dry_run=True, **flags)._run.config
    stored = resolved.stored()
    said_outright = config.keys() - {"recipe", "data", "epochs", "phases", *ScalingOptions.model_fields}
    assert said_outright and all(stored[key] == config[key] for key in said_outright)
    # Four photographs are one batch, so an epoch is a step.
    lengths = [phase.get("steps") or phase["epochs"] for phase in config.get("phases", [config])]
    assert [phase.steps for phase in resolved.schedule.phases] == lengths


@pytest.mark.parametrize("page", ["docs/code.md", "CONTRIBUTING.md"])
def test_the_pages_on_the_code_name_files_that_exist(page):
    paths = set(re.findall(r"`((?:\w+/)+\w*(?:\.py)?)`", (ROOT / page).read_text())) - {"train/"}  # of a data set
    assert paths
    assert [path for path in paths if not (ROOT / "ddpm_trainer" / path).exists() and not (ROOT / path).exists()] == []


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            heading = f"# {anchor.replace('-', ' ')}\n"
            if not target.exists() or (anchor and heading not in target.read_text().lower().replace("-", " ")):
                broken.append((page.name, name, anchor))
    assert broken == []
