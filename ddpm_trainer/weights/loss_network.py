"""Finding the frozen network of the perceptual losses, on a hub or in a folder."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load

from ddpm_trainer.config.objectives import PerceptualOptions
from ddpm_trainer.core.hub import model_file
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.networks.resnet import ResNetFeatures

_FILE_NAME = "model.safetensors"


def open_loss_network(wanted: PerceptualOptions) -> tuple[ResNetFeatures, PerceptualOptions]:
    """Return the network, and a spec with the revision and the fingerprint of the weights that were found."""
    path, revision = _locate(wanted)
    try:
        content = path.read_bytes()
        network = ResNetFeatures(load(content))
    except OSError as error:
        raise TrainerError(f"Cannot read {path}: {error.strerror}.") from error
    except (SafetensorError, RuntimeError) as error:
        raise TrainerError(f"{path} is not a ResNet-18 in torchvision's or timm's layout.") from error
    fingerprint = hash_of_bytes([content])
    if wanted.loss_network_fingerprint not in (None, fingerprint):
        raise TrainerError(f"{wanted.loss_network} does not have the weights that this model was trained with.")
    return network, wanted.but(loss_network_revision=revision, loss_network_fingerprint=fingerprint)


def _locate(wanted: PerceptualOptions) -> tuple[Path, str | None]:
    """Return the file, and its revision if it is a hub's."""
    if not is_hub_model(wanted.loss_network):
        path = Path(wanted.loss_network)
        return path / _FILE_NAME if path.is_dir() else path, None
    try:
        return model_file(wanted.loss_network, _FILE_NAME, revision=wanted.loss_network_revision)[1:]
    except OSError as error:
        raise TrainerError(f"Cannot download {wanted.loss_network}: {error}") from error
