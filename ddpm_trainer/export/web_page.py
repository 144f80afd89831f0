"""`export --format web`: a page that samples in a browser. Its sources are in page/, and begin at main.js.

The graphs hold only the denoiser. The page runs the sampler's table itself, so it can show each step, stop between two,
and blend tiles.

A page that is opened from a disk may neither fetch nor import the files beside it, but it may run them as classic
scripts. So the page's own modules are joined into index.html, and each binary file is wrapped in scripts.
"""

import base64
import gzip
import re
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from jinja2 import PackageLoader

from ddpm_trainer.config.inputs import Task
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.text import encode_text, hash_of_bytes
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.export import web_runtime
from ddpm_trainer.export.card import Card
from ddpm_trainer.export.onnx_step import Denoise, probe_arguments
from ddpm_trainer.export.recurrence import Recurrence, own_recurrence
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import refuse_non_finite
from ddpm_trainer.pretrained.export import base_name
from ddpm_trainer.report.page import TEMPLATES

PAGE_NAME = "index.html"

_FILES, _WEIGHTS = "files", "weights"
_PART_BYTES = 3 * 2**20  # small enough to show progress, and to be stored as plain text on the Hub
_MOST_BYTES = 10**9  # WebAssembly has 4 GiB, and loading holds the weights about three times
_PROBED_VALUES = 64
_PURE_NOISE = -80.0  # stands for a half log-SNR of -inf, which neither JSON nor WebGPU has
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)


def refuse_what_a_page_cannot_show(model: DiffusionModel) -> None:
    image, inputs = model.spec.image, model.spec.conditioning.inputs
    forms = inputs.forms if inputs else []
    has = {
        "scientific bands": image.bands or any(form.bands for form in forms),
        "masks beside its images": image.with_masks,
        "several inputs": len(forms) > 1,
        "inputs of over 8 bits": any(form.bits > 8 for form in forms),  # a browser knows nothing of their range
    }
    if unshown := [what for what, is_there in has.items() if is_there]:
        raise TrainerError(f"--format web cannot show a model with {unshown[0]}. Use --format onnx.")
    if sum(parameter.nbytes for parameter in model.parameters()) > _MOST_BYTES:
        raise TrainerError("--format web holds up to 1 GB of weights, and this model has more. Use --format onnx.")


