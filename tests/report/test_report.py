import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from ddpm_trainer.report.curves import Curves, overfitting_warning, read_curves
from ddpm_trainer.report.history import read_grids
from ddpm_trainer.report.page import write_report
from ddpm_trainer.storage.layout import RunFolder, write_grid
from tests.helpers import noise_picture, pixels, rows, succeed, write_pictures

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\">"


def folder_with(steps, held_out=lambda step: 1 / step, every=2):
    Path("run").mkdir()
    with Path("run/metrics.jsonl").open("w") as log:
        for step in range(1, steps + 1):
            row = {"step": step, "loss": None if step == 3 else 1 / step, "lr": 0.1, HOSTILE: -step, "grad_norm": 0.0}
            log.write(json.dumps(row | ({"val/loss": held_out(step)} if step % every == 0 else {})) + "\n")
        log.write('{"step": 9, "val/lo')
    return RunFolder(Path("run"))


def test_a_short_log_is_read_whole_and_a_long_one_stays_small():
    short = read_curves(folder_with(9).log)
    assert [row["step"] for row in short.training] == list(range(1, 10))
    shutil.rmtree("run")
    folder = folder_with(100_000, every=5000)
    for number in range(1, 101):
        noise_picture(number, (32, 32)).save(folder.grid(number))
    assert write_report(folder, {}, 100_000) is None
    assert len(read_curves(folder.log).validation) == 20 and folder.report.stat().st_size < 150_000


def test_every_text_is_escaped_and_a_name_that_is_not_utf8_is_written():
    folder = folder_with(4)
    folder.scores.parent.mkdir(exist_ok=True)
    folder.scores.write_text(json.dumps({HOSTILE: HOSTILE}))
    write_report(folder, {HOSTILE: HOSTILE, "data": "caf\udce9"}, 4)
    page = folder.report.read_text()
    assert "<img" not in page and page.count("&lt;img") == 6 and "caf?" in page


def test_a_held_out_loss_that_turns_up_is_warned_of():
    folder = folder_with(8, held_out=lambda step: 1 + abs(step - 4))
    assert "from 1 at step 4 to 5" in write_report(folder, {}, 8)
    assert "has turned up" in folder.report.read_text()


@pytest.mark.parametrize(("rate", "loss", "warned"), [(1.0, 1.5, False), (1.0, 2.5, True), (0.01, 1.5, True)])
def test_a_rate_that_goes_back_up_is_not_taken_for_memorising(rate, loss, warned):
    milestones = [(1, 1.0, 2.0), (2, 0.01, 1.0), (3, rate, loss)]
    validation = [dict(zip(("step", "lr", "val/loss"), each, strict=True)) for each in milestones]
    assert bool(overfitting_warning(Curves([], validation))) == warned


@pytest.mark.parametrize(("critic", "loss", "warned"), [(False, 1.03, True), (True, 1.03, False), (True, 1.06, True)])
def test_the_small_rise_that_a_critic_brings_is_not_taken_for_memorising(critic, loss, warned):
    terms = {"feature_loss": 0.2, "critic_loss": 1.2} if critic else {}
    validation = [{"step": 1, "val/loss": 1.0, **terms}, {"step": 2, "val/loss": loss, **terms}]
    assert bool(overfitting_warning(Curves([], validation))) == warned


@pytest.mark.parametrize(("later_loss", "cause"), [(0.5, "memorising"), (1.01, "memorising"), (1.5, "learning rate")])
def test_a_spike_in_the_training_loss_is_not_taken_for_memorising(later_loss, cause):
    losses = [9, 5, 2, 1, *[later_loss] * 4]
    training = [{"step": step, "loss": loss} for step, loss in enumerate(losses, start=1)]
    validation = [{"step": 4, "val/loss": 1.0}, {"step": 8, "val/loss": 1.2}]
    assert cause in overfitting_warning(Curves(training, validation))


def test_the_losses_by_noise_level_average_to_the_held_out_loss(tiny):
    tiny(f"--out run --steps 30 --val-data {write_pictures('other', 40, first=10)}")
    row = rows("run")[-1]
    slices = [row[f"val/loss_by_noise/{number}"] for number in range(1, 9)]
    assert fmean(slices) == pytest.approx(row["val/loss"], rel=1e-4) and len(set(slices)) == 8
    assert "from most noise to least" in Path("run/report.html").read_text()


def test_the_animation_has_every_grid_and_preview_in_the_order_of_their_steps(tiny, refused):
    tiny("--out run --steps 4 --save-every 2 --sample-every 3 --num-samples 4 --keep 1")
    assert [grid.title for grid in read_grids(RunFolder(Path("run")), 9)] == ["step 2", "step 3", "step 4"]
    succeed("info run --gif training.gif")
    with Image.open("training.gif") as animation:
        assert animation.n_frames == 3
    assert "ends in .gif" in refused("info run --gif training.mp4")


def test_the_real_images_are_the_training_images_with_a_row_for_each_class(tiny, pictures):
    tiny("--out run --steps 1 --num-samples 4 --class-conditional")
    grid = pixels("run/.real-images.png")
    for top, name in ((2, "even"), (12, "odd")):
        shown = {grid[top : top + 8, left : left + 8].tobytes() for left in (2, 12)}
        assert len(shown) == 2 and shown <= {pixels(path).tobytes() for path in (pictures / name).iterdir()}


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser_the_slider_names_steps_the_page_fits_and_text_stays_text(browser, width):
    folder = folder_with(4)
    for number in (1, 2, 3):
        write_grid(noise_picture(number), folder.grid(number), step=1000 * number)
    noise_picture(0).save(folder.real_images)
    write_report(folder, {"instance_prompt": HOSTILE, "loss_network_fingerprint": "f" * 64}, 4)
    page = browser.new_page(viewport={"width": width, "height": 700}, is_mobile=width < 600, offline=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(folder.report.resolve().as_uri())

    assert page.inner_text("output") == "step 3,000"
    page.press("input", "Home")
    assert page.locator(".frame:visible").all_inner_texts() == ["Samples at step 1,000 (sample-1.png)"]
    page.click("button")
    expect(page.locator("output")).to_have_text("step 3,000")

    samples, real = (page.locator(name).bounding_box() for name in (".frame:visible img", "#real img"))
    assert (samples["y"] == real["y"]) == (width > 600) and samples["width"] == real["width"] > 300
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].map(each => each.naturalWidth)") == [8] * 4
    assert page.inner_text("body").count(HOSTILE) == 2 and page.title() == "run" and not errors
