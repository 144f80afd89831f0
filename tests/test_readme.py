import re
import tomllib

from ddpm_trainer.config.run import SECTIONS
from ddpm_trainer.config.section import check
from tests.helpers import ROOT, names

PAGES = [ROOT / "README.md", ROOT / "samples/README.md", *(ROOT / "docs").glob("*.md")]


def blocks(language, pages):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_the_example_runs():
    (example,) = blocks("python", PAGES[:1])
    exec(example)
    assert {"model-1.pt", "sample-1.png"} <= set(names("results/mine"))


def test_the_configs_are_valid():

    configs = [tomllib.loads(block) for block in blocks("toml", PAGES)]
    assert configs and all(check(config | {"recipe": None}, SECTIONS) for config in configs)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower().replace("-", " ")
