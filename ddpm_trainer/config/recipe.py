"""Recipes: the TOML files that hold every set of defaults, and the choice of one for a new run."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from ddpm_trainer.config import formulas
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.formulas import Counts, ScalingOptions
from ddpm_trainer.config.head_start import with_head_start
from ddpm_trainer.config.inheritance import OF_THE_MODEL, must_be_stretched
from ddpm_trainer.config.inputs import Task
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.section import TRANSIENT, FlatSettings, PathText, Section, without
from ddpm_trainer.config.toml import read_config
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.errors import TrainerError, did_you_mean

FOLDER = Path(__file__).parent / "recipes"
COMMON = "common"
"""The file that lies under every recipe for the command line."""
LIBRARY = "library"
"""The recipe for a user's own network or module."""

_BUNDLED_STEPS = 1000  # about two minutes on two cores
_DEVICES = ("cpu", "gpu")
_WITH_A_RATE_OF_THEIR_OWN = ("critic_loss", "repa_loss")
_FEWEST_IMAGES_FOR_A_MIXTURE = 80  # to train on, which a set of 100 has without its held-out ones and its twins
_LARGEST_SIDE_FOR_A_MIXTURE = 128  # of larger images, a basis of a bearable size says little
_SMALLEST_PHOTOGRAPH = 32  # smaller images are icons or digits, in which the frozen network finds little


class RecipeOptions(Section):
    """Settings in bulk. Precedence: the chosen recipe < the stored run < --recipe < --config < flags"""

    recipe: str | None = None
    """A set of defaults by name, such as photo, mixture, plain, tiny, ddpm or 128px. Default: the one that suits the
    task, the images and the device. The plan names it, and docs/recipes.md lists them all."""
    perceptual: Annotated[bool | None, TRANSIENT] = None
    """Choose a new run's recipe among those with the perceptual losses, or among those without, which download
    nothing."""
    config: Annotated[PathText | None, TRANSIENT] = None
    """A TOML file whose keys are these flags' names. A run's config.toml is one."""


class Choice(NamedTuple):
    """A recipe's name, and why a run gets it."""

    name: str
    reason: str


def choose_recipe(
    spec: ModelSpec, images: int, base: ModelSpec | None, *, on_cpu: bool, perceptual: bool | None
) -> Choice:
    """Return the recipe of a new run on that many different images. Of `spec`, only the data's settings are known."""
    inputs = spec.conditioning.inputs
    if base and base.is_pipeline:
        return Choice("diffusers", "a fine-tune of a diffusers model")
    if base and not must_be_stretched(base, spec.image.image_size):
        return Choice("fine-tune", "a fine-tune")
    if base:
        return Choice("photo" if base.perceptual else "plain", "a base of another size, with much to learn")
    if perceptual and (spec.autoencoder or (inputs and inputs.task is Task.COLOUR)):
        raise TrainerError("--perceptual has no recipe for --vae or for colouring.")
    if inputs is None:
        return _for_new_images(spec, images, on_cpu=on_cpu, perceptual=perceptual)
    if spec.autoencoder:
        return Choice("plain", "image to image in latents")
    if inputs.task is Task.COLOUR:
        return Choice("colour", "colouring")
    if inputs.task is Task.UPSCALE and not perceptual:
        return Choice("upscale", "upscaling and restoration")
    are_colour_photographs = _are_photographs(spec) and spec.image.channels == 3
    if are_colour_photographs if perceptual is None else perceptual:
        return Choice("pairs", "image to image")
    return Choice("plain-pairs", "image to image without the perceptual losses")


