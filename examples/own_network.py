"""Your own network on our data, objectives and samplers.

    ddpm-trainer train --data photos --network examples/own_network.py:DilatedNetwork
    python examples/own_network.py photos 2000

The first command takes only the class, and the second runs the program below it. Run either again and it resumes.
"""

import sys

import torch
from torch import Tensor, nn
from torchvision.utils import save_image

from ddpm_trainer import Diffusion, Images, Trainer


class DilatedNetwork(nn.Module):
    """Convolutions with ever wider gaps, each of which is told the noise level."""

    def __init__(self, in_channels: int = 3, out_channels: int = 3, width: int = 48) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.stem = nn.Conv2d(in_channels, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=gap, dilation=gap))
            for gap in (1, 2, 4, 8, 1)
        )
        self.head = nn.Conv2d(width, out_channels, 3, padding=1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """Take noisy images [n, channels, height, width] and times [n], and return a tensor of the images' shape."""
        time = self.time(t[:, None] / 250)[:, :, None, None]
        hidden = self.stem(x)
        for block in self.blocks:
            hidden = hidden + block(hidden + time)
        return self.head(hidden)


if __name__ == "__main__":
    torch.manual_seed(0)  # for the first weights
    data = Images(sys.argv[1], image_size=32, channels=3, flip=True)
    model = Diffusion(DilatedNetwork(), data, objective="edm")
    trainer = Trainer(
        model, data, out="results/own-network", steps=int(sys.argv[2]), batch_size=16, lr=2e-3, num_samples=9
    )
    trainer.train()

    if trainer.accelerator.is_main_process:
        with trainer.ema_weights():
            save_image(model.sample(4, sampler="heun", steps=18), "own-network.png")
