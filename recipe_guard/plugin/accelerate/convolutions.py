"""Taking a model's depthwise convolutions away from cuDNN."""

import functools
import logging

import torch
from torch import Tensor, nn

from recipe_guard.common.console import plural, some
from recipe_guard.models.depthwise import convolve_without_cudnn, is_depthwise
from recipe_guard.runtime.replacement import Function, Replacement, output_and_gradients

log = logging.getLogger(__name__)


def replace_depthwise_convolutions(model: nn.Module) -> None:
    replacement = Replacement("Depthwise convolution", _stock, convolve_without_cudnn, _trial)
    layers = {name: layer for name, layer in model.named_modules() if is_depthwise(layer)}
    unusual = [name for name, layer in layers.items() if not _is_plain(layer)]
    for name in layers.keys() - unusual:
        vars(layers[name])["forward"] = functools.partial(replacement, layer=layers[name])
    if replaced := len(layers) - len(unusual):
        log.info(f"Accelerated: {plural(replaced, 'depthwise convolution')}, without cuDNN.")
    if unusual:
        log.info(f"Not accelerated, for a forward pass or a padding of their own: {some(unusual)}.")


def _is_plain(layer: nn.Module) -> bool:
    is_torchs = type(layer) in (nn.Conv1d, nn.Conv2d) and "forward" not in vars(layer)
    return is_torchs and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _stock(x: Tensor, layer: nn.Module) -> Tensor:
    return type(layer).forward(layer, x)


def _trial(convolve: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    results = []
    for layer, shape in [
        (nn.Conv1d(6, 6, 5, padding=2, groups=6), (2, 6, 11)),
        (nn.Conv2d(3, 6, (3, 5), stride=(1, 2), padding=(1, 0), groups=3), (2, 3, 7, 9)),
    ]:
        layer.to(device, torch.float32 if torch.is_autocast_enabled() else dtype)
        x = torch.randn(shape).to(device, dtype)
        results += output_and_gradients(lambda x, *_, layer=layer: convolve(x, layer), x, *layer.parameters())
    return results
