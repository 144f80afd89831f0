import torch
from torch import nn


class Small(nn.Module):
    """A user's network, with dropout and running statistics."""

    def __init__(self, in_channels=3, out_channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(in_channels, 8, 3, padding=1)
        self.rest = nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(8, out_channels, 1))

    def forward(self, x, t):
        return self.rest(self.first(x) + t[:, None, None, None] / 1000)


class Listening(Small):
    def forward(self, x, t, condition):
        self.heard = [*getattr(self, "heard", []), condition]
        return super().forward(x, t)
