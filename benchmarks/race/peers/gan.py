"""lightweight-gan, which is FastGAN (Liu et al., 2021, arXiv 2101.04775): a GAN that was made for small sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.race.peers.base import Peer, Stopwatch
from benchmarks.race.sets import as_folder

_EMA_DECAY = 0.995  # its own
_EMA_WARM_UP = 9


class LightweightGan(Peer):
    """Its own Trainer on a folder of files. The defaults are those of its command line."""

    defaults = {  # noqa: RUF012
        "latent_dim": 256,
        "fmap_max": 512,
        "fmap_inverse_coef": 12,  # each 1 less halves the channels of the large maps
        "attn_res_layers": [32],
        "disc_output_size": 1,
        "aug_types": ["cutout", "translation"],
        "lr": 2e-4,
        "batch_size": 10,
        "gradient_accumulate_every": 4,
        "shape_attention": True,  # our switch for the attention in its 32x32 discriminator: most of a CPU's step
    }

    def build(self) -> nn.Module:
        options = self.options | {"image_size": self.side, "greyscale": self.channels == 1}
        shape_attention = options.pop("shape_attention")
        with _package_on(self.device) as package:
            self._trainer = package.Trainer(num_workers=0, use_aim=False, **options)
            self._trainer.init_GAN()
        gan = self._trainer.GAN
        if not shape_attention:
            layers = [layer for layer in gan.D.to_shape_disc_out if not isinstance(layer, package.Residual)]
            gan.D.to_shape_disc_out = nn.Sequential(*layers)
        return nn.ModuleDict({"live": gan.G, "average": gan.GE})

    def train(self, watch: Stopwatch, work: Path) -> None:
        trainer = self._trainer
        trainer.is_main = False  # which turns off its checkpoints, its grids and its own averaging
        with _package_on(self.device):
            trainer.set_data_src(as_folder(self.images, work))
            while True:
                trainer.train()
                # Left to itself, it would average only after 20,000 steps. The warm-up forgets the random weights.
                trainer.GAN.ema_updater.beta = min(_EMA_DECAY, watch.steps / (watch.steps + _EMA_WARM_UP))
                trainer.GAN.EMA()
                if not watch.after_step(self.model.state_dict):
                    return

    def draw(self, count: int, sampler: str) -> Tensor:
        """Return images from the generator that `sampler` names: "live" or "average"."""
        latents = torch.randn(count, self.options["latent_dim"], device=self.device)
        return self.model.get_submodule(sampler)(latents)


@contextmanager
def _package_on(device: str) -> Iterator[Any]:
    """Yield the package's module, which names CUDA throughout, with each of those places led to this device."""
    import_module("kornia")  # first, since it too asks whether there is a GPU
    with patch("torch.cuda.is_available", return_value=True):
        package = import_module("lightweight_gan.lightweight_gan")

    def move(tensor_or_module: Any, _rank: int) -> Any:
        return tensor_or_module.to(device)

    its_torch = SimpleNamespace(**vars(torch) | {"device": lambda _name: device})
    with (
        patch.object(package, "torch", its_torch),
        patch.object(package.Trainer, "init_folders"),  # which it would make in the working directory
        patch.object(Tensor, "cuda", move),
        patch.object(nn.Module, "cuda", move),
    ):
        yield package
