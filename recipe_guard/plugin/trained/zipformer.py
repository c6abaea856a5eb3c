"""What is special to Zipformer at inference: its export, whole or in chunks, and a faster subsampling on a CPU."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe_guard.common.errors import UsageError
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.replacement import Function, Replacement

_POINTS_AT_A_TIME = 512  # of time and frequency, so that their hidden activations stay in the cache
_FRAMES_BEYOND_A_CHUNK = 13  # of input: subsampling uses up 7, and the ConvNeXt block looks 6 ahead
# Each layer's caches, in the encoder's order, with the axis of the batch.
_CACHES = {"key": 1, "nonlin_attn": 1, "val1": 1, "val2": 1, "conv1": 0, "conv2": 0}


def require_zipformer(recipe: Path) -> None:
    """By the recipe's source, so that run.sh can ask before it trains."""
    if not (source := recipe / "zipformer.py").is_file() or b"class Zipformer2(" not in source.read_bytes():
        raise UsageError(
            f"{recipe} has no Zipformer2, the only encoder of icefall's that can be exported here. "
            "Run that recipe's own export-onnx.py under `recipe-guard exec`."
        )


def forget_positions(encoder: Any) -> None:
    """A trace would store the table of positions, which ends at 40 s. Without one, it records how to compute them."""
    for module in encoder.modules():
        if hasattr(module, "extend_pe"):
            module.pe = None


def has_one_chunking(encoder: Any) -> bool:
    """In training it draws from several, and it may have trained without a limit."""
    sizes = (*encoder.chunk_size, *encoder.left_context_frames)
    return len(sizes) == 2 and min(sizes) > 0


class StreamingZipformer:
    def __init__(self, model: Any, chunk_size: int | None, left_context_frames: int | None) -> None:
        """Sets the model itself to these chunks, so that it decodes as the export will."""
        self._subsampling, self._encoder = model.encoder_embed, model.encoder
        self.chunk_size = chunk_size or self._encoder.chunk_size[0]
        left = left_context_frames or self._encoder.left_context_frames[0]
        if min(self.chunk_size, left) < 0:
            raise UsageError("This model trained without a limit. Name both --chunk-size and --left-context-frames.")
        self.left_context_frames = max(left // self.chunk_size, 1) * self.chunk_size  # as its attention mask has it
        self._check_sizes()
        self._encoder.chunk_size, self._encoder.left_context_frames = (self.chunk_size,), (self.left_context_frames,)
        self.sizes = {"chunk_size": self.chunk_size, "left_context_frames": self.left_context_frames}
        self.stride_frames = 2 * self.chunk_size
        self.input_frames = self.stride_frames + _FRAMES_BEYOND_A_CHUNK
        self.metadata = self._describe()

    def _describe(self) -> dict[str, Any]:
        encoder = self._encoder
        by_stack = {
            "num_encoder_layers": encoder.num_encoder_layers,
            "encoder_dims": encoder.encoder_dim,
            "cnn_module_kernels": encoder.cnn_module_kernel,
            "left_context_len": [self.left_context_frames // factor for factor in encoder.downsampling_factor],
            "query_head_dims": encoder.query_head_dim,
            "value_head_dims": encoder.value_head_dim,
            "num_heads": encoder.num_heads,
        }
        lists = {name: ",".join(map(str, values)) for name, values in by_stack.items()}
        return {"T": self.input_frames, "decode_chunk_len": self.stride_frames} | lists

    def first_states(self, batch_size: int) -> Iterator[tuple[str, Tensor, int]]:
        device = device_of(self._encoder)
        caches = iter(self._encoder.get_init_states(batch_size, device))
        for layer in range(sum(self._encoder.num_encoder_layers)):
            yield from ((f"cached_{kind}_{layer}", next(caches), axis) for kind, axis in _CACHES.items())
        yield "embed_states", self._subsampling.get_init_states(batch_size, device), 0
        yield "processed_lens", torch.zeros(batch_size, dtype=torch.int64, device=device), 0

    def encode_chunk(self, features: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        *caches, subsampling_cache, frames_done = states
        if torch.jit.is_tracing():
            forget_positions(self._encoder)
        lengths = torch.full_like(frames_done, self.input_frames)
        x, lengths, subsampling_cache = self._subsampling.streaming_forward(features, lengths, subsampling_cache)
        positions = frames_done.unsqueeze(1) + torch.arange(-self.left_context_frames, self.chunk_size, device=x.device)
        x, _, caches = self._encoder.streaming_forward(x.transpose(0, 1), lengths, caches, positions < 0)
        return x.transpose(0, 1), *caches, subsampling_cache, frames_done + lengths

    def _check_sizes(self) -> None:
        factors, kernels = self._encoder.downsampling_factor, self._encoder.cnn_module_kernel
        if self.chunk_size % (step := max(*factors, self._encoder.output_downsampling_factor)):
            raise UsageError(f"--chunk-size is {self.chunk_size}, and this model needs a multiple of {step}.")
        reach = max(kernel // 2 * factor for kernel, factor in zip(kernels, factors, strict=True))
        if self.left_context_frames < reach:
            raise UsageError(
                f"--left-context-frames comes to {self.left_context_frames} in whole chunks, and this model's "
                f"convolutions need at least {reach}."
            )


def speed_up_subsampling(model: nn.Module) -> None:
    """Its ConvNeXt block waits on memory for most of its time. A model without that block is left as it is."""
    subsampling: Any = getattr(model, "encoder_embed", None)
    if (block := getattr(subsampling, "convnext", None)) is None:
        return
    subsampling.to(memory_format=torch.channels_last)
    stock = block.forward

    def trial(function: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        with torch.no_grad():
            return [function(torch.randn(2, block.depthwise_conv.in_channels, 20, 19))]

    faster = Replacement("ConvNeXt", stock, partial(_convnext_in_parts, block), trial)
    block.forward = lambda x: stock(x) if x.device.type != "cpu" or torch.jit.is_tracing() else faster(x)


def _convnext_in_parts(block: Any, x: Tensor) -> Tensor:
    up, down = ((layer.weight.flatten(1), layer.bias) for layer in (block.pointwise_conv1, block.pointwise_conv2))
    points = block.depthwise_conv(x).permute(0, 2, 3, 1).flatten(0, 2)
    parts = [
        functional.linear(block.activation(functional.linear(part, *up)), *down)
        for part in points.split(_POINTS_AT_A_TIME)
    ]
    return x + torch.cat(parts).view(x.size(0), *x.shape[2:], -1).permute(0, 3, 1, 2)
