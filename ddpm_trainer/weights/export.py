"""Weights for other tools, each with a model card."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save

from ddpm_trainer.config.toml import FORMAT_VERSION
from ddpm_trainer.core.files import PARTIAL_SUFFIX, explaining_write_errors
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.export import write_adapter, write_pipeline
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.weights.load import EXPORT_NAME, METADATA_KEY

# Paths on the trainer's machine, which mean nothing to whoever gets the export.
_PRIVATE = ("from_", "class_data")


def export(model: DiffusionModel, kind: str, out: Path, provenance: str) -> None:
    """Nothing appears until all of it is written."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TrainerError(f"{out} exists and is not an empty folder. Choose another --out.")
    writers: dict[str, Callable[[DiffusionModel, Path], str]] = {
        "safetensors": _write_safetensors,
        "diffusers": write_pipeline,
        "lora": write_adapter,
    }
    out = out.resolve()
    existed = out.exists()  # it may be a mount point or a shell's working folder, which must not be replaced
    partial = out / PARTIAL_SUFFIX if existed else out.with_name(f".{out.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with explaining_write_errors(out):
            partial.mkdir(parents=True)
            usage = writers[kind](model, partial)
            (partial / "README.md").write_text(_card(model, provenance, usage), "utf-8", "replace")
            for path in list(partial.iterdir()) if existed else [partial]:
                path.replace(out / path.name if existed else out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_safetensors(model: DiffusionModel, folder: Path) -> str:
    dropped = _PRIVATE
    if "network" in model.settings:  # small enough to stand without its base
        merge_lora(model)
        dropped += ("base", "base_fingerprint")  # type: ignore[assignment]
    settings = {key: value for key, value in model.settings.items() if key not in dropped}
    description = json.dumps({"format_version": FORMAT_VERSION, "settings": settings})
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    (folder / EXPORT_NAME).write_bytes(save(tensors, {METADATA_KEY: description, "format": "pt"}))
    return 'from ddpm_trainer import load\n\nimages = load("path/to/this/folder").sample(16)  # in 0..1'


def _card(model: DiffusionModel, provenance: str, usage: str) -> str:
    task = "text-to-image" if model.takes_prompts else "unconditional-image-generation"
    shown = {key: value for key, value in model.settings.items() if key not in (*_PRIVATE, "base_fingerprint")}
    if "base" in shown and Path(shown["base"]).is_absolute():
        shown["base"] = Path(shown["base"]).name
    rows = "".join(f"| {key} | {str(value).replace('|', '/')} |\n" for key, value in shown.items() if value != [])
    return (
        f"---\npipeline_tag: {task}\ntags: [diffusion, ddpm-trainer]\n---\n\n# A diffusion model\n\n"
        f"{provenance} It can reproduce its training images, so their licence and privacy bear on it.\n\n"
        f"```python\n{usage}\n```\n\n| Setting | Value |\n|---|---|\n{rows}"
    )
