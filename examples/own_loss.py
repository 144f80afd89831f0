"""Your own loss and your own hook: flow matching from scratch, with a further term on the images' edges.

    python examples/own_loss.py photos 2000

The trainer needs only a module that returns a loss. It logs and plots every other number that the module returns.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer import Hook, Images, Trainer

SIDE = 32


class EdgeAwareFlow(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))]
        self.layers = nn.Sequential(nn.Conv2d(4, width, 3, padding=1), *hidden, nn.Conv2d(width, 3, 1))

    def velocity(self, noisy: Tensor, sigma: Tensor) -> Tensor:
        return self.layers(torch.cat([noisy, sigma.expand(len(noisy), 1, SIDE, SIDE)], dim=1))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Take images in 0..1. torch's generator is seeded for each batch, so a resumed run gets the same noise."""
        clean, noise = 2 * images - 1, torch.randn_like(images)
        sigma = torch.rand(len(images), 1, 1, 1, device=images.device)
        error = self.velocity(clean.lerp(noise, sigma), sigma) - (noise - clean)
        edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        return {"loss": error.square().mean() + 0.1 * edges, "edges": edges}

    @torch.no_grad()
    def sample(self, batch_size: int, steps: int = 20) -> Tensor:
        """Return images in 0..1, by Euler's method. With this method, the run gets grids."""
        noisy = torch.randn(batch_size, 3, SIDE, SIDE, device=next(self.parameters()).device)
        for sigma in torch.linspace(1, 1 / steps, steps, device=noisy.device):
            noisy = noisy - self.velocity(noisy, sigma) / steps
        return (noisy / 2 + 0.5).clamp(0, 1)


class StopWhenGood(Hook):
    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if (row.get("val/loss") or 1) < 0.05:
            trainer.pause()


torch.manual_seed(0)
data = Images(sys.argv[1], image_size=SIDE, channels=3, held_out=0.1)
steps = int(sys.argv[2])
Trainer(EdgeAwareFlow(), data, out="results/own-loss", steps=steps, batch_size=16, hooks=[StopWhenGood()]).train()
