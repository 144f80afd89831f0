"""Finding a diffusers autoencoder, on a hub or in a folder."""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.errors import TrainerError, first_line, import_extra

_CLASSES = ("AutoencoderKL", "AutoencoderTiny")
_CONFIGS = ("config.json", "vae/config.json")  # by itself, or as a part of a pipeline
_FINGERPRINT_DIGITS = 32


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
    diffusers = import_extra("diffusers", "pretrained")
    diffusers.utils.logging.disable_progress_bar()
    diffusers.utils.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks`")  # diffusers' own call, which no user can mend
    try:
        config, subfolder, revision = _find_config(location, revision)
        if (class_name := config.get("_class_name")) not in _CLASSES:
            raise ValueError(f"it is a {class_name or 'model of another library'}, not an {' or an '.join(_CLASSES)}")
        network = getattr(diffusers, class_name).from_pretrained(location, subfolder=subfolder, revision=revision)
    except Exception as error:  # the kind depends on the hub's version and on its HTTP client
        raise TrainerError(f"Cannot load the autoencoder {location}: {first_line(error)}") from error
    return checked_autoencoder(network, location, revision, fingerprint)._replace(subfolder=subfolder)


def checked_autoencoder(network: Any, location: str, revision: str | None, fingerprint: str | None) -> FoundAutoencoder:
    """Return a network that has been loaded, frozen. With a `fingerprint`, refuse any other weights than those."""
    network.to(torch.float32).eval().requires_grad_(requires_grad=False)

    digest = hashlib.sha256()
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.contiguous().numpy().data)
    found = digest.hexdigest()[:_FINGERPRINT_DIGITS]
    if fingerprint not in (None, found):
        raise TrainerError(f"{location} is not the autoencoder that this model was trained with (--vae).")
    return FoundAutoencoder(network, AutoencoderOptions(vae=location, vae_revision=revision, vae_fingerprint=found))


def _find_config(location: str, revision: str | None) -> tuple[dict[str, Any], str, str | None]:
    """Return the config, the subfolder that it is in, and a hub's commit."""
    on_a_hub = is_hub_model(location)
    for name in _CONFIGS:
        try:
            path = Path(hf_hub_download(location, name, revision=revision)) if on_a_hub else Path(location, name)
            config = json.loads(path.read_bytes())
        except (EntryNotFoundError, FileNotFoundError, NotADirectoryError):
            continue
        commit = path.parents[name.count("/")].name  # the hub's cache keeps each file in snapshots/<commit>/
        return config, name.rpartition("/")[0], commit if on_a_hub else None
    raise FileNotFoundError("no config.json was found there. Give a diffusers folder, or a hub's name while online.")
