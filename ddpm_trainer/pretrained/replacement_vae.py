"""--vae on a pipeline: another autoencoder for the same latents, as sd-vae-ft-mse is for Stable Diffusion 1's."""

import copy
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.core.locations import public_name
from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.pretrained.autoencoders import checked_autoencoder, open_autoencoder
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion

_OF_THE_LATENTS = ("in_channels", "latent_channels", "scaling_factor")

# For a model card. `from_single_file` would give any file the scaling factor of Stable Diffusion 1.
_LOAD_FILE = "from safetensors.torch import load_file\npipeline.vae.load_state_dict(load_file({!r}))\n"
_LOAD_LDM_FILE = (
    "from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint\n"
    "from safetensors.torch import load_file\n"
    "pipeline.vae.load_state_dict(convert_ldm_vae_checkpoint(load_file({!r}), pipeline.vae.config))\n"
)


def replace_vae(family: StableDiffusion, wanted: AutoencoderOptions) -> AutoencoderOptions:
    """Give the pipeline another autoencoder, and return which that is. Any fingerprint must match."""
    location, revision, fingerprint = wanted.vae, wanted.vae_revision, wanted.vae_fingerprint
    own = family.pipeline.vae
    name = public_name(location)
    if Path(location).is_file():
        network, had_ldm_names = _from_single_file(Path(location), own)
        found = checked_autoencoder(network, location, None, fingerprint)
        code = (_LOAD_LDM_FILE if had_ldm_names else _LOAD_FILE).format(name)
    else:
        found = open_autoencoder(location, revision, fingerprint)
        code = f"pipeline.vae = pipeline.vae.from_pretrained({name!r}, subfolder={found.subfolder!r})\n"

    theirs = {"class": type(own).__name__, "stride": family.stride, **{key: own.config[key] for key in _OF_THE_LATENTS}}
    its = {"class": type(found.network).__name__, "stride": found.stride, **found.network.config}
    if key := next((key for key in theirs if its[key] != theirs[key]), None):
        raise TrainerError(
            f"--vae {location} is for other latents: its {key} is {its[key]}, and the base's {theirs[key]}."
        )
    family.pipeline.vae = found.network
    family.adjusting_code += code
    family.replacement_vae = found.options.but(vae=location)
    return family.replacement_vae


def _from_single_file(path: Path, own: Any) -> tuple[Any, bool]:
    """Return an autoencoder of the base's layout with a file's weights, and whether those had the original names."""
    convert = import_extra("diffusers.loaders.single_file_utils", "pretrained").convert_ldm_vae_checkpoint
    network = copy.deepcopy(own)
    try:
        tensors = load_file(path)
        has_ldm_names = tensors.keys() != own.state_dict().keys()
        network.load_state_dict(convert(tensors, own.config) if has_ldm_names else tensors)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise TrainerError(
            f"--vae {path} is not a .safetensors autoencoder of the base's layout: {first_line(error)}"
        ) from error
    return network, has_ldm_names
