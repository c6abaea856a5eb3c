"""A trained model, cut into the graphs that sherpa-onnx runs, and each traced into an ONNX file."""

import logging
import shutil
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn
from torch.nn import functional

from recipe_guard.common.features import FRAME_SAMPLES, NUM_MEL_BINS
from recipe_guard.decode.streaming import StreamingEncoder
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.export.onnx_parts import ExportedStream
from recipe_guard.deploy.export.sherpa import WAVEFORM_TYPE, WEIGHTS_SUFFIX

Axes = dict[int, str]  # those whose size varies

_OPSET = 17  # the last that torch 1.13 writes, and the first with a single operator for layer normalisation
# icefall's modules are written for the tracing exporter, which is no longer torch's default.
_BY_TRACING: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
_LARGEST_FILE_BYTES = 2_000_000_000  # ONNX holds 2 GiB
_BATCH, _BATCH_AND_TIME = {0: "N"}, {0: "N", 1: "T"}
_EXAMPLE_LENGTHS = (105, 90)  # 49 frames in a Zipformer, an odd number, so that the trace records how each stack pads
_MOST_PARAMETERS_TO_TRACE = 10**7  # for a stream. A larger model takes long to trace, and gains less
_TRACER = threading.Lock()  # it has global state


@dataclass(frozen=True)
class Graph:
    """sherpa-onnx goes by the order of the inputs and the outputs. The names are icefall's."""

    function: Callable[..., Any]
    inputs: Mapping[str, tuple[Tensor, Axes]]  # with an example of each
    outputs: Mapping[str, Axes]
    metadata: Mapping[str, Any] = field(default_factory=dict)


def graphs_of(model: TrainedModel, head: str, streaming: StreamingEncoder | None) -> dict[str, Graph]:
    """By the argument of sherpa-onnx that names each."""
    if model.sherpa_onnx_type == WAVEFORM_TYPE:
        return {"model": _of_a_waveform(model)}
    encoder = _chunk_encoder(streaming, model.sherpa_onnx_type) if streaming else _whole_encoder(model)
    if head == "ctc":
        kind = {} if streaming else {"model_type": "zipformer2_ctc"}  # sherpa-onnx's name for this signature
        return {"model": _followed_by(encoder, model.ctc_log_probs, "log_probs", kind)}

    transducer, blank = model.transducer, model.tokenizer.blank_id

    def decoder(contexts: Tensor) -> Tensor:
        # sherpa-onnx has -1 before the start, where a `TransducerHead` has blanks.
        return transducer.decoder_projection(transducer.decoder(contexts.clamp(min=blank)))

    contexts = torch.full((len(_EXAMPLE_LENGTHS), transducer.context_size), blank)
    decoded = decoder(contexts).detach()
    sizes = {"vocab_size": len(model.tokenizer), "context_size": transducer.context_size}
    joined = {"encoder_out": (decoded.clone(), _BATCH), "decoder_out": (decoded, _BATCH)}
    return {
        "encoder": _followed_by(encoder, transducer.encoder_projection, "encoder_out", {}),
        "decoder": Graph(decoder, {"y": (contexts, _BATCH)}, {"decoder_out": _BATCH}, sizes),
        "joiner": Graph(transducer.joiner, joined, {"logit": _BATCH}, {"joiner_dim": decoded.size(1)}),
    }


