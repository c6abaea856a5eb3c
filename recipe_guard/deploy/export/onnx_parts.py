"""The graphs of an export, as the parts of a model: onnxruntime runs their bodies, and torch their last layers."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from recipe_guard.models.transducer import TransducerHead

_NUMPY_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


class Session:
    def __init__(self, graph: onnx.ModelProto) -> None:
        self.metadata = {each.key: each.value for each in graph.metadata_props}
        self._serialized = graph.SerializeToString()

    @cached_property
    def _session(self) -> Any:
        """Made at its first use, since its threads would not survive the fork of a worker."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch has work between the calls
        return onnxruntime.InferenceSession(self._serialized, options, ["CPUExecutionProvider"])

    @cached_property
    def inputs(self) -> list[Any]:
        return list(self._session.get_inputs())

    @cached_property
    def _names(self) -> list[str]:
        return [each.name for each in self.inputs]

    def run(self, *inputs: Any) -> list[Any]:
        """Tensors or arrays, to arrays."""
        arrays = (each.cpu().numpy() if isinstance(each, Tensor) else each for each in inputs)
        return list(self._session.run(None, dict(zip(self._names, arrays, strict=True))))


class ExportedStream:
    """Its states stay arrays from one chunk to the next. There are six for each layer of a Zipformer."""

    def __init__(self, session: Session, sizes: dict[str, int]) -> None:
        self._session, self.sizes, self.metadata = session, sizes, session.metadata
        self.input_frames: int = session.inputs[0].shape[1]
        self.stride_frames = int(session.metadata["decode_chunk_len"])

    def first_states(self, batch_size: int) -> Iterator[tuple[str, Any, int]]:
        for state in self._session.inputs[1:]:
            shape = [batch_size if size == "N" else size for size in state.shape]
            yield state.name, np.zeros(shape, _NUMPY_TYPES[state.type]), state.shape.index("N")

    def encode_chunk(self, features: Tensor, *states: Any) -> tuple[Any, ...]:
        encoded, *next_states = self._session.run(features, *states)
        return torch.from_numpy(encoded).to(features.device), *next_states


class ExportedTransducer(TransducerHead):
    def __init__(self, encoder_projection: nn.Linear, decoder: onnx.ModelProto, output: nn.Linear) -> None:
        super().__init__()
        self.encoder_projection, self.output = encoder_projection, output
        self.decoder_projection, self._decoder = take_last_layer(decoder), Session(decoder)
        self.context_size = int(self._decoder.metadata["context_size"])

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


def _is_alias(node: onnx.NodeProto, weights: dict[str, Any]) -> bool:
    return node.op_type == "Identity" and node.input[0] in weights
