"""Our samplers against diffusers' schedulers on google/ddpm-cifar10-32, from the same noise and timesteps.

python benchmarks/diffusers_parity.py
"""

import diffusers
import torch

from ddpm_trainer import load
from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key

NAME, STEPS = "google/ddpm-cifar10-32", 20

if __name__ == "__main__":
    model, stock = load(NAME), diffusers.DiffusionPipeline.from_pretrained(NAME)
    for sampler, kind in (("ddim", diffusers.DDIMScheduler), ("dpmpp-2m", diffusers.DPMSolverMultistepScheduler)):
        scheduler = kind.from_config(stock.scheduler.config, timestep_spacing="trailing", clip_sample=False)
        scheduler.set_timesteps(STEPS)
        theirs = normal(child_keys(root_key(0, Purpose.SAMPLE), torch.arange(2)), Purpose.NOISE, model.shape)
        with torch.no_grad():
            for time in scheduler.timesteps:
                theirs = scheduler.step(stock.unet(theirs, time).sample, time, theirs).prev_sample
        model.settings["clip_sample"] = False
        difference = model.sample(2, sampler=sampler, steps=STEPS) - (theirs / 2 + 0.5).clamp(0, 1)
        print(f"{sampler}, {STEPS} steps: largest difference {difference.abs().max():.1e} on a scale of 0..1")
