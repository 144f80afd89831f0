"""The other trainers. Each trains for a wall time, keeps averaged weights at given moments, and draws from them."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.race.sets import OwnImages, as_folder, open_set, to_floats

EVALUATIONS = 20


class Stopwatch:
    """A peer's clock. It runs from the end of the first step, so that a peer's start-up is free."""

    def __init__(self, moments: Sequence[float], folder: Path) -> None:
        self._waiting = sorted(moments)
        self._folder = folder
        self._length = 60 * max(moments)
        self._began = math.nan
        self.steps = 0

    @property
    def progress(self) -> float:
        return (time.perf_counter() - self._began) / self._length if self.steps else 0.0

    def after_step(self, weights: Callable[[], dict[str, Tensor]]) -> bool:
        """Count a step, save the weights if a moment has come, and return whether to go on."""
        self.steps += 1
        if self.steps == 1:
            self._began = time.perf_counter()
            return True
        seconds = time.perf_counter() - self._began
        if seconds >= 60 * self._waiting[0]:
            snapshot = {"weights": weights(), "steps": self.steps, "seconds": seconds}
            torch.save(snapshot, self._folder / f"{self._waiting.pop(0):g}.pt")
        return bool(self._waiting)


class Peer:
    """Another trainer, with its network for one of the sets."""

    defaults: dict[str, Any]

    def __init__(self, images: str | OwnImages, options: dict[str, Any], device: str) -> None:
        self.images = images
        self.options = self.defaults | options
        self.device = device
        self.side, self.channels = open_set(images)[0].pixels.shape[2:]
        self.padding = -self.side % 2 ** (len(self.options["widths"]) - 1) // 2  # the U-Nets halve without rounding
        self.size = self.side + 2 * self.padding
        self.model = self.build().to(device)

    def build(self) -> nn.Module:
        raise NotImplementedError

    def train(self, watch: Stopwatch, work: Path) -> None:
        raise NotImplementedError

    def draw(self, count: int, sampler: str) -> Tensor:
        """Return [count, channels, side, side] in 0..1."""
        raise NotImplementedError


class Diffusers(Peer):
    """The recipe of diffusers' examples/unconditional_image_generation with --use_ema, on images held in memory."""

    defaults = {  # noqa: RUF012
        "widths": [128, 128, 256, 256, 512, 512],
        "layers": 2,
        "attention_stage": 4,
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
            norm_num_groups=min(32, widths[0] // 2),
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


class DenoisingDiffusionPytorch(Peer):
    """Its own Trainer on a folder of files. The defaults are those of its README, with AMP only on a GPU."""

    defaults = {  # noqa: RUF012
        "widths": [64, 128, 256, 512],
        "heads": 4,
        "head_width": 32,
        "lr": 8e-5,
        "batch_size": 32,
        "accumulate": 2,
        "objective": "pred_v",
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
        return GaussianDiffusion(
            network, image_size=self.size, sampling_timesteps=EVALUATIONS, objective=options["objective"]
        )

    def train(self, watch: Stopwatch, work: Path) -> None:
        from denoising_diffusion_pytorch import Trainer

        trainer = Trainer(
            self.model,
            str(as_folder(self.images, work)),
            train_batch_size=self.options["batch_size"],
            train_lr=self.options["lr"],
            gradient_accumulate_every=self.options["accumulate"],
            train_num_steps=10**9,
            save_and_sample_every=10**9,
            augment_horizontal_flip=False,  # the held-out shoes all point one way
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


PEERS: dict[str, type[Peer]] = {"diffusers": Diffusers, "denoising-diffusion-pytorch": DenoisingDiffusionPytorch}
