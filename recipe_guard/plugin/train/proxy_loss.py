"""Handing a script a loss whose backward pass has already been run.

To bisect or split a batch, the guards must run backward themselves. But the script goes on to scale the loss, to call
`backward`, and sometimes to zero the gradients first. So it gets a stand-in loss, whose `backward` puts them in.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def gradients_set_aside(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """The script may be accumulating them over several batches."""
    earlier = [parameter.grad for parameter in parameters]
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient


def proxy_loss(
    value: float,
    parameters: Sequence[nn.Parameter],
    gradients: list[Tensor | None],
    scale: Tensor | float,
    on_backward: Callable[[], None],
) -> Tensor:
    """`gradients` are those of `scale` times the loss."""

    def install(incoming: Tensor) -> None:
        if present := [gradient for gradient in gradients if gradient is not None]:
            _multiply(present, incoming / scale)  # by 1, unless the script weights the loss
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        gradients[:] = [None] * len(gradients)  # the script keeps its loss through the next forward pass
        on_backward()

    leaf = torch.full((), value, dtype=torch.float32, device=parameters[0].device, requires_grad=True)
    leaf.register_hook(install)
    return leaf.clone()


def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    if factor.is_cuda and torch.__version__ >= "2.1":  # reading the factor would wait for the device
        torch._foreach_mul_(gradients, factor)
    elif (number := float(factor)) != 1:
        torch._foreach_mul_(gradients, number)


def one_gradient(parameters: Sequence[nn.Parameter], value: float) -> list[Tensor | None]:
    """For a step that is not to happen. A GradScaler asserts if it finds no gradient, and backs off at infinity."""
    trained = next(parameter for parameter in parameters if parameter.requires_grad)
    return [torch.full_like(parameter, value) if parameter is trained else None for parameter in parameters]
