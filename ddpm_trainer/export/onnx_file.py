"""`export --format onnx`: what can be exported, the inputs that the graph takes, and the code that runs it."""

from pathlib import Path

import torch
from torch import Tensor

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.inputs import Task
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.export.recurrence import recurrence_of
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import plan_samples
from ddpm_trainer.networks.layers import Block

ONNX_NAME = "model.onnx"

_MOST_BYTES = 2 * 10**9  # a protocol buffer holds under 2 GiB
_IMAGES_IN_THE_SNIPPET = 4


def write_onnx(model: DiffusionModel, folder: Path) -> str:
    """Write the model's own sampler, and return code that runs it. The model must have no adapters."""
    _refuse_what_cannot_go(model)
    import_extra("onnxscript", "onnx")
    from ddpm_trainer.export.onnx_graph import build_graph

    for module in model.modules():
        if isinstance(module, Block):
            module.recompute = False
    spec = model.spec
    any_request = ConditionRequest(
        class_=list(spec.conditioning.classes[:1]), input="any" if spec.conditioning.inputs else None
    )
    recurrence = recurrence_of(model, plan_samples(model, 1, 0, spec.sampling, any_request))
    graph = build_graph(model.requires_grad_(requires_grad=False), recurrence, _example_conditions(spec))
    (folder / ONNX_NAME).write_bytes(graph.SerializeToString())
    return _snippet(spec)


def _refuse_what_cannot_go(model: DiffusionModel) -> None:
    if model.spec.is_pipeline:
        raise TrainerError("--format onnx is for our own networks, not a diffusers model. Use --format diffusers.")
    if model.spec.autoencoder:
        raise TrainerError("--format onnx cannot hold the autoencoder of a --vae model. Use --format safetensors.")
    if sum(parameter.nbytes for parameter in model.parameters()) > _MOST_BYTES:
        raise TrainerError("--format onnx holds up to 2 GB of weights, and this model has more.")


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