def _whole_encoder(model: TrainedModel) -> Graph:
    def of_any_length(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """A clip that vanished in subsampling would make sherpa-onnx raise."""
        lengths = lengths.clamp(min=model.shortest_frames)
        silence = features.new_full((features.size(0), model.shortest_frames, NUM_MEL_BINS), model.front_end.padding)
        return model.trace_encoder(torch.cat([features, silence], 1)[:, : lengths.max()], lengths)

    features = torch.zeros(len(_EXAMPLE_LENGTHS), max(_EXAMPLE_LENGTHS), NUM_MEL_BINS)
    inputs = {"x": (features, _BATCH_AND_TIME), "x_lens": (torch.tensor(_EXAMPLE_LENGTHS), _BATCH)}
    outputs = {"encoded": {0: "N", 1: "T_out"}, "encoder_out_lens": _BATCH}
    return Graph(of_any_length, inputs, outputs, {"model_type": model.sherpa_onnx_type})


def _of_a_waveform(model: TrainedModel) -> Graph:
    def log_probs(samples: Tensor) -> Tensor:
        """sherpa-onnx gives it one utterance at a time, of any length. The model takes whole rows."""
        count = (torch.ones_like(samples, dtype=torch.int64).sum() + FRAME_SAMPLES // 2) // FRAME_SAMPLES
        count = count.clamp(min=model.shortest_frames)
        padded = functional.pad(samples, (0, model.shortest_frames * FRAME_SAMPLES))
        rows = padded[:, : count * FRAME_SAMPLES].reshape(1, -1, FRAME_SAMPLES)
        return model.ctc_log_probs(model.trace_encoder(rows, count[None])[0])

    example = torch.zeros(1, _EXAMPLE_LENGTHS[0] * FRAME_SAMPLES)
    return Graph(log_probs, {"x": (example, {1: "samples"})}, {"log_probs": {1: "T_out"}})


def _chunk_encoder(streaming: StreamingEncoder, model_type: str) -> Graph:
    batch_size = len(_EXAMPLE_LENGTHS)
    states = {name: (state, {axis: "N"}) for name, state, axis in streaming.first_states(batch_size)}
    inputs = {"x": (torch.zeros(batch_size, streaming.input_frames, NUM_MEL_BINS), _BATCH)} | states
    outputs = {"encoded": _BATCH} | {f"new_{name}": axes for name, (_, axes) in states.items()}
    return Graph(streaming.encode_chunk, inputs, outputs, {"model_type": model_type} | streaming.metadata)


def _followed_by(encoder: Graph, layer: Callable[[Tensor], Tensor], output: str, metadata: dict[str, Any]) -> Graph:
    def function(*inputs: Tensor) -> tuple[Tensor, ...]:
        encoded, *rest = encoder.function(*inputs)
        return layer(encoded), *rest

    outputs = {output if name == "encoded" else name: axes for name, axes in encoder.outputs.items()}
    return replace(encoder, function=function, outputs=outputs, metadata={**encoder.metadata, **metadata})


class _WithWeights(nn.Module):
    def __init__(self, function: Callable[..., Any], weights: nn.Module) -> None:
        super().__init__()
        self.function, self.model = function, weights

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@torch.no_grad()
def write_graph(graph: Graph, weights: nn.Module, path: Path) -> None:
    """Only those of the `weights` that the graph uses are stored."""
    # The tracer's doubts are settled by the comparison. A large model's weights come as many files.
    with warnings.catch_warnings(action="ignore"), TemporaryDirectory(dir=path.parent) as scratch:
        torch.onnx.export(
            _WithWeights(graph.function, weights).eval(),
            tuple(example for example, _ in graph.inputs.values()),
            traced := f"{scratch}/graph.onnx",
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            dynamic_axes={name: axes for name, (_, axes) in graph.inputs.items()} | dict(graph.outputs),
            opset_version=_OPSET,
            **_BY_TRACING,
        )
        is_large = sum(file.stat().st_size for file in Path(scratch).iterdir()) > _LARGEST_FILE_BYTES
        written = onnx.load(traced)
    onnx.helper.set_model_props(written, {name: str(value) for name, value in graph.metadata.items()})
    onnx.save(written, path, save_as_external_data=is_large, location=(beside := path.with_suffix(WEIGHTS_SUFFIX)).name)
    if is_large:
        shutil.copymode(path, beside)  # onnx lets only the owner read it


def fastest_for_streams(model: TrainedModel, streaming: StreamingEncoder) -> StreamingEncoder:
    """On a chunk, torch spends most of a small model's time starting operations. onnxruntime takes a third as long."""
    if isinstance(streaming, ExportedStream):
        return streaming.for_one_stream()
    is_small = sum(parameter.numel() for parameter in model.module.parameters()) <= _MOST_PARAMETERS_TO_TRACE
    if model.device.type != "cpu" or not is_small:
        return streaming
    with _TRACER, TemporaryDirectory() as folder:
        write_graph(_chunk_encoder(streaming, ""), model.module, path := Path(folder, "encoder.onnx"))
        return ExportedStream(onnx.load(path), streaming.sizes, batch_size=1)


def quantize(source: Path, target: Path) -> None:
    """Convolutions stay as they are: onnxruntime's 8-bit ones are slower."""
    logging.disable(logging.WARNING)  # it gives the root logger advice for each file
    try:
        quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gather"], weight_type=QuantType.QInt8)
    finally:
        logging.disable(logging.NOTSET)
