"""Loading a model from a run, a checkpoint, an export or a diffusers pipeline."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from ddpm_trainer.config.fine_tuning import FineTuningOptions
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.hub import model_file
from ddpm_trainer.core.locations import absolute_model, is_hub_model, split_revision
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.own_network import NeedsOwnNetwork, NetworkFile, OwnNetwork, network_for
from ddpm_trainer.models.perceptual import without_auxiliaries
from ddpm_trainer.pretrained.autoencoders import FoundAutoencoder, open_autoencoder, replace_vae
from ddpm_trainer.pretrained.families.base import PipelineBackbone
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.pretrained.pipelines import PIPELINE_INDEX, load_pipeline
from ddpm_trainer.pretrained.stored import SAMPLED, read_header
from ddpm_trainer.storage.checkpoints import Checkpoint, load_weights, settings_of, weights_of
from ddpm_trainer.storage.exports import EXPORT_KEY, EXPORT_NAME, read_export
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.run_folder import open_for_use
from ddpm_trainer.weights.build import build_model
from ddpm_trainer.weights.places import UNSAID, Place, Wanted, Whereabouts


class LoadedModel(NamedTuple):
    """A model, and where it came from."""

    model: DiffusionModel
    location: str
    """Where to find the same weights again. For a run folder, this is the checkpoint that was chosen."""
    checkpoint: Checkpoint | None = None
    networks: Sequence[OwnNetwork] = ()
    """The user's networks that were offered for it, which another checkpoint of its run needs too."""


class Base(NamedTuple):
    """A model to fine-tune, with any adapter of its own merged."""

    model: DiffusionModel
    spec: FineTuningOptions
    images: Mapping[str, Tensor]
    """What its run remembers of its images, if it is a checkpoint."""


def open_model(
    source: str, *, ema: bool = True, where: Whereabouts = UNSAID, networks: Sequence[OwnNetwork] = ()
) -> LoadedModel:
    """Return the model at a source, on the CPU and in evaluation mode. A user's model takes one of `networks`."""
    path = Path(source).expanduser().absolute()
    if path.suffix == ".ckpt" and path.is_file():
        raise TrainerError(f"{path} is a pickle, which can run code as it loads. Use the model's .safetensors file.")
    if is_hub_model(source) and (downloaded := _download_export(*split_revision(source))):
        source, path = str(downloaded), downloaded
    is_single_file = path.suffix == ".safetensors" and EXPORT_KEY not in read_header(path).metadata
    if is_single_file or is_hub_model(source) or (path / PIPELINE_INDEX).exists():
        _refuse_needless_places(where, source, needs_base=False, needs_vae=False)
        model = load_pipeline(source if is_hub_model(source) else str(path), where.base_config)
        assert isinstance(model.backbone, PipelineBackbone)
        return LoadedModel(model, model.backbone.family.source)
    if (path / EXPORT_NAME).exists():
        path /= EXPORT_NAME

    checkpoint = None
    if path.suffix == ".safetensors":
        settings, weights = read_export(path)
    else:
        path, checkpoint = open_for_use(path)
        settings, weights = settings_of(checkpoint), without_auxiliaries(weights_of(checkpoint, ema=ema))
    network, name = network_for(settings, networks, path), ModelSpec(settings).own_network

    spec = ModelSpec.of(settings)
    required = spec.required_base
    _refuse_needless_places(where, path, needs_base=bool(required), needs_vae=bool(spec.autoencoder))
    base = find_base(required, path, where) if required else None
    spec, autoencoder = _find_autoencoder(spec, base, path, where)
    if base:
        spec = spec.but(base=base.spec.base, base_config=base.spec.base_config)
    model = build_model(spec, base.model if base else None, autoencoder=autoencoder, network=network)
    # A program's run knows the class, which a function in the file may build. Other code may fit the weights by chance.
    if isinstance(network, NetworkFile) and name not in (network.name, type(model.network).__name__):
        raise TrainerError(f"{path} is of {name}, and --network names {network.name}.")
    if isinstance(network, nn.Module) and type(network).__name__ != name:
        raise TrainerError(f"{path} is of {name}, and the network that was given is a {type(network).__name__}.")
    load_weights(model, weights, path)
    return LoadedModel(model.eval(), str(path), checkpoint, networks)


def _download_export(name: str, revision: str | None) -> Path | None:
    """Return the export's file in the hub's cache, or None if the name is that of a diffusers pipeline."""
    try:
        found, path, _ = model_file(name, PIPELINE_INDEX, EXPORT_NAME, revision=revision)
    except OSError as error:
        raise TrainerError(
            f"Cannot load {name}: there is no {Path(name).absolute()}, and from the Hub: {first_line(error)}"
        ) from error
    return path if found == EXPORT_NAME else None