def write_page(model: DiffusionModel, card: Card, runtime: Mapping[str, bytes], folder: Path) -> None:
    """Write the page, its graphs and any files of the runtime. The page downloads those that it is not given."""
    from ddpm_trainer.export.onnx_graph import build_denoiser, build_palette, take_out_weights

    recurrence = own_recurrence(model)
    closed_forms = [model.backbone.closed_form_at(call.half_logsnr) for call in recurrence.calls]
    names = {form: "closed-form.onnx" if form else "network.onnx" for form in closed_forms}
    graphs = {name: build_denoiser(model, form) for form, name in names.items()}
    if model.spec.sampling.palette:
        graphs["palette.onnx"] = build_palette(model)
    contents = {_WEIGHTS: take_out_weights(graphs.values(), _WEIGHTS)}
    contents |= {name: graph.SerializeToString() for name, graph in graphs.items()}

    (folder / _FILES).mkdir()
    scripts = {name: _write_as_scripts(name, content, folder) for name, content in {**contents, **runtime}.items()}
    builds = {
        backend: [scripts.get(name) or {"url": web_runtime.ADDRESS + name, "integrity": pin} for name, pin in build]
        for backend, build in web_runtime.BUILDS.items()
    }
    description = _describe(model.spec, recurrence, [names[form] for form in closed_forms])
    description |= {"files": {name: scripts[name] for name in contents}, "runtimes": builds}
    levels = [call["halfLogsnr"] for call in description["calls"] if call["graph"] == names[None]]
    description["probe"] = _probe(model, levels[len(levels) // 2])
    _write_index(model.spec, card, description, folder, may_reach=None if runtime else web_runtime.ADDRESS)


def _describe(spec: ModelSpec, recurrence: Recurrence, graph_of_each_call: list[str]) -> dict[str, Any]:
    """Return the model as `Model` in page/types.d.ts has it."""
    sampling, inputs = spec.sampling, spec.conditioning.inputs
    calls = [
        {
            "graph": graph,
            "halfLogsnr": max(call.half_logsnr, _PURE_NOISE),
            "isGuided": call.is_within(sampling.guidance_interval),
            "weights": call.weights,
            "freshStep": call.fresh_step,
        }
        for call, graph in zip(recurrence.calls, graph_of_each_call, strict=True)
    ]
    return {
        **dict(zip(("channels", "height", "width"), spec.image.shape, strict=True)),
        "classes": spec.conditioning.classes,
        "hasNoiseByClass": bool(spec.conditioning.classes) and sampling.noise_by_class,
        "guidance": sampling.guidance,
        "canBeGuided": spec.conditioning.can_be_guided,
        "clipsEstimates": sampling.clip_sample,
        "firstScale": recurrence.first_scale,
        "calls": calls,
        "inputs": inputs
        and {
            "task": inputs.task.name.lower(),
            "channels": inputs.condition_channels,
            "factor": inputs.factor,
            "growth": inputs.condition_growth,
            "filter": inputs.condition_filter if inputs.task is Task.PAIRS else "bicubic",
            "white": inputs.condition_white,
            "scale": inputs.condition_scale,
            "largestSide": spec.image.largest_side,
            "isPadded": spec.image.fit != "crop",
            "background": spec.image.background,
        },
    }


@torch.no_grad()
def _probe(model: DiffusionModel, half_logsnr: float) -> dict[str, Any]:
    """Return some values of the network's estimate for a test pattern, by which a page checks its runtime."""
    clean = refuse_non_finite(Denoise(model, None)(*probe_arguments(model, half_logsnr))).flatten()
    values = clean[torch.arange(_PROBED_VALUES) * len(clean) // _PROBED_VALUES]
    return {"halfLogsnr": half_logsnr, "values": [round(value, 5) for value in values.tolist()]}


def _write_as_scripts(name: str, content: bytes, folder: Path) -> dict[str, Any]:
    """Write a file as scripts that each hand the page a part of it, and return their addresses."""
    packed = gzip.compress(content, compresslevel=6, mtime=0)
    version = hash_of_bytes([packed], digits=8)  # so that no browser joins cached parts of an earlier export to these
    addresses = []
    for number, start in enumerate(range(0, len(packed), _PART_BYTES)):
        path, part = f"{_FILES}/{name}.{number}.js", base64.b64encode(packed[start : start + _PART_BYTES])
        (folder / path).write_bytes(b'document.currentScript.base64 = "%s";\n' % part)
        addresses.append(f"{path}?{version}")
    return {"scripts": addresses}


def _write_index(spec: ModelSpec, card: Card, description: dict[str, Any], folder: Path, may_reach: str | None) -> None:
    """Write index.html, in which every text of the user's stays text. It can connect to nothing but `may_reach`."""
    templates = TEMPLATES.overlay(loader=PackageLoader("ddpm_trainer", "export/page"))
    text = templates.get_template(PAGE_NAME).render(
        card=card,
        spec=spec,
        model=description,
        base=base_name(spec),
        may_reach=may_reach,
        main=joined_modules("main.js"),
        worker=joined_modules("worker.js"),
    )
    (folder / PAGE_NAME).write_bytes(encode_text(text))


def joined_modules(entry: str) -> str:
    """Return one classic script that does what a module of page/ does, with all that it imports.

    The modules then share one scope, so no two may declare the same name, and an import may not rename.
    """
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = files(__package__).joinpath("page", name).read_text(encoding="utf-8")
            for imported in _IMPORT.findall(source):
                add(imported)
            sources[name] = re.sub(r"(?m)^export ", "", _IMPORT.sub("", source))

    add(entry)
    return "\n".join(['"use strict";', "{", *sources.values(), "}"])
