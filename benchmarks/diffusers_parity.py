"""Our samplers against diffusers' schedulers on google/ddpm-cifar10-32, from the same noise and timesteps.

    python -m benchmarks.diffusers_parity [PIPELINE]

Neither side clips its estimates of the clean image.
"""

import tempfile
from typing import Any

import diffusers
import torch
from torch import Tensor

from benchmarks.common import new_parser
from ddpm_trainer import load
from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key

_SCHEDULERS = {"ddim": diffusers.DDIMScheduler, "dpmpp-2m": diffusers.DPMSolverMultistepScheduler}
_IMAGES = 2
_SEED = 0


def our_first_noise(shape: tuple[int, ...]) -> Tensor:
    """Return the noise from which `sample` begins."""
    keys = child_keys(root_key(_SEED, Purpose.SAMPLE), torch.arange(_IMAGES))
    return normal(keys, Purpose.NOISE, shape)


@torch.no_grad()
def sample_theirs(pipeline: Any, sampler: str, steps: int, noise: Tensor) -> Tensor:
    """Return the images in 0..1 that diffusers' counterpart of a sampler makes of the noise."""
    scheduler = _SCHEDULERS[sampler].from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    scheduler.set_timesteps(steps)
    images = noise
    for timestep in scheduler.timesteps:
        prediction = pipeline.unet(images, timestep).sample
        images = scheduler.step(prediction, timestep, images).prev_sample
    return (images / 2 + 0.5).clamp(0, 1)


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("pipeline", nargs="?", default="google/ddpm-cifar10-32", help="an unconditional one")
    parser.add_argument("--steps", type=int, default=20)
    flags = parser.parse_args(arguments)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(flags.pipeline)
    pipeline.scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    with tempfile.TemporaryDirectory() as unclipped:
        pipeline.save_pretrained(unclipped)  # a loaded pipeline clips as its scheduler's config says
        model = load(unclipped)
        for sampler in _SCHEDULERS:
            ours = model.sample(_IMAGES, seed=_SEED, sampler=sampler, steps=flags.steps)
            theirs = sample_theirs(pipeline, sampler, flags.steps, our_first_noise(ours.shape[1:]))
            difference = (ours - theirs).abs().max()
            print(f"{sampler}, {flags.steps} steps: largest difference {difference:.1e} on a scale of 0..1")


if __name__ == "__main__":
    main()
