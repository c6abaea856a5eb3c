"""A trained model, cut into the graphs that sherpa-onnx runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recipe_guard.common.feasibility import BLANK_ID, SHORTEST_INPUT_FRAMES
from recipe_guard.common.features import NUM_MEL_BINS, SILENCE
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.export.onnx_files import Graph
from recipe_guard.plugin.trained.icefall_model import IcefallModel
from recipe_guard.plugin.trained.zipformer_tracing import StreamingZipformer, encode_whole

_BATCH, _BATCH_AND_TIME = {0: "N"}, {0: "N", 1: "T"}
_EXAMPLE_LENGTHS = (105, 90)  # 49 frames in a Zipformer, for `encode_whole`


def graphs_of(model: TrainedModel, head: str, streaming: StreamingZipformer | None) -> dict[str, Graph]:
    """By the argument of sherpa-onnx that names each."""
    encoder = _chunk_encoder(streaming) if streaming else _whole_encoder(model)
    if head == "ctc":
        kind = {} if streaming else {"model_type": "zipformer2_ctc"}  # sherpa-onnx's name for this signature
        return {"model": _followed_by(encoder, model.ctc_log_probs, "log_probs", kind)}

    transducer = model.transducer

    def decoder(contexts: Tensor) -> Tensor:
        # sherpa-onnx has -1 before the start, where a `TransducerHead` has blanks.
        return transducer.decoder_projection(transducer.decoder(contexts.clamp(min=BLANK_ID)))

    contexts = torch.full((len(_EXAMPLE_LENGTHS), transducer.context_size), BLANK_ID)
    decoded = decoder(contexts).detach()
    sizes = {"vocab_size": len(model.tokenizer), "context_size": transducer.context_size}
    joined = {"encoder_out": (decoded.clone(), _BATCH), "decoder_out": (decoded, _BATCH)}
    return {
        "encoder": _followed_by(encoder, transducer.encoder_projection, "encoder_out", {}),
        "decoder": Graph(decoder, {"y": (contexts, _BATCH)}, {"decoder_out": _BATCH}, sizes),
        "joiner": Graph(transducer.joiner, joined, {"logit": _BATCH}, {"joiner_dim": decoded.size(1)}),
    }


def _whole_encoder(model: TrainedModel) -> Graph:
    is_zipformer = isinstance(model, IcefallModel)
    encode = partial(encode_whole, model) if isinstance(model, IcefallModel) else model.forward_encoder

    def of_any_length(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """A clip that vanished in subsampling would make sherpa-onnx raise."""
        lengths = lengths.clamp(min=SHORTEST_INPUT_FRAMES)
        silence = features.new_full((features.size(0), SHORTEST_INPUT_FRAMES, NUM_MEL_BINS), SILENCE)
        return encode(torch.cat([features, silence], 1)[:, : lengths.max()], lengths)

    features = torch.zeros(len(_EXAMPLE_LENGTHS), max(_EXAMPLE_LENGTHS), NUM_MEL_BINS)
    inputs = {"x": (features, _BATCH_AND_TIME), "x_lens": (torch.tensor(_EXAMPLE_LENGTHS), _BATCH)}
    outputs = {"encoded": {0: "N", 1: "T_out"}, "encoder_out_lens": _BATCH}
    return Graph(of_any_length, inputs, outputs, {"model_type": "zipformer2" if is_zipformer else "conformer"})


def _chunk_encoder(streaming: StreamingZipformer) -> Graph:
    batch_size = len(_EXAMPLE_LENGTHS)
    states = {name: (state, {axis: "N"}) for name, state, axis in streaming.first_states(batch_size)}
    inputs = {"x": (torch.zeros(batch_size, streaming.input_frames, NUM_MEL_BINS), _BATCH)} | states
    outputs = {"encoded": _BATCH} | {f"new_{name}": axes for name, (_, axes) in states.items()}
    return Graph(streaming.encode_chunk, inputs, outputs, {"model_type": "zipformer2"} | streaming.metadata)


def _followed_by(encoder: Graph, layer: Callable[[Tensor], Tensor], output: str, metadata: dict[str, Any]) -> Graph:
    def function(*inputs: Tensor) -> tuple[Tensor, ...]:
        encoded, *rest = encoder.function(*inputs)
        return layer(encoded), *rest

    outputs = {output if name == "encoded" else name: axes for name, axes in encoder.outputs.items()}
    return replace(encoder, function=function, outputs=outputs, metadata={**encoder.metadata, **metadata})
