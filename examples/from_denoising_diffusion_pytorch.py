"""Moving from denoising-diffusion-pytorch: its model stays as it is, and only the Trainer changes.

    python examples/from_denoising_diffusion_pytorch.py photos 2000

If `out` already holds that library's model-N.pt files, training goes on from the newest.
"""

import sys

import torch
from denoising_diffusion_pytorch import GaussianDiffusion, Unet

from ddpm_trainer import Images, Trainer

torch.manual_seed(0)
model = GaussianDiffusion(Unet(dim=16, dim_mults=(1, 2)), image_size=16, sampling_timesteps=10)

# Each comment gives the name in that library's Trainer.
data = Images(sys.argv[1], image_size=16, channels=3, flip=True)  # folder, augment_horizontal_flip
Trainer(
    model,
    data,
    out="results/moved",  # results_folder
    steps=int(sys.argv[2]),  # train_num_steps
    batch_size=16,  # train_batch_size x gradient_accumulate_every
    accumulate=2,  # gradient_accumulate_every
    lr=1e-3,  # train_lr
    ema_decay=0.995,
    save_every=1000,  # save_and_sample_every
    num_samples=4,
).train()
