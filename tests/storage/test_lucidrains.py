"""With the real denoising-diffusion-pytorch."""

import pytest
import torch
from denoising_diffusion_pytorch import GaussianDiffusion, Unet
from denoising_diffusion_pytorch import Trainer as TheirTrainer
from torch.utils.data import DataLoader

from ddpm_trainer import Trainer
from tests.helpers import assert_identical, assert_same_run, checkpoint, column, names, pixels, write_pictures

IMAGES = torch.rand(12, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def diffusion(**options):
    torch.manual_seed(0)
    unet = Unet(dim=8, dim_mults=(1, 2), attn_dim_head=4, attn_heads=1)
    unet.init_conv.bias.requires_grad_(options.pop("all_trainable", True))
    return GaussianDiffusion(unet, image_size=8, timesteps=20, sampling_timesteps=2)


def test_their_module_trains_samples_and_resumes_unchanged():
    for out, stop in (("whole", 4), ("broken", 1), ("broken", 4)):
        Trainer(
            diffusion(), DataLoader(IMAGES, 4, shuffle=True), out=out, steps=4, stop_at_step=stop, num_samples=4
        ).train()
    assert_same_run("whole", "broken")
    assert pixels("whole/sample-1.png").shape == (22, 22, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("all_trainable", [True, False])
def test_their_checkpoint_goes_on_here(all_trainable):
    options = {"train_lr": 3e-4, "train_num_steps": 3, "save_and_sample_every": 3, "num_samples": 1}
    data = str(write_pictures("data", 100))
    TheirTrainer(
        diffusion(all_trainable=all_trainable), data, results_folder="run", calculate_fid=False, **options
    ).train()
    theirs = checkpoint("run")

    trainer = Trainer(diffusion(all_trainable=all_trainable), DataLoader(IMAGES, 4), out="run", steps=5, keep=1)
    assert trainer.step == 3
    assert_identical(dict(trainer.model.state_dict()), dict(theirs["model"]))
    assert_identical(list(trainer.optimizer.state.values()), list(theirs["opt"]["state"].values()))
    with trainer.ema_weights():
        assert torch.equal(trainer.model.model.init_conv.weight, theirs["ema"]["ema_model.model.init_conv.weight"])

    trainer.train()
    assert column("run", "step") == [4, 5] and column("run", "lr") == [3e-4] * 2
    assert names("run", "*.pt") == ["model-1.pt", "model-2.pt"] and checkpoint("run")["opt"]["state"][0]["step"] == 5
