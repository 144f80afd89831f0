"""Writing a model in one of the formats, into a folder that appears whole or not at all."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ddpm_trainer.config.inputs import Task
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.files import PARTIAL_SUFFIX, explaining_write_errors
from ddpm_trainer.core.locations import is_hub_model, public_name
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.export.onnx_file import refuse_what_onnx_cannot_hold, write_onnx
from ddpm_trainer.export.web_page import refuse_what_a_page_cannot_show
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.export import write_adapter, write_kohya, write_pipeline
from ddpm_trainer.pretrained.families.base import EXPORT_FOLDER
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.storage.exports import EXPORT_NAME, write_export
from ddpm_trainer.weights.places import remember_places_of

TRACED_FORMATS = ("onnx", "web")
FORMATS_WITH_OUR_SAMPLERS = ("safetensors", *TRACED_FORMATS)

_CONFIG_FILES = ("model_index.json", "*config.json")


def refuse_what_cannot_go(model: DiffusionModel, kind: str) -> None:
    """Refuse a model that the format is known not to hold, before the slow check for copies."""
    if kind in TRACED_FORMATS:
        refuse_what_onnx_cannot_hold(model, kind)
    if kind == "web":
        refuse_what_a_page_cannot_show(model)


def ready_to_write(model: DiffusionModel, kind: str) -> DiffusionModel:
    """Return the model with any LoRA adapter merged into its weights, unless the format keeps the two apart."""
    is_merged = kind == "diffusers" or (kind in FORMATS_WITH_OUR_SAMPLERS and not model.spec.is_pipeline)
    return merge_lora(model) if is_merged else model


def write_model(model: DiffusionModel, kind: str, folder: Path) -> str:
    """Write the model in any format but web, and return code that samples from it inside that folder."""
    snippet = _WRITERS[kind](model, folder)
    remove_origins(folder)
    return snippet.replace(f'"{EXPORT_FOLDER}"', '"."')


def refuse_a_used_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(path.name != PARTIAL_SUFFIX for path in out.iterdir())):
        raise TrainerError(f"{out} exists and is not an empty folder. Delete it, or choose another --out.")


@contextmanager
def appearing_whole(out: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose files appear in `out` once all of them are written."""
    existed = out.exists()  # it may be a mount point or a shell's working folder, which must not be replaced
    partial = out / PARTIAL_SUFFIX if existed else out.with_name(f".{out.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with explaining_write_errors(out):
            partial.mkdir(parents=True)
            yield partial
            if existed:
                for path in list(partial.iterdir()):
                    path.replace(out / path.name)
            else:
                partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_safetensors(model: DiffusionModel, folder: Path) -> str:
    """Write our own format. One of our networks stands without its base, and a pipeline's fine-tune still names it."""
    spec = model.spec if model.spec.required_base else model.spec.but(base_fingerprint=None)
    write_export(folder / EXPORT_NAME, spec, model.state_dict())
    remember_places_of(spec)
    return (
        f"from ddpm_trainer import load\n\n{_loading_code(spec)}\n"
        f"images = model.sample({_sample_arguments(spec)})  # [n, channels, height, width] in 0..1"
    )


def _loading_code(spec: ModelSpec) -> str:
    """Return the call of `load`, with a keyword for each model that the receiver must have a copy of."""
    base, vae = spec.base, spec.autoencoder
    needed = {"base": base and base.base, "base_config": base and base.base_config, "vae": vae and vae.vae}
    local = [f", {key}={public_name(place)!r}" for key, place in needed.items() if place and not is_hub_model(place)]
    if name := spec.own_network:  # its code is not in the export
        local.append(f', network="network.py:{name}"')
    note = "  # the paths of your copies" if len(local) > 1 else "  # the path of your copy" if local else ""
    return f'model = load("{EXPORT_FOLDER}"{"".join(local)}){note}'


def _sample_arguments(spec: ModelSpec) -> str:
    conditioning = spec.conditioning
    arguments = ["1" if spec.is_pipeline or conditioning.inputs else "16"]
    if conditioning.classes:
        arguments.append(f"label={conditioning.classes[0]!r}")
    if text := conditioning.text:
        arguments.append(f"prompt={next(iter(text.public_prompts), 'a prompt')!r}")
    if inputs := conditioning.inputs:
        arguments.append('input="picture.png"' + (', mask="mask.png"' if inputs.task is Task.INPAINT else ""))
    return ", ".join(arguments)


_WRITERS: dict[str, Callable[[DiffusionModel, Path], str]] = {
    "safetensors": _write_safetensors,
    "diffusers": write_pipeline,
    "lora": write_adapter,
    "kohya": write_kohya,
    "onnx": write_onnx,
}
"""Each writes into a folder, and returns the code that loads it."""


def remove_origins(folder: Path) -> None:
    """Rewrite the configs under a folder without the keys that hold a path. No loader needs them."""
    for path in (path for pattern in _CONFIG_FILES for path in folder.rglob(pattern)):
        config = json.loads(path.read_bytes(), object_hook=_without_origins)
        path.write_bytes(json.dumps(config, indent=2).encode() + b"\n")


def _without_origins(table: dict[str, Any]) -> dict[str, Any]:
    def is_origin(key: str, value: object) -> bool:
        return isinstance(value, str) and key.endswith(("name_or_path", "_file"))

    return {key: value for key, value in table.items() if not is_origin(key, value)}
