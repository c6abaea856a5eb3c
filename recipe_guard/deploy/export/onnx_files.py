"""Tracing a function of a model into an ONNX file, and quantising one."""

import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

Axes = dict[int, str]  # those whose size varies

_OPSET = 17  # the last that torch 1.13 writes, and the first with a single operator for layer normalisation
# icefall's modules are written for the tracing exporter, which is no longer torch's default.
_BY_TRACING: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}


@dataclass(frozen=True)
class Graph:
    """sherpa-onnx goes by the order of the inputs and the outputs. The names are icefall's."""

    function: Callable[..., Any]
    inputs: Mapping[str, tuple[Tensor, Axes]]  # with an example of each
    outputs: Mapping[str, Axes]
    metadata: Mapping[str, Any] = field(default_factory=dict)


class _WithWeights(nn.Module):
    def __init__(self, function: Callable[..., Any], weights: nn.Module) -> None:
        super().__init__()
        self.function, self.model = function, weights

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@torch.no_grad()
def write_graph(graph: Graph, weights: nn.Module, path: Path) -> None:
    """Only those of the `weights` that the graph uses are stored."""
    with warnings.catch_warnings(action="ignore"):  # the tracer's doubts, which the comparison settles
        torch.onnx.export(
            _WithWeights(graph.function, weights).eval(),
            tuple(example for example, _ in graph.inputs.values()),
            str(path),
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            dynamic_axes={name: axes for name, (_, axes) in graph.inputs.items()} | dict(graph.outputs),
            opset_version=_OPSET,
            **_BY_TRACING,
        )
    written = onnx.load(path)
    onnx.helper.set_model_props(written, {name: str(value) for name, value in graph.metadata.items()})
    onnx.save(written, path)


def quantize(source: Path, target: Path) -> None:
    """Convolutions stay as they are: onnxruntime's 8-bit ones are slower."""
    logging.disable(logging.WARNING)  # it gives the root logger advice for each file
    try:
        quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gather"], weight_type=QuantType.QInt8)
    finally:
        logging.disable(logging.NOTSET)
