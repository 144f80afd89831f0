"""Representation alignment, or REPA (Yu et al., 2024, arXiv 2410.06940).

A network's tokens are asked to predict a frozen network's features of the clean image. That tells its deepest layers
at once what they would otherwise learn slowly, through the pixels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.networks.layers import TokenStack

_PROJECTOR_WIDTH = 128


class RepaLoss:
    """Listens to the token blocks of `network`, and compares what they give with maps of these numbers of channels."""

    def __init__(self, network: nn.Module, map_widths: Sequence[int]) -> None:
        (stack,) = (module for module in network.modules() if isinstance(module, TokenStack))
        self._map_widths = list(map_widths)
        self._tokens: Tensor | None = None
        self.projector = nn.Sequential(
            nn.Conv2d(stack.positions.shape[1], _PROJECTOR_WIDTH, 1),
            nn.SiLU(),
            nn.Conv2d(_PROJECTOR_WIDTH, sum(map_widths), 1),
        )
        # A hook, so that the networks and all that wraps them keep their one output.
        stack.register_forward_hook(self._keep)
        network.register_forward_pre_hook(self._forget)

    def _forget(self, network: nn.Module, inputs: object) -> None:
        self._tokens = None  # or those of a step that ran out of memory would hold on to its graph

    def _keep(self, stack: nn.Module, inputs: object, tokens: Tensor) -> None:
        if torch.is_grad_enabled():
            self._tokens = tokens

    def __call__(self, maps: Sequence[Tensor]) -> Tensor:
        """Return the cosine distance, in 0..2, of the network's last call from the clean images' maps."""
        tokens, self._tokens = self._tokens, None
        assert tokens is not None
        predictions = self.projector(tokens).float().split(self._map_widths, dim=1)
        targets = [_resized(features.float(), tokens.shape[2:]) for features in maps]
        similarities = [F.cosine_similarity(*pair).mean() for pair in zip(predictions, targets, strict=True)]
        return 1 - torch.stack(similarities).mean()


def _resized(features: Tensor, size: Sequence[int]) -> Tensor:
    """Return a map at the tokens' size. A finer one is averaged, so that all of a token's area counts."""
    return F.interpolate(features, list(size), mode="area" if features.shape[2] > size[0] else "bilinear")
