"""A setting that is not stored would silently go back to its default on resume."""

from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.config.given import TRAIN_SECTIONS
from ddpm_trainer.config.objectives import PerceptualOptions
from ddpm_trainer.config.section import TRANSIENT, fields_of
from tests.helpers import pixels, trainer_for, write_pictures
from tests.pretrained.pipelines import single_file, text_to_image

STORED_IN_ANOTHER_FORM = {"epochs", "minutes", "warmup_epochs"}  # as steps
ONLY_FOR_A_PROGRAM = {"own_optimizer", "own_scheduler", "own_network"}
ONLY_FROM_A_HUB = {"vae_revision"}
CHECKED_WITH_A_LOSS_NETWORK = {
    key for key in PerceptualOptions.model_fields if not key.endswith("_loss")
}  # in test_perceptual.py


def test_every_setting_that_outlives_a_launch_is_stored_by_some_run(pictures, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.training.calibration._MOST_SECONDS", 0.01)
    Path("phases.toml").write_text("[[phases]]\nsteps = 1\n")
    base = text_to_image(Path("base"))
    small = {"data": str(pictures), "batch_size": 2, "num_samples": 0, "stop_at_step": 1}
    text = {"instance_prompt": "a", "class_data": str(pictures), "class_prompt": "b", "preview_prompts": "c"}
    habits = {"trigger_word": "a", "folder_repeats": True}
    inputs = str(write_pictures("inputs", 10))
    for path in Path(inputs).glob("*/*.png"):  # in 16 bits, so that they have a range of values to store
        Image.fromarray((200 * pixels(path)[..., 0]).astype("uint16")).save(path)
    pairs = {"condition_data": inputs, "val_data": str(pictures), "val_condition_data": inputs}
    for path in write_pictures("masks", 10).glob("*/*.png"):
        Image.new("1", (8, 8)).save(path)
    further = {"more_condition_data": "masks", "with_masks": True, "mask_data": "masks"}
    single_file(base, "sd_1", "base.safetensors")
    adapter = {"lora_down.weight": torch.ones(1, 4, 3, 3), "lora_up.weight": torch.ones(16, 1, 1, 1)}
    save_file({f"lora_unet_conv_in.{name}": tensor for name, tensor in adapter.items()}, "lora.safetensors")
    Path("project/img/1_a").mkdir(parents=True)
    Image.new("RGBA", (16, 16), "#ff000080").save("project/img/1_a/a.png")
    launches = [
        {"steps": 1, "from_": str(base), "data": "project", "loss_mask": True},
        {"minutes": 0.01, "epoch_length": 2, "group_lr": "model=1", "keep": 1, "threads": 1, "wandb": ""},
        {"config": "phases.toml", "objective": "edm", "early_head": True, "augment": 0.1, "mixture_clusters": 2},
        {"steps": 1, "network": "ddpm-unet", "widths": "8", "objective": "ddpm", "val_data": str(pictures)},
        {"steps": 1, "from_": str(base), "lora_rank": 1, "lora_targets": "to_q", **text},
        {"steps": 1, "from_": "base.safetensors", "base_config": str(base), "from_lora": "lora.safetensors", **habits},
        {"steps": 1, "from_": str(base), "trigger_word": "a", "shuffle_tags": True, "lora_rank": 1},
        {"steps": 1, "mixture_clusters": 2, "head_start": True, "class_conditional": True},
        {"steps": 1, "mixture_clusters": 2, "mixture_steps": 2, "sampler": "ddim"},
        {"steps": 1, "recipe": "tiny", "vae": str(base), **pairs},
        {"steps": 1, "recipe": "tiny", "condition": "grayscale", "largest_side": 8},
        {"steps": 1, "recipe": "tiny", "data": inputs, "condition_data": str(pictures), **further},
    ]
    stored = set(SourceOptions.model_fields)  # which is stored field by field
    for number, flags in enumerate(launches):
        stored |= trainer_for(out=f"run-{number}", **small | flags)._run.config.stored().keys()
    lasting = {key for key, field in fields_of(TRAIN_SECTIONS).items() if TRANSIENT not in field.metadata}
    assert (
        lasting - stored == STORED_IN_ANOTHER_FORM | ONLY_FOR_A_PROGRAM | CHECKED_WITH_A_LOSS_NETWORK | ONLY_FROM_A_HUB
    )
