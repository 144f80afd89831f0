"""The other trainers. Each trains for a wall time, keeps its weights at given moments, and draws from them."""

from benchmarks.race.peers.base import EVALUATIONS, Peer, Stopwatch
from benchmarks.race.peers.denoising_diffusion import DenoisingDiffusionPytorch
from benchmarks.race.peers.diffusers_example import Diffusers
from benchmarks.race.peers.gan import LightweightGan

__all__ = ["EVALUATIONS", "PEERS", "Peer", "Stopwatch"]

PEERS: dict[str, type[Peer]] = {
    "diffusers": Diffusers,
    "denoising-diffusion-pytorch": DenoisingDiffusionPytorch,
    "lightweight-gan": LightweightGan,
}
