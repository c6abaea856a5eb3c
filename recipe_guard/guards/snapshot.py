"""A copy of all that training changes, kept on the CPU so that it takes no GPU memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


@dataclass(frozen=True)
class TrainingState:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    others: Sequence[Any] = ()  # with a `state_dict`, such as a GradScaler or a running average of the model


class Snapshot:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._weights = _copy(state.model.state_dict())
        self._moments = _copy(state.optimizer.state_dict()["state"])
        self._others = [_copy(other.state_dict()) for other in state.others]

    def restore(self) -> None:
        model, optimizer = self._state.model, self._state.optimizer
        model.load_state_dict(self._weights)
        # The groups hold the learning rate, whose schedule goes on. A CPU optimizer would adopt the tensors themselves.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": _copy(self._moments)})
        for other, saved in zip(self._state.others, self._others, strict=True):
            other.load_state_dict(saved)

    @contextmanager
    def its_weights(self) -> Iterator[None]:
        model = self._state.model
        current = _copy(model.state_dict())
        model.load_state_dict(self._weights)
        try:
            yield
        finally:
            model.load_state_dict(current)


def _copy(nested: Any) -> Any:
    return tree_map(lambda leaf: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf, nested)