def open_base(source: str, config: str | None = None, vae: str | None = None, like: str = SAMPLED) -> Base:
    """Return the model at a source as a base, with a fingerprint of its weights. Its own --vae may now be at `vae`.

    A pipeline's fingerprint is of a sample of its weights, unless it is to be compared with one `like` that is not.
    """
    try:
        opened = open_model(source, where=Whereabouts(base_config=config, vae=vae, is_a_hint=True))
    except NeedsOwnNetwork:
        raise TrainerError(f"{source} is of a network of your own, which --from cannot fine-tune.") from None
    model = merge_lora(opened.model)
    if isinstance(model.backbone, PipelineBackbone) and like.startswith(SAMPLED):
        fingerprint = model.backbone.family.fingerprint()
    else:
        fingerprint = hash_of_bytes(each.detach().float().contiguous().numpy().data for each in model.parameters())
    schedule = model.backbone.family.schedule_hash if isinstance(model.backbone, PipelineBackbone) else None
    location = opened.location
    if is_hub_model(source) and location.endswith(EXPORT_NAME):  # the cache keeps it in snapshots/<commit>/
        location = f"{split_revision(source)[0]}@{Path(location).parent.name}"
    found = {"base": location, "base_fingerprint": fingerprint}
    spec = FineTuningOptions().but(from_=source, base_schedule=schedule, base_config=config, **found)
    return Base(model, spec, opened.checkpoint["images"] if opened.checkpoint else {})


def find_base(required: FineTuningOptions, file: Path, where: Whereabouts = UNSAID) -> Base:
    """Return the base of the fine-tune in a checkpoint or an export, from the first place that still has it."""

    def open_at(place: Place) -> Base:
        base = open_base(place.location, place.config, where.vae, like=required.base_fingerprint)
        if base.spec.base_fingerprint != required.base_fingerprint:
            raise TrainerError(f"The base model at {place.location} is not the one that it was trained on.")
        return base

    folder = RunFolder(file.absolute().parent)
    config = where.base_config or folder.place_in_config("base_config") or required.base_config
    own_copy = str(folder.base) if folder.base.exists() else None
    # That copy may be a fine-tune too, whose base is not the one that the folder's config names.
    locations = [] if file.absolute() == folder.base else [own_copy, folder.place_in_config("base")]
    known = [Place(location, config) for location in locations if location]
    stored = Place(required.base, where.base_config or required.base_config)
    wanted = Wanted(file, stored, required.base_fingerprint, "base model", _advice("base", "from", file))
    base = wanted.find(open_at, Place(where.base, config) if where.base else None, known, insist=not where.is_a_hint)
    refuse_another_schedule(required, base.spec)
    return base


def refuse_another_schedule(wanted: FineTuningOptions, found: FineTuningOptions) -> None:
    """Raise if a base has the weights that a run was trained on, but its configs now give another noise schedule."""
    if (
        wanted.base_schedule
        and found.base_fingerprint == wanted.base_fingerprint
        and found.base_schedule != wanted.base_schedule
    ):
        raise TrainerError(
            f"The noise schedule or prediction type of {found.base} is no longer the one that this run was "
            "trained with. Restore its scheduler_config.json, or start a new run with another --out."
        )


def _find_autoencoder(
    spec: ModelSpec, base: Base | None, file: Path, where: Whereabouts
) -> tuple[ModelSpec, FoundAutoencoder | None]:
    """Return the spec with the place of any --vae, and that autoencoder. A pipeline `base` takes it in instead."""
    if (vae := spec.autoencoder) is None:
        return spec, None
    backbone = base.model.backbone if base else None
    family = backbone.family if isinstance(backbone, PipelineBackbone) else None

    def open_at(place: Place) -> tuple[ModelSpec, FoundAutoencoder | None]:
        revision = vae.vae_revision if place.location == vae.vae else None
        there, found = vae.but(vae=absolute_model(place.location), vae_revision=revision), None
        if not isinstance(family, StableDiffusion):
            found = open_autoencoder(there.vae, revision, vae.vae_fingerprint)
            revision = found.options.vae_revision
        elif family.replacement_vae != there:
            revision = replace_vae(family, there).vae_revision
        return spec.but(vae=there.vae, vae_revision=revision), found

    in_config = RunFolder(file.parent).place_in_config("vae")
    wanted = Wanted(file, Place(vae.vae), vae.vae_fingerprint, "autoencoder", _advice("vae", "vae", file))
    known = [Place(in_config)] if in_config else []
    return wanted.find(open_at, Place(where.vae) if where.vae else None, known, insist=not where.is_a_hint)


def _advice(name: str, name_in_train: str, file: Path) -> str:
    advice = f"Say where your copy is, with --{name} PATH in sample, evaluate or export, or {name}= in load"
    if file.suffix == ".safetensors":
        return f"{advice}; this machine then remembers it."
    return f"{advice}; or launch train once with its new --{name_in_train}."


def _refuse_needless_places(where: Whereabouts, source: object, *, needs_base: bool, needs_vae: bool) -> None:
    if where.base and not (needs_base or where.is_a_hint):
        raise TrainerError(f"{source} needs no base model, so --base does not apply.")
    if where.vae and not (needs_vae or where.is_a_hint):
        raise TrainerError(f"{source} was not trained with a --vae, so it takes none.")
