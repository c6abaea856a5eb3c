"""The graphs of an export, as the parts of a model: onnxruntime runs their bodies, and torch their last layers."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from recipe_guard.models.transducer import TransducerHead


class Session:
    def __init__(self, graph: onnx.ModelProto | Path, batch_size: int | None = None) -> None:
        """With a fixed `batch_size`, onnxruntime works out a graph's shapes once, and not in every call."""
        self._batch_size = batch_size
        self._source = graph if isinstance(graph, Path) else graph.SerializeToString()

    @cached_property
    def _session(self) -> Any:
        """Made at its first use, since its threads would not survive the fork of a worker."""
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch has work between the calls
        if self._batch_size:
            options.add_free_dimension_override_by_name("N", self._batch_size)
        return onnxruntime.InferenceSession(self._source, options, ["CPUExecutionProvider"])

    @cached_property
    def _names(self) -> list[str]:
        return [each.name for each in self._session.get_inputs()]

    def run(self, *inputs: Any) -> list[Any]:
        """Tensors or arrays, to arrays."""
        arrays = (each.cpu().numpy() if isinstance(each, Tensor) else each for each in inputs)
        return list(self._session.run(None, dict(zip(self._names, arrays, strict=True))))


class ExportedStream(Session):
    """Its states stay arrays from one chunk to the next. There are six for each layer of a Zipformer."""

    def __init__(self, graph: onnx.ModelProto, sizes: dict[str, int], batch_size: int | None = None) -> None:
        super().__init__(graph, batch_size)
        self.sizes, self.metadata = sizes, _metadata(graph)
        self.input_frames, self.stride_frames = int(self.metadata["T"]), int(self.metadata["decode_chunk_len"])
        self._states = {each.name: _shape_and_type(each.type.tensor_type) for each in graph.graph.input[1:]}

    def for_one_stream(self) -> "ExportedStream":
        assert isinstance(self._source, bytes)
        return ExportedStream(onnx.load_from_string(self._source), self.sizes, batch_size=1)

    def first_states(self, batch_size: int) -> Iterator[tuple[str, Any, int]]:
        for name, (shape, dtype) in self._states.items():
            yield name, np.zeros([batch_size if size == "N" else size for size in shape], dtype), shape.index("N")

    def encode_chunk(self, features: Tensor, *states: Any) -> tuple[Any, ...]:
        encoded, *next_states = self.run(features, *states)
        return torch.from_numpy(encoded).to(features.device), *next_states


class ExportedTransducer(TransducerHead):
    def __init__(self, encoder_projection: nn.Linear, decoder: onnx.ModelProto, output: nn.Linear) -> None:
        super().__init__()
        self.encoder_projection, self.output = encoder_projection, output
        self.decoder_projection, self._decoder = take_last_layer(decoder), Session(decoder)
        self.context_size = int(_metadata(decoder)["context_size"])

    def decoder(self, contexts: Tensor) -> Tensor:
        (decoded,) = self._decoder.run(contexts.reshape(-1, self.context_size))
        return torch.from_numpy(decoded).to(contexts.device).view(*contexts.shape[:-1], -1)


def take_last_layer(model: onnx.ModelProto) -> nn.Linear:
    """Cut the linear layer that makes the first output from a graph, whose first output becomes that layer's input."""
    graph = model.graph
    producers, weights = {node.output[0]: node for node in graph.node}, {each.name: each for each in graph.initializer}
    # The tracer stores equal weights once.
    weights |= {node.output[0]: weights[node.input[0]] for node in graph.node if _is_alias(node, weights)}
    name, parameters = graph.output[0].name, list[Tensor]()
    while len(parameters) < 2:
        graph.node.remove(node := producers[name])
        parameters += [
            torch.tensor(onnx.numpy_helper.to_array(weights[each])) for each in node.input if each in weights
        ]
        (name,) = (each for each in node.input if each not in weights)
    graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    bias, matrix = sorted(parameters, key=Tensor.dim)
    matrix = matrix.T if node.op_type == "MatMul" else matrix  # a Gemm has it as torch does
    layer = nn.Linear(matrix.size(1), matrix.size(0)).requires_grad_(False)
    layer.load_state_dict({"weight": matrix, "bias": bias})
    return layer


def _metadata(graph: onnx.ModelProto) -> dict[str, Any]:
    return {each.key: each.value for each in graph.metadata_props}


def _shape_and_type(tensor: onnx.TypeProto.Tensor) -> tuple[list[Any], Any]:
    """An axis whose size varies has its name."""
    shape = [axis.dim_param or axis.dim_value for axis in tensor.shape.dim]
    return shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def _is_alias(node: onnx.NodeProto, weights: dict[str, Any]) -> bool:
    return node.op_type == "Identity" and node.input[0] in weights
