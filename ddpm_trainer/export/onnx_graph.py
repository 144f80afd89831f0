"""ONNX graphs: of the whole sampler, and of its denoiser alone.

The sampler is a loop over any steps in closed form, and then one over the network's. torch traces the body of each loop
once. So the weights are stored once, and the file's size and the time to write it do not grow with the number of steps.
"""

import logging
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data
from torch import Tensor, nn

from ddpm_trainer.export.onnx_step import Denoise, Palette, SamplerStep, State, probe_arguments, row_of
from ddpm_trainer.export.recurrence import Call, Recurrence
from ddpm_trainer.models.backbones import ClosedForm
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.networks.layers import Block

_OPSET = 18
_LEAST_BYTES_OF_WEIGHTS = 1024  # a smaller constant may decide a shape, and must then be in the graph itself
_CARRIED = (*State._fields, "shuffled")


class _Graph:
    """Nodes and constants under construction, whose names begin with a prefix of their own."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, values: Any, dtype: type = np.float32, name: str | None = None) -> str:
        name = name or f"{self.prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{self.prefix}{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output


def build_graph(model: DiffusionModel, recurrence: Recurrence, given: Mapping[str, Tensor]) -> onnx.ModelProto:
    """Return the graph from `noise` and the `given` conditions, of which these are examples, to `images`."""
    shape = model.noise_shape
    graph = _Graph("")
    inputs = [_images("noise", shape)]
    inputs += [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.numpy().dtype), ["n", *x.shape[1:]])
        for name, x in given.items()
    ]
    if recurrence.noisy_steps:  # an input that has a constant of its name is optional
        inputs.append(helper.make_tensor_value_info("step_noise", TensorProto.FLOAT, ["steps", None, *shape]))
        graph.constant(np.zeros((1, 1, *shape)), name="step_noise")

    def closed_form_of(call: Call) -> ClosedForm | None:
        return model.backbone.closed_form_at(call.half_logsnr)

    # Only the first of these is read before it is written, and the last, which a stochastic sampler shuffles.
    carried = [graph.op("Mul", "noise", graph.constant(recurrence.first_scale)), *["noise"] * (len(_CARRIED) - 1)]
    given = {"noise": torch.zeros(2, *shape), **given}
    for closed_form, group in groupby(recurrence.calls, closed_form_of):
        calls, prefix = list(group), "closed form/" if closed_form else "network/"
        traced = _trace_turn(SamplerStep(model, closed_form), given, row_of(calls[0], model))
        body = _loop_body(traced, prefix, model, calls, list(given), is_stochastic=bool(recurrence.noisy_steps))
        results = [f"{prefix}last_{name}" for name in _CARRIED]
        turns = graph.constant(len(calls), np.int64)
        graph.nodes.append(helper.make_node("Loop", [turns, "", *carried], results, body=body))
        carried = results
    images = carried[_CARRIED.index("images")]
    if model.spec.sampling.palette:
        palette = onnx.compose.add_prefix_graph(build_palette(model).graph, "palette/")
        graph.op("Identity", carried[_CARRIED.index("noisy")], output="palette/images")
        graph.nodes += palette.node
        graph.constants += palette.initializer
        images = graph.op("Div", graph.op("Add", "palette/finished", graph.constant(1)), graph.constant(2))
    graph.op("Identity", images, output="images")

    whole = helper.make_graph(graph.nodes, "sampler", inputs, [_images("images", shape)], graph.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model_gen_version(whole, opset_imports=opsets, producer_name="ddpm-trainer")


def _images(name: str, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", *shape])


def build_denoiser(model: DiffusionModel, closed_form: ClosedForm | None) -> onnx.ModelProto:
    """Return the graph of one call of `Denoise` on one image. Its fixed sizes let a runtime plan it once."""
    examples = probe_arguments(model, half_logsnr=0.0)
    return _trace(Denoise(model, closed_form), examples, ["noisy", "half_logsnr", *examples[2], "hidden"], ["clean"])


def build_palette(model: DiffusionModel) -> onnx.ModelProto:
    """Return the graph of `Palette`, for any number of images."""
    examples, shapes = (torch.zeros(2, *model.noise_shape),), ({0: torch.export.Dim.DYNAMIC},)
    return _trace(Palette(model.spec.sampling.palette), examples, ["images"], ["finished"], shapes)


def take_out_weights(graphs: Iterable[onnx.ModelProto], file_name: str) -> bytes:
    """Make graphs read their weights from one file, and return its content. What they share is in it once."""
    offsets: dict[bytes, int] = {}
    end = 0
    for tensor in (tensor for graph in graphs for tensor in graph.graph.initializer):
        content = tensor.raw_data
        if tensor.data_type == TensorProto.FLOAT and len(content) >= _LEAST_BYTES_OF_WEIGHTS:
            if content not in offsets:
                offsets[content], end = end, end + len(content)
            set_external_data(tensor, file_name, offsets[content], len(content))
            tensor.ClearField("raw_data")
    return b"".join(offsets)


def _trace_turn(step: SamplerStep, given: Mapping[str, Tensor], row: list[float]) -> onnx.GraphProto:
    """Return one turn's graph, for any number of images."""
    *state, fresh_noise = (torch.zeros(2, *step.denoise.model.noise_shape) for _ in _CARRIED)
    rows = {0: torch.export.Dim.DYNAMIC}
    return _trace(
        step,
        (State(*state), dict(given), fresh_noise, torch.tensor(row)),
        inputs=[*State._fields, *given, "fresh_noise", "row"],
        outputs=[f"next_{name}" for name in State._fields],
        dynamic_shapes=(State(*[rows] * len(state)), dict.fromkeys(given, rows), rows, None),  # type: ignore[arg-type]
    ).graph


