"""diffusers, as its example of unconditional training uses it."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.race.peers.base import EVALUATIONS, Stopwatch, UNetPeer
from benchmarks.race.sets import open_set, to_floats


class Diffusers(UNetPeer):
    """The recipe of diffusers' examples/unconditional_image_generation with --use_ema, on images held in memory."""

    defaults = {  # noqa: RUF012
        "widths": [128, 128, 256, 256, 512, 512],
        "layers": 2,
        "attention_stage": 4,
        "norm_groups": 32,
        "lr": 1e-4,
        "warmup": 500,
        "batch_size": 16,
        "prediction": "epsilon",
        "betas": "linear",
    }

    def build(self) -> nn.Module:
        from diffusers import UNet2DModel

        widths = self.options["widths"]
        kinds = ["Attn" if stage == self.options["attention_stage"] else "" for stage in range(len(widths))]
        return UNet2DModel(
            self.size,
            self.channels,
            self.channels,
            block_out_channels=widths,
            layers_per_block=self.options["layers"],
            down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
            up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
            norm_num_groups=min(self.options["norm_groups"], widths[0] // 2),
        )

    @property
    def _process(self) -> dict[str, str]:
        return {"beta_schedule": self.options["betas"], "prediction_type": self.options["prediction"]}

    def train(self, watch: Stopwatch, work: Path) -> None:
        from diffusers import DDPMScheduler
        from diffusers.training_utils import EMAModel

        options, model, process = self.options, self.model, DDPMScheduler(**self._process)
        images = 2 * F.pad(to_floats(open_set(self.images)[0].pixels), [self.padding] * 4).to(self.device) - 1
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.95, 0.999), weight_decay=1e-6)
        ema = EMAModel(model.parameters(), use_ema_warmup=True, power=3 / 4, foreach=True)
        names = [name for name, _ in model.named_parameters()]
        while True:
            for rows in torch.randperm(len(images)).split(options["batch_size"]):
                warmth = min(1, (watch.steps + 1) / options["warmup"])
                optimizer.param_groups[0]["lr"] = options["lr"] * warmth * math.cos(math.pi / 2 * watch.progress) ** 2
                clean = images[rows]
                noise, timesteps = torch.randn_like(clean), torch.randint(1000, [len(rows)], device=self.device)
                target = noise if options["prediction"] == "epsilon" else process.get_velocity(clean, noise, timesteps)
                F.mse_loss(model(process.add_noise(clean, noise, timesteps), timesteps).sample, target).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                ema.step(model.parameters())
                if not watch.after_step(lambda: dict(zip(names, ema.shadow_params, strict=True))):
                    return

    def draw(self, count: int, sampler: str) -> Tensor:
        from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler

        name, _, spacing = sampler.partition("/")
        options: dict[str, Any] = self._process | ({"timestep_spacing": spacing} if spacing else {})
        if "dpmsolver" in name:
            scheduler = DPMSolverMultistepScheduler(algorithm_type=name, **options)
        else:
            scheduler = {"ddpm": DDPMScheduler, "ddim": DDIMScheduler}[name](**options)
        scheduler.set_timesteps(EVALUATIONS)
        images = torch.randn(count, self.channels, self.size, self.size, device=self.device)
        for timestep in scheduler.timesteps:
            images = scheduler.step(self.model(images, timestep).sample, timestep, images).prev_sample
        return F.pad(images / 2 + 0.5, [-self.padding] * 4)
