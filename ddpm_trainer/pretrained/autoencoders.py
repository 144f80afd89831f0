"""Finding a diffusers autoencoder, on a hub or in a folder, and putting one in the place of a pipeline's own."""

import copy
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.core.hub import import_quietly, model_file, reason_for
from ddpm_trainer.core.locations import public_name
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion

_CLASSES = ("AutoencoderKL", "AutoencoderTiny")
_CONFIGS = ("config.json", "vae/config.json")  # by itself, or as a part of a pipeline
_OF_THE_LATENTS = ("in_channels", "latent_channels", "scaling_factor")
# For a model card. `from_single_file` would give any file the scaling factor of Stable Diffusion 1.
_LOAD_FILE = "from safetensors.torch import load_file\npipeline.vae.load_state_dict(load_file({!r}))\n"
_LOAD_LDM_FILE = (
    "from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint\n"
    "from safetensors.torch import load_file\n"
    "pipeline.vae.load_state_dict(convert_ldm_vae_checkpoint(load_file({!r}), pipeline.vae.config))\n"
)


class FoundAutoencoder(NamedTuple):
    """A frozen autoencoder in fp32, and which one it is."""

    network: Any
    options: AutoencoderOptions
    """With its location, its revision and its fingerprint."""
    subfolder: str = ""

    @property
    def stride(self) -> int:
        """The pixels to a side of one latent position."""
        config = self.network.config
        return 2 ** (len(config.get("encoder_block_out_channels") or config.block_out_channels) - 1)


def open_autoencoder(location: str, revision: str | None = None, fingerprint: str | None = None) -> FoundAutoencoder:
    """Return the autoencoder at a location. With a `fingerprint`, refuse any other weights than those."""
    diffusers = import_quietly("diffusers")
    try:
        name, path, revision = model_file(location, *_CONFIGS, revision=revision)
        config, subfolder = json.loads(path.read_bytes()), name.rpartition("/")[0]
        if (class_name := config.get("_class_name")) not in _CLASSES:
            raise ValueError(f"it is a {class_name or 'model of another library'}, not an {' or an '.join(_CLASSES)}")
        network = getattr(diffusers, class_name).from_pretrained(location, subfolder=subfolder, revision=revision)
    except Exception as error:  # the kind depends on the hub's version and on its HTTP client
        advice = " Give a diffusers folder, or a hub's name while online." if isinstance(error, OSError) else ""
        raise TrainerError(f"Cannot load the autoencoder {location}: {reason_for(error)}{advice}") from error
    return checked_autoencoder(network, location, revision, fingerprint)._replace(subfolder=subfolder)


def checked_autoencoder(network: Any, location: str, revision: str | None, fingerprint: str | None) -> FoundAutoencoder:
    """Return a network that has been loaded, frozen. With a `fingerprint`, refuse any other weights than those."""
    network.to(torch.float32).eval().requires_grad_(requires_grad=False)

    found = hash_of_bytes(tensor.contiguous().numpy().data for _, tensor in sorted(network.state_dict().items()))
    if fingerprint not in (None, found):
        raise TrainerError(f"{location} is not the autoencoder that this model was trained with (--vae).")
    return FoundAutoencoder(network, AutoencoderOptions(vae=location, vae_revision=revision, vae_fingerprint=found))


def replace_vae(family: StableDiffusion, wanted: AutoencoderOptions) -> AutoencoderOptions:
    """Give the pipeline another autoencoder for its latents, and return which that is. Any fingerprint must match."""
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
