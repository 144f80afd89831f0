"""Weights for other tools, each with a model card."""

import html
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.files import PARTIAL_SUFFIX, explaining_write_errors
from ddpm_trainer.core.text import encode_text
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.export import write_adapter, write_pipeline
from ddpm_trainer.pretrained.families.base import EXPORT_FOLDER
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.storage.exports import EXPORT_NAME, write_export


def export(model: DiffusionModel, kind: str, out: Path, provenance: str) -> None:
    """Write the model in one of the formats, with a README.md that begins with `provenance`.

    A LoRA adapter may be merged into `model` on the way, so the caller must not use it afterwards.
    """
    if out.exists() and (not out.is_dir() or any(path.name != PARTIAL_SUFFIX for path in out.iterdir())):
        raise TrainerError(f"{out} exists and is not an empty folder. Choose another --out.")
    if kind == "diffusers" or (kind == "safetensors" and not model.spec.is_pipeline):
        model = merge_lora(model)
    with _appearing_whole(out.resolve()) as folder:
        usage = _WRITERS[kind](model, folder)
        (folder / "README.md").write_bytes(encode_text(_card(model.spec, provenance, usage)))


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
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
    spec = model.spec if model.spec.needs_base else replace(model.spec, base=None)
    write_export(folder / EXPORT_NAME, spec, model.state_dict())
    return f'from ddpm_trainer import load\n\nimages = load("{EXPORT_FOLDER}").sample(16)  # in 0..1'


_WRITERS: dict[str, Callable[[DiffusionModel, Path], str]] = {
    "safetensors": _write_safetensors,
    "diffusers": write_pipeline,
    "lora": write_adapter,
}
"""Each writes into a folder, and returns the code that loads it."""


def _card(spec: ModelSpec, provenance: str, usage: str) -> str:
    task = spec.conditioning.task
    rows = "".join(f"| {key} | {_as_plain_markdown(value)} |\n" for key, value in spec.as_public_table().items())
    return (
        f"---\npipeline_tag: {task}\ntags: [diffusion, ddpm-trainer]\n---\n\n# A diffusion model\n\n"
        f"{_as_plain_markdown(provenance)} "
        "It can reproduce its training images, so their licence and privacy bear on it.\n\n"
        f"```python\n{usage}\n```\n\n| Setting | Value |\n|---|---|\n{rows}"
    )


def _as_plain_markdown(value: object) -> str:
    """Return a user's text on one line, so that Markdown shows it as it is: with no tag, link or end of a cell."""
    line = " ".join(str(value).split())
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(line, quote=False))
