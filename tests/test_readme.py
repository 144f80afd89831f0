import re
import tomllib
from pathlib import Path

import pytest

from tests.helpers import ROOT, names, trainer_for, write_pictures
from tests.pretrained import pipelines

PAGES = [ROOT / "README.md", ROOT / "samples/README.md", *(ROOT / "docs").glob("*.md")]


def blocks(language, pages):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_the_example_runs():
    (example,) = blocks("python", PAGES[:1])
    exec(example)
    assert {"model-1.pt", "sample-1.png"} <= set(names("results/mine"))


@pytest.mark.parametrize("text", blocks("toml", PAGES))
def test_each_config_resolves_to_what_it_says(text):
    Path("mine.toml").write_text(text)
    config = tomllib.loads(text)
    flags = {"data": str(write_pictures("photos", 4))}
    if "train_text_encoder" in config:
        flags |= {"from_": str(pipelines.text_to_image("base")), "instance_prompt": "a dog"}
    resolved = trainer_for(config="mine.toml", dry_run=True, **flags)._run.config
    stored = resolved.to_flat()
    said_outright = config.keys() - {"recipe", "data", "epochs", "phases"}
    assert said_outright and all(stored[key] == config[key] for key in said_outright)
    # Four photographs are one batch, so an epoch is a step.
    lengths = [phase.get("steps") or phase["epochs"] for phase in config.get("phases", [config])]
    assert [phase.steps for phase in resolved.schedule.phases] == lengths


def test_the_map_of_the_code_names_files_that_exist():
    paths = re.findall(r"`((?:\w+/)+\w*(?:\.py)?)`", (ROOT / "docs/code.md").read_text())
    assert paths
    assert [path for path in paths if not (ROOT / "ddpm_trainer" / path).exists() and not (ROOT / path).exists()] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower().replace("-", " ")
