"""Drawing the same picture with a stock pipeline and with one of our models."""

import diffusers
import torch

from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key

PROMPT, STEPS, GUIDANCE = "a cat", 4, 3.0
ROUNDING = 2e-4
"""Of pixels in 0..1."""


def theirs(pipeline, steps=STEPS, size=(16, 16)):
    options = {"timestep_spacing": "trailing", "clip_sample": False, "set_alpha_to_one": True}
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, **options)
    pipeline.set_progress_bar_config(disable=True)
    height, width = size
    keys = child_keys(root_key(0, Purpose.SAMPLE), torch.arange(1))
    noise = normal(keys, Purpose.NOISE, (4, height // 2, width // 2))
    options = {"num_inference_steps": steps, "guidance_scale": GUIDANCE, "height": height, "width": width}
    return pipeline(PROMPT, latents=noise, output_type="pt", **options).images


def ours(model, steps=STEPS):
    return model.sample(prompt=PROMPT, sampler="ddim", steps=steps, guidance=GUIDANCE)


def difference(first, second):
    return (first - second).abs().max().item()
