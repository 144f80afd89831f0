"""denoising-diffusion-pytorch."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.race.peers.base import EVALUATIONS, Stopwatch, UNetPeer
from benchmarks.race.sets import as_folder


class DenoisingDiffusionPytorch(UNetPeer):
    """Its own Trainer on a folder of files. The defaults are those of its README, with AMP only on a GPU."""

    defaults = {  # noqa: RUF012
        "widths": [64, 128, 256, 512],
        "heads": 4,
        "head_width": 32,
        "lr": 8e-5,
        "batch_size": 32,
        "accumulate": 2,
        "objective": "pred_v",
        "min_snr_gamma": None,  # a number turns on its min-SNR weights, which favour high noise as it falls
        "ema_update_every": 10,
        "channels_last": False,  # our switch: on a CPU, its norms over the channels are much faster in that layout
    }

    def build(self) -> nn.Module:
        from denoising_diffusion_pytorch import GaussianDiffusion, Unet

        options, widths = self.options, self.options["widths"]
        network = Unet(
            widths[0],
            dim_mults=[width // widths[0] for width in widths],
            channels=self.channels,
            attn_heads=options["heads"],
            attn_dim_head=options["head_width"],
        )
        if options["channels_last"]:
            network.to(memory_format=torch.channels_last)
        return GaussianDiffusion(
            network,
            image_size=self.size,
            sampling_timesteps=EVALUATIONS,
            objective=options["objective"],
            min_snr_loss_weight=options["min_snr_gamma"] is not None,
            min_snr_gamma=options["min_snr_gamma"],
        )

    def train(self, watch: Stopwatch, work: Path) -> None:
        from denoising_diffusion_pytorch import Trainer

        trainer = Trainer(
            self.model,
            str(as_folder(self.images, work)),
            train_batch_size=self.options["batch_size"],
            train_lr=self.options["lr"],
            gradient_accumulate_every=self.options["accumulate"],
            ema_update_every=self.options["ema_update_every"],
            train_num_steps=10**9,
            save_and_sample_every=10**9,
            augment_horizontal_flip=False,  # as for the other diffusion trainers
            amp=self.device == "cuda",
            calculate_fid=False,
            results_folder=str(work / "unused"),
        )

        def after_step(*_: object) -> None:
            if not watch.after_step(trainer.ema.ema_model.state_dict):
                trainer.train_num_steps = 0

        trainer.opt.optimizer.register_step_post_hook(after_step)
        trainer.train()

    def draw(self, count: int, sampler: str) -> Tensor:
        model: Any = self.model
        model.ddim_sampling_eta = {"ddim": 0.0, "ddpm": 1.0}[sampler]
        # Its loader resizes to the network's size, so the samples are resized back.
        return F.interpolate(model.sample(count), self.side, mode="bilinear", antialias=True)
