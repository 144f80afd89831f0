import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ddpm_trainer.config.toml import FORMAT_VERSION
from ddpm_trainer.storage.checkpoints import read_checkpoint
from ddpm_trainer.storage.exports import read_export_settings
from ddpm_trainer.storage.migrate import migrate_checkpoint, read_any_config, read_run_config
from tests.helpers import ROOT, checkpoint, succeed, write_pictures

RELEASE_1, RELEASE_2 = (ROOT / f"tests/fixtures/release-{number}" for number in (1, 2))
CAPTIONS = ["sks, square", "sks, wide c", "sks, wide b", "sks, tall"]


def settings_in(run):
    saved, config = run / "model-1.pt", run / "config.toml"
    of_config = [read_run_config(config), read_any_config(config)]
    return [read_checkpoint(saved)["settings"], read_checkpoint(saved, shapes_only=True)["settings"], *of_config]


@pytest.mark.parametrize(
    ("run", "reading"),
    [
        (RELEASE_1 / "runs/classes", ["all", True, None]),
        (RELEASE_1 / "runs/own-module", [None, None, None]),
        (RELEASE_2 / "runs/mixture", ["auto", True, None]),
    ],
)
def test_every_way_of_reading_a_run_gives_its_reader_as_settings(run, reading):
    for settings in settings_in(run):
        assert [settings.get(key) for key in ("use_images", "splits_by_file", "reader_version")] == reading


def test_the_prompts_of_an_old_run_or_export_count_as_captions():
    exported = read_export_settings(RELEASE_2 / "export-sdxl/model.safetensors")
    for settings in [*settings_in(RELEASE_2 / "runs/sdxl"), exported]:
        assert settings["preview_captions"] == CAPTIONS and "preview_prompts" not in settings


def test_an_old_config_does_not_carry_its_captions_to_other_data():
    shutil.copytree(RELEASE_2, ".", dirs_exist_ok=True)
    write_pictures("other", 2)
    succeed("train --config runs/sdxl/config.toml --data other --out new --steps 1 --num-samples 0")
    settings = checkpoint("new")["settings"]
    assert settings["preview_captions"] == ["sks"] and "preview_prompts" not in settings


def test_a_users_config_and_another_trainers_checkpoint_stay_as_they_are():
    Path("mine.toml").write_text('preview-prompts = ["a cat"]')
    assert read_any_config(Path("mine.toml")) == {"preview_prompts": ["a cat"]}
    assert read_run_config(Path("mine.toml")) is None
    assert migrate_checkpoint({"step": 3, "version": "2.1"}, Path()) == {"step": 3, "version": "2.1"}


def test_health_comes_from_the_skips_only_where_none_was_stored():
    old = {"format_version": 1, "settings": {}, "run": {"streak": 2}}
    migrated = migrate_checkpoint(old, Path())
    assert migrated["health"] == {"high_streak": 2, "exploded_streak": 2}
    assert migrated["format_version"] == FORMAT_VERSION
    assert migrate_checkpoint(old | {"health": {"count": 5}}, Path())["health"] == {"count": 5}


def test_it_needs_no_torch():
    program = "import sys, ddpm_trainer.storage.migrate; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
