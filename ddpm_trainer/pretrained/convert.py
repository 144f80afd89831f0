"""Our ddpm-unet as diffusers' UNet2DModel, and our objectives as its schedulers."""

import re
from typing import Any

import torch

from ddpm_trainer.config.data import ImageOptions
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.diffusion.objectives import Ddpm
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.networks.ddpm_unet import NORM_EPSILON, DdpmUNet
from ddpm_trainer.pretrained.families.ddpm import PREDICTION_TYPES

_WAY_OUT = "Train with --recipe ddpm for diffusers, or export with --format safetensors."

_TIMES_COMPARED = (1.0, 900.0)
_TOLERANCE = 1e-3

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


def to_pipeline(model: DiffusionModel) -> Any:
    """Return a stock pipeline with the weights of one of our own networks. Refuse one that it would sample wrongly."""
    diffusers = import_extra("diffusers", "pretrained")
    spec, network = model.spec, model.network
    if not isinstance(network, DdpmUNet):
        name = spec.own_network or spec.network.network
        raise TrainerError(f"diffusers has no network like --network {name}. {_WAY_OUT}")
    if spec.autoencoder:
        raise TrainerError(
            "No stock diffusers pipeline decodes the latents of --vae as we do. Use --format safetensors."
        )
    if spec.image.with_masks or spec.image.bands:
        raise TrainerError(f"No stock diffusers pipeline gives masks or bands. {_WAY_OUT}")
    if kinds := spec.conditioning.kinds:
        raise TrainerError(f"No stock diffusers pipeline passes {kinds[0]} to such a U-Net. {_WAY_OUT}")
    if spec.objective.objective == "edm":
        raise TrainerError(f"No stock diffusers pipeline scales a U-Net's input as EDM does. {_WAY_OUT}")
    if any(side % network.multiple for side in spec.image.image_size):
        raise TrainerError(
            f"diffusers needs sides that are multiples of {network.multiple} for this network. {_WAY_OUT}"
        )

    unet = _their_unet(spec.network, spec.image, network.groups, diffusers)
    # Samples are drawn with the labels of --augment at 0, so their layer adds nothing.
    weights = {name: tensor for name, tensor in network.state_dict().items() if ".warps." not in name}
    unet.load_state_dict({_their_name(name): tensor for name, tensor in weights.items()})
    _check_alike(model, unet.eval())
    return diffusers.DDPMPipeline(unet, _their_scheduler(model, diffusers))


def _their_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _their_unet(spec: NetworkOptions, image: ImageOptions, norm_groups: int, diffusers: Any) -> Any:
    height, width = image.image_size
    prefixes = ["Attn" if stage in spec.attention_stages else "" for stage in range(len(spec.widths))]
    return diffusers.UNet2DModel(
        sample_size=height if height == width else (height, width),
        in_channels=image.channels,
        out_channels=image.channels,
        block_out_channels=list(spec.widths),
        layers_per_block=spec.res_blocks,
        down_block_types=[f"{prefix}DownBlock2D" for prefix in prefixes],
        up_block_types=[f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        dropout=spec.dropout,
        attention_head_dim=None,
        norm_num_groups=norm_groups,
        norm_eps=NORM_EPSILON,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )


def _their_scheduler(model: DiffusionModel, diffusers: Any) -> Any:
    if model.spec.objective.objective == "flow":
        return diffusers.FlowMatchEulerDiscreteScheduler(shift=model.spec.objective.noise_shift)
    assert isinstance(model.objective, Ddpm)
    alpha_bar = model.objective.alpha_bar
    previous_alpha_bar = torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])
    return diffusers.DDPMScheduler(
        num_train_timesteps=len(alpha_bar),
        trained_betas=(1 - alpha_bar / previous_alpha_bar).tolist(),
        prediction_type=PREDICTION_TYPES[model.objective.prediction],
        clip_sample=model.spec.sampling.clip_sample,
        timestep_spacing="trailing",
    )


@torch.no_grad()
def _check_alike(model: DiffusionModel, unet: Any) -> None:
    """Compare both networks' outputs. A later diffusers might take the same weights and compute something else."""
    times = torch.tensor(_TIMES_COMPARED)
    images = torch.randn(len(times), *model.noise_shape, generator=torch.Generator().manual_seed(0))
    ours = model.network(images, times, Condition())
    if not torch.allclose(unet(images, times).sample, ours, atol=_TOLERANCE, rtol=_TOLERANCE):
        raise TrainerError(
            "This release of diffusers computes something else from these weights, so none were written."
        )
