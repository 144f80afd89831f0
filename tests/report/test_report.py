import json
import os
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

from ddpm_trainer.report.curves import Curves, overfitting_warning, read_curves
from ddpm_trainer.report.page import write_report
from ddpm_trainer.storage.run_folder import RunFolder
from tests.helpers import noise_picture, rows, write_pictures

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


def test_the_losses_by_noise_level_average_to_the_held_out_loss(tiny):
    tiny(f"--out run --steps 30 --val-data {write_pictures('other', 40, first=10)}")
    row = rows("run")[-1]
    slices = [row[f"val/loss_by_noise/{number}"] for number in range(1, 9)]
    assert fmean(slices) == pytest.approx(row["val/loss"], rel=1e-4) and len(set(slices)) == 8
    assert "from most noise to least" in Path("run/report.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_the_slider_works_and_text_stays_text(tmp_path):
    folder = folder_with(4)
    for number in (1, 2, 3):
        noise_picture(number).save(folder.grid(number))
    write_report(folder, {"instance_prompt": HOSTILE}, 4)
    probe = """<script>onload = () => {
        const shown = () => [...grids].filter(each => each.offsetHeight).map(each => each.innerText.trim());
        const before = shown();
        slider.value = 0;
        slider.dispatchEvent(new Event("input"));
        const widths = [...document.images].map(each => each.naturalWidth);
        const quoted = document.body.innerText.split("onerror").length;
        document.body.innerText = [document.title, before, shown(), widths, quoted].join("|");
    }</script>"""
    folder.report.write_text(folder.report.read_text() + probe)
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    command = ["chromium", "--headless", *quiet.split(), "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    page = subprocess.run(
        [*command, "--dump-dom", folder.report.resolve().as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "run|sample-3.png|sample-1.png|8,8,8|3" in page.stdout
