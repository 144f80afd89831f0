"""Choosing activation checkpointing and accumulation, so that a new fine-tune of Stable Diffusion fits its GPU."""

import math
from dataclasses import replace

import torch

from ddpm_trainer.config.defaults import DataFacts, loop_defaults
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.networks import PipelineSpec
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.text_to_image import with_accumulation
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.memory import StepMemory, count_step
from ddpm_trainer.training.run import RunContext

_USABLE_SHARE = 0.9  # of the free memory. The rest is for kernels' workspace and the allocator's gaps.


def free_memory(device: torch.device) -> int | None:
    """Return the free bytes of a CUDA device, and None for any other."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def fit_to_device(context: RunContext, model: DiffusionModel, family: StableDiffusion, facts: DataFacts) -> RunContext:
    """Turn on checkpointing if a step would not fit, and then accumulate if a given batch size still would not.

    The model is still on the CPU. Whatever the user has given stays as it is. A default batch size is later halved
    until it fits, in training/batch_size.py.
    """
    options, distributed = context.options, context.distributed
    free = free_memory(distributed.device)
    if free is None or context.start.resume:
        return context
    usable = _USABLE_SHARE * min(distributed.gather(free))
    asked, accumulate = options.section(ScheduleOptions).batch_size, options.section(LaunchOptions).accumulate
    of_each_process = asked / distributed.size if asked else loop_defaults(model.spec, facts, on_cpu=False).batch_size
    assert of_each_process and model.spec.conditioning.text
    images_per_example = 2 if model.spec.conditioning.text.prior else 1

    def fits(one_example: StepMemory, accumulate: int) -> bool:
        further_examples = math.ceil(of_each_process / accumulate) - 1
        return one_example.total + further_examples * one_example.activations <= usable

    chosen = []
    counted = count_step(model, family, images_per_example)
    if not fits(counted, accumulate) and not options.is_given("activation_checkpointing"):
        family.pipeline.unet.enable_gradient_checkpointing()
        model.spec = replace(model.spec, backbone=PipelineSpec(activation_checkpointing=True))
        counted = count_step(model, family, images_per_example)
        chosen.append("--activation-checkpointing")
    if (
        not fits(counted, accumulate)
        and not options.is_given("accumulate")
        and asked
        and (most := int(of_each_process)) > 1
    ):
        accumulate = next((count for count in range(2, most) if fits(counted, count)), most)
        options = with_accumulation(options, accumulate)
        chosen.append(f"--accumulate {accumulate}")

    how = f"; chose {' and '.join(chosen)}" if chosen else ""
    distributed.say(
        f"Memory: counted {counted.total / 1e9:.1f} GB for one example and {counted.activations / 1e9:.1f} for each "
        f"further one, of {free / 1e9:.1f} GB free{how}"
    )
    if counted.total > usable:
        distributed.warn("That may not fit. A smaller --image-size, LoRA and frozen text encoders each need less.")
    return replace(context, options=options)
