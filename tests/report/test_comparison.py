import json
import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT, finish, launch, succeed, write_pictures
from tests.report.test_report import browser  # noqa: F401

HOSTILE = "<img src=x onerror=alert(1)>"


def row(text, name):
    return re.findall(r"\[\d\]", re.findall(f"^{name}  .*", text, re.MULTILINE)[-1])


def test_several_runs_score_as_each_does_alone_and_unlike_figures_are_marked(tiny, pictures, features, capsys, refused):
    tiny("--out runs/a --steps 2")
    tiny("--out runs/b --steps 2 --lr 0.05")
    network = f"--network {ROOT}/tests/api/networks.py:Small"
    succeed(f"train --data {pictures} {network} --objective edm --out runs/c --steps 2 --num-samples 0")
    Path("runs/notes").mkdir()
    flags = f"--count 6 --sample-steps 1 {features}"
    assert "FILE.py:Small" in refused(f"evaluate runs/a runs/c {flags}") and not Path("runs/a/evaluation").exists()
    assert "does not exist" in refused(f"evaluate runs/a runs/d {flags}")

    succeed(f"evaluate runs/a runs/b runs/c runs/notes {network} {flags}")
    printed = capsys.readouterr().out
    assert row(printed, "frechet") == [] and row(printed, "loss") == ["[1]", "[1]", "[2]"]
    assert "Not comparable: loss. The runs differ in --objective" in printed
    assert Path("results/evaluation/comparison.html").read_text().count("<img") == 3
    succeed(f"evaluate runs/b {flags} --out alone")
    assert Path("alone/scores.json").read_text() == Path("runs/b/evaluation/scores.json").read_text()

    def marks_after(command):
        succeed(command)
        succeed("info runs/a runs/b runs/c")
        printed = capsys.readouterr().out
        return row(printed, "frechet"), re.findall(r"frechet.*differ in (.*?)\.", printed)

    copied = shutil.copytree(features.split()[1], "the-same-weights")
    assert marks_after(f"evaluate runs/b {flags} --features {copied} --sampler heun") == ([], [])
    unlike = ["[1]", "[2]", "[1]"]
    assert marks_after(f"evaluate runs/b {flags} --count 8 --reference-count 6") == (unlike, ["the number of samples"])
    other = write_pictures("other", 6, first=20)
    assert marks_after(f"evaluate runs/b {flags} --reference {other}") == (unlike, ["the real images"])


def test_checkpoints_and_images_get_folders_of_their_own_and_nothing_is_replaced(tiny, pictures, features, refused):
    tiny("--out run --steps 2 --save-every 1")
    command = f"evaluate run/model-1.pt run/model-2.pt {pictures} --reference {pictures} --count 4 {features}"
    succeed(f"{command} --sample-steps 1")
    found = [json.loads(path.read_text()) for path in sorted(Path("results/evaluation").glob("*/scores.json"))]
    assert [each.get("step") for each in found] == [1, 2, None] and len({each["reference_id"] for each in found}) == 1
    assert "--overwrite" in refused(f"{command} --out results/evaluation")


@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser_runs_stand_side_by_side_each_in_one_colour_and_names_stay_text(browser, tiny, width):  # noqa: F811
    tiny(f"--out '{HOSTILE}' --steps 2 --num-samples 1 --sample-steps 1")
    tiny("--out b --steps 2 --num-samples 1 --sample-steps 1 --held-out 0.3")
    succeed(f"info '{HOSTILE}' b --html page.html")
    page = browser.new_page(viewport={"width": width, "height": 700}, is_mobile=width < 600, offline=True)
    page.goto(Path("page.html").resolve().as_uri())
    first, second = (image.bounding_box() for image in page.locator("img").all())
    assert (first["y"] == second["y"]) == (width > 600) and page.locator("figcaption").first.inner_text() == HOSTILE
    assert page.evaluate("document.documentElement.scrollWidth") == width
    of_b = page.locator("figcaption b").nth(1).get_attribute("style").removeprefix("color:")
    assert page.locator("[aria-label='held-out loss'] polyline").get_attribute("stroke") == of_b
    assert "the training images" in page.inner_text(".warning")


def test_two_processes_share_the_samples_and_find_what_one_does(tiny, features):
    tiny("--out a --steps 1 --class-conditional --held-out 0.4")
    tiny("--out b --steps 2")
    command = f"evaluate a b --count 40 --sample-steps 1 {features}"  # three batches, of which the last is short
    succeed(f"{command} --out one")
    finish(launch(f"-m ddpm_trainer {command} --out two", processes=2))
    for name in ("1-a/scores.json", "1-a/copies.csv", "2-b/scores.json", "comparison.html"):
        assert Path("one", name).read_bytes() == Path("two", name).read_bytes()