def _for_new_images(spec: ModelSpec, images: int, *, on_cpu: bool, perceptual: bool | None) -> Choice:
    if perceptual:
        return Choice("photo", "--perceptual")
    if spec.image.pixel_art and not (spec.image.with_masks or spec.image.bands):
        return Choice("sprites", "pixel art")
    if spec.image.crops and perceptual is None and _are_photographs(spec):
        return Choice("photo", "crops")
    if images < _FEWEST_IMAGES_FOR_A_MIXTURE:
        return Choice("plain", f"under {_FEWEST_IMAGES_FOR_A_MIXTURE} different images")
    if spec.diffused.side > _LARGEST_SIDE_FOR_A_MIXTURE:
        return Choice("plain", f"images of over {_LARGEST_SIDE_FOR_A_MIXTURE} pixels")
    if spec.autoencoder and not on_cpu and perceptual is None:
        return Choice("latent", "latents on a GPU")
    if not _are_photographs(spec):
        return Choice("mixture", "latents" if spec.autoencoder else "small or transparent images")
    if perceptual is None:
        return Choice("photo", f"images of {_SMALLEST_PHOTOGRAPH} pixels or more")
    return Choice("mixture", "photographs without the perceptual losses")


def _are_photographs(spec: ModelSpec) -> bool:
    return spec.image.channels in (1, 3) and spec.image.side >= _SMALLEST_PHOTOGRAPH and not spec.autoencoder


def recipe_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml") if path.stem not in (COMMON, LIBRARY))


def own_values(name: str) -> FlatSettings:
    """Return what the recipe of a user's --recipe says for every device."""
    names = recipe_names()
    if name not in names:
        raise TrainerError(f"Unknown recipe {name!r}; there are {', '.join(names)}.{did_you_mean(name, names)}")
    return without(read_config(FOLDER / f"{name}.toml"), *_DEVICES)


def values_of(name: str, *, on_cpu: bool) -> FlatSettings:
    """Return all that a recipe says for a device."""
    values: FlatSettings = {}
    for stem in (name,) if name == LIBRARY else (COMMON, name):
        table = read_config(FOLDER / f"{stem}.toml")
        values |= without(table, *_DEVICES) | table.get("cpu" if on_cpu else "gpu", {})
    return values


def with_recipe(options: Layers, name: str, counts: Counts, base: ModelSpec | None, *, on_cpu: bool) -> Layers:
    """Return a new run's options, which hold what was found in its data, over a recipe and its formulas."""
    values: FlatSettings = values_of(name, on_cpu=on_cpu) | {"recipe": name}
    defaults = (without(values, *OF_THE_MODEL) if base else values) | options.defaults.flat
    if base and not ModelSpec(options.merged).image.pixel_art:
        defaults = without(defaults, "palette")
    if options.section(UpdateOptions).is_adaptive:  # which has one step size for all groups
        defaults = without(defaults, *_WITH_A_RATE_OF_THEIR_OWN)
        named, *typed = options.given
        options = replace(options, given=(Layer(without(named.flat, *_WITH_A_RATE_OF_THEIR_OWN)), *typed))
    options = replace(options, defaults=Layer(defaults))
    spec = ModelSpec(options.merged)
    if base is None and spec.kind == "network":
        if not options.section(ReadingOptions).data:
            options = replace(options, defaults=Layer({"steps": _BUNDLED_STEPS} | defaults))
        each = options.section(ScalingOptions).images_per_cluster
        options = with_head_start(options, formulas.clusters_for(counts, each))
        options = options.with_defaults(formulas.new_network(options.merged, counts, values["batch_size"]))
    elif base and base.mixture and must_be_stretched(base, spec.image.image_size):
        options = options.with_found({"mixture_screened": True})  # it is fitted again, to these images
        each = Layer(values_of("mixture", on_cpu=on_cpu)).section(ScalingOptions).images_per_cluster
        clusters = min(base.mixture.mixture_clusters, max(1, formulas.clusters_for(counts, each)))
        options = replace(options, defaults=Layer(defaults | {"mixture_clusters": clusters}))
    return options.with_defaults(formulas.training_of(ModelSpec.of(options.merged), options.merged))


def with_library_recipe(options: Layers, *, on_cpu: bool) -> Layers:
    return options.with_defaults(values_of(LIBRARY, on_cpu=on_cpu))