def _trace(
    module: nn.Module, examples: tuple[Any, ...], inputs: list[str], outputs: list[str], dynamic_shapes: Any = None
) -> onnx.ModelProto:
    """Return a module's graph, without the notes on its source code, which hold this machine's paths."""
    for block in module.modules():
        if isinstance(block, Block):
            block.recompute = False
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    # Without gradients, a backbone may look at its noise levels to skip the network, and a trace cannot branch.
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        program = torch.onnx.export(
            module.eval().requires_grad_(requires_grad=False),
            examples,
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=dynamic_shapes,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    logger.setLevel(level)
    assert program is not None
    traced = program.model_proto
    for node in traced.graph.node:
        node.ClearField("metadata_props")
    return traced


def _loop_body(
    traced: onnx.GraphProto,
    prefix: str,
    model: DiffusionModel,
    calls: Sequence[Call],
    given: Sequence[str],
    *,
    is_stochastic: bool,
) -> onnx.GraphProto:
    """Return a traced turn with what feeds it: its row of the table, its fresh noise, and the outer graph's inputs."""
    traced = onnx.compose.add_prefix_graph(traced, prefix)
    body = _Graph(f"{prefix}loop/")
    turn, goes_on, shuffled = f"{prefix}turn", f"{prefix}goes_on", f"{prefix}shuffled"
    body.op("Gather", body.constant([row_of(call, model) for call in calls]), turn, output=f"{prefix}row")
    for name in given:
        body.op("Identity", name, output=prefix + name)
    if is_stochastic:
        fresh_noise = _shuffle(body, shuffled, model.noise_shape, output=f"{prefix}next_shuffled")
        step = body.op("Gather", body.constant([call.fresh_step for call in calls], np.int64), turn)
        fresh_noise = _unless_given(body, fresh_noise, step)
    else:
        fresh_noise = body.op("Identity", shuffled, output=f"{prefix}next_shuffled")
    body.op("Identity", fresh_noise, output=f"{prefix}fresh_noise")

    def scalar(name: str, kind: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, [])

    still_goes_on = body.op("Identity", goes_on)
    before, after = ([_images(prefix + word + name, model.noise_shape) for name in _CARRIED] for word in ("", "next_"))
    return helper.make_graph(
        [*body.nodes, *traced.node],
        f"{prefix}body",
        inputs=[scalar(turn, TensorProto.INT64), scalar(goes_on, TensorProto.BOOL), *before],
        outputs=[scalar(still_goes_on, TensorProto.BOOL), *after],
        initializer=[*body.constants, *traced.initializer],
    )


def _shuffle(body: _Graph, noise: str, shape: Sequence[int], output: str) -> str:
    """Add a fixed reordering of each image's values, with fixed changes of sign.

    That makes standard normal noise into other such noise, all but uncorrelated with it. So a stochastic sampler needs
    no generator, and an image still depends on its own `noise` alone.
    """
    generator = np.random.default_rng(0)
    order = body.constant(generator.permutation(math.prod(shape)).reshape(shape), np.int32)
    signs = body.constant(generator.choice([-1, 1], shape))
    return body.op("Mul", body.op("Gather", body.op("Flatten", noise), order, axis=1), signs, output=output)


def _unless_given(body: _Graph, fresh_noise: str, step: str) -> str:
    """Add the choice of step_noise[step] in place of `fresh_noise`, unless that input has been left at its zeros."""
    of_first_step = body.op("Gather", "step_noise", body.constant(0, np.int64))
    is_given = body.op("Greater", body.op("ReduceL1", of_first_step, keepdims=0), body.constant(0))
    chosen = body.op("Gather", "step_noise", body.op("Where", is_given, step, body.constant(0, np.int64)))
    return body.op("Where", is_given, chosen, fresh_noise)
