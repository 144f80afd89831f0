"""Our ddpm-unet as diffusers' UNet2DModel, and our objectives as its schedulers."""

import re
from typing import Any

import torch

from ddpm_trainer.diffusion.objectives import Ddpm
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.networks.ddpm_unet import NORM_EPSILON, DdpmUNet
from ddpm_trainer.pretrained.pipelines import PREDICTIONS

# Applied in order to each of our names.
_RENAMES = (
    (r"^stem\.", "conv_in."),
    (r"^norm\.", "conv_norm_out."),
    (r"^head\.", "conv_out."),
    (r"^embedding\.first\.", "time_embedding.linear_1."),
    (r"^embedding\.second\.", "time_embedding.linear_2."),
    (r"^down\.(\d+)\.", r"down_blocks.\1.downsamplers.0.conv."),
    (r"^up\.(\d+)\.", r"up_blocks.\1.upsamplers.0.conv."),
    (r"^encoder\.(\d+)\.", r"down_blocks.\1.resnets."),
    (r"^decoder\.(\d+)\.", r"up_blocks.\1.resnets."),
    (r"^middle\.", "mid_block.resnets."),
    (r"\.shift\.", ".time_emb_proj."),
    (r"\.shortcut\.", ".conv_shortcut."),
    (r"resnets\.(\d+)\.attention\.norm\.", r"attentions.\1.group_norm."),
    (r"resnets\.(\d+)\.attention\.project\.", r"attentions.\1.to_out.0."),
    (r"resnets\.(\d+)\.attention\.([qkv])\w+\.", r"attentions.\1.to_\2."),
)


def their_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def to_pipeline(model: DiffusionModel) -> Any:
    """Refuses whatever a stock pipeline would not sample as we do."""
    diffusers, settings, network = import_extra("diffusers", "pretrained"), model.settings, model.network
    way_out = "Train with --recipe ddpm for diffusers, or export with --format safetensors."
    if not isinstance(network, DdpmUNet):
        raise TrainerError(f"diffusers has no network like --network {settings['network']}. {way_out}")
    if model.classes or settings["objective"] == "edm":
        lacking = "passes class labels to a U-Net" if model.classes else "scales a U-Net's input as EDM does"
        raise TrainerError(f"No stock diffusers pipeline {lacking}. {way_out}")
    if any(side % network.multiple for side in settings["image_size"]):
        raise TrainerError(
            f"diffusers needs sides that are multiples of {network.multiple} for this network. {way_out}"
        )

    height, width = settings["image_size"]
    attends = ["Attn" * (stage in settings["attention_stages"]) for stage in range(len(settings["widths"]))]
    unet = diffusers.UNet2DModel(
        sample_size=height if height == width else (height, width),
        in_channels=settings["channels"],
        out_channels=settings["channels"],
        block_out_channels=settings["widths"],
        layers_per_block=settings["res_blocks"],
        down_block_types=[f"{each}DownBlock2D" for each in attends],
        up_block_types=[f"{each}UpBlock2D" for each in reversed(attends)],
        dropout=settings["dropout"],
        attention_head_dim=None,
        norm_num_groups=network.groups,
        norm_eps=NORM_EPSILON,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )
    unet.load_state_dict({their_name(name): tensor for name, tensor in network.state_dict().items()})
    _check_alike(model, unet.eval())
    return diffusers.DDPMPipeline(unet, _to_scheduler(model, diffusers))


def _to_scheduler(model: DiffusionModel, diffusers: Any) -> Any:
    objective = model.objective
    if not isinstance(objective, Ddpm):
        return diffusers.FlowMatchEulerDiscreteScheduler(shift=model.settings["noise_shift"])
    alpha_bar = objective.alpha_bar
    return diffusers.DDPMScheduler(
        num_train_timesteps=len(alpha_bar),
        trained_betas=(1 - alpha_bar / torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])).tolist(),
        prediction_type={ours: theirs for theirs, ours in PREDICTIONS.items()}[objective.prediction],
        clip_sample=model.settings["clip_sample"],
        timestep_spacing="trailing",
    )


@torch.no_grad()
def _check_alike(model: DiffusionModel, unet: Any) -> None:
    """A later diffusers might take the same weights and compute something else."""
    images, times = torch.randn(2, *model.shape, generator=torch.Generator().manual_seed(0)), torch.tensor([1.0, 900.0])
    if not torch.allclose(unet(images, times).sample, model.network(images, times), atol=1e-3, rtol=1e-3):
        raise TrainerError(
            "This release of diffusers computes something else from these weights, so none were written."
        )
