"""A setting that is not stored would silently go back to its default on resume."""

import dataclasses
from pathlib import Path

from ddpm_trainer.config.data import SourceSpec
from ddpm_trainer.config.given import TRAIN_SECTIONS
from ddpm_trainer.config.perceptual import PerceptualOptions
from ddpm_trainer.config.section import TRANSIENT, fields_of
from tests.helpers import trainer_for
from tests.pretrained.pipelines import text_to_image

STORED_IN_ANOTHER_FORM = {"epochs", "minutes", "warmup_epochs"}  # as steps
ONLY_FOR_A_USERS_OPTIMIZER = {"own_optimizer", "own_scheduler"}
CHECKED_WITH_A_LOSS_NETWORK = PerceptualOptions.model_fields.keys() - {"aligned"}  # in test_perceptual.py


def test_every_setting_that_outlives_a_launch_is_stored_by_some_run(pictures, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.training.calibration._MOST_SECONDS", 0.01)
    Path("phases.toml").write_text("[[phases]]\nsteps = 1\n")
    base = text_to_image(Path("base"))
    small = {"data": str(pictures), "batch_size": 2, "num_samples": 0, "stop_at_step": 1}
    text = {"instance_prompt": "a", "class_data": str(pictures), "class_prompt": "b", "preview_prompts": "c"}
    launches = [
        {"minutes": 0.01, "epoch_length": 2, "group_lr": "model=1", "keep": 1, "threads": 1, "wandb": ""},
        {"config": "phases.toml", "objective": "edm"},
        {"steps": 1, "network": "ddpm-unet", "widths": "8", "objective": "ddpm", "val_data": str(pictures)},
        {"steps": 1, "from_": str(base), "lora_rank": 1, "lora_targets": "to_q", **text},
    ]
    stored = {field.name for field in dataclasses.fields(SourceSpec)}  # which is stored field by field
    for number, flags in enumerate(launches):
        stored |= trainer_for(out=f"run-{number}", **small, **flags)._run.config.to_flat().keys()
    lasting = {key for key, field in fields_of(TRAIN_SECTIONS).items() if TRANSIENT not in field.metadata}
    assert lasting - stored == STORED_IN_ANOTHER_FORM | ONLY_FOR_A_USERS_OPTIMIZER | CHECKED_WITH_A_LOSS_NETWORK
