"""`export --format onnx`: what can be exported, the inputs that the graph takes, and the code that runs it."""

from pathlib import Path

import torch
from torch import Tensor

from ddpm_trainer.config.inputs import Task
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.export.recurrence import own_recurrence
from ddpm_trainer.models.diffusion_model import DiffusionModel

ONNX_NAME = "model.onnx"

_MOST_BYTES = 2 * 10**9  # a protocol buffer holds under 2 GiB
_IMAGES_IN_THE_SNIPPET = 4


def write_onnx(model: DiffusionModel, folder: Path) -> str:
    """Write the model's own sampler, and return code that runs it. The model must have no adapters."""
    from ddpm_trainer.export.onnx_graph import build_graph

    graph = build_graph(model, own_recurrence(model), _example_conditions(model.spec))
    (folder / ONNX_NAME).write_bytes(graph.SerializeToString())
    return _snippet(model.spec)


def refuse_what_onnx_cannot_hold(model: DiffusionModel, kind: str) -> None:
    """Refuse a model that cannot be traced. `kind` is the format that was asked for."""
    if model.spec.is_pipeline:
        raise TrainerError(f"--format {kind} is for our own networks, not a diffusers model. Use --format diffusers.")
    if model.spec.autoencoder:
        raise TrainerError(f"--format {kind} cannot hold the autoencoder of a --vae model. Use --format safetensors.")
    if sum(parameter.nbytes for parameter in model.parameters()) > _MOST_BYTES:
        raise TrainerError(f"--format {kind} holds up to 2 GB of weights, and this model has more.")
    import_extra("onnxscript", "onnx")
    own_recurrence(model)  # which refuses a sampler of too many steps


def _example_conditions(spec: ModelSpec) -> dict[str, Tensor]:
    """Return two rows of each of the graph's inputs besides the noise."""
    given = {"label": torch.zeros(2, dtype=torch.int64)} if spec.conditioning.classes else {}
    if inputs := spec.conditioning.inputs:
        size = [side // inputs.factor for side in spec.image.image_size]
        given["input"] = torch.zeros(2, inputs.condition_channels, *size)
        if inputs.task is Task.INPAINT:
            given["mask"] = torch.zeros(2, 1, *size)
    return given


def _snippet(spec: ModelSpec) -> str:
    count = _IMAGES_IN_THE_SNIPPET
    notes = {
        "label": "the numbers of the classes, from 0",
        "input": "put your pictures here, in 0..1",
        "mask": "1 where a pixel is to be painted, and 0 where it stays",
    }
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "",
        f'session = onnxruntime.InferenceSession("{ONNX_NAME}")',
        f'inputs = {{"noise": np.random.default_rng(0).standard_normal({(count, *spec.image.shape)}, np.float32)}}',
    ]
    for name, example in _example_conditions(spec).items():
        shape, dtype = (count, *example.shape[1:]), example.numpy().dtype
        lines.append(f'inputs["{name}"] = np.zeros({shape}, np.{dtype})  # {notes[name]}')
    return "\n".join([*lines, "(images,) = session.run(None, inputs)  # [n, channels, height, width] in 0..1"])
