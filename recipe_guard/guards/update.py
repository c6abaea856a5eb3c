"""The optimizer's step, with or without a gradient scale."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from recipe_guard.runtime.devices import device_of


def current_scale(scaler: Any, model: nn.Module) -> torch.Tensor | float:
    """A tensor under fp16, which tells the guards that a gradient may overflow with nobody to blame."""
    return scaler.scale(torch.ones((), device=device_of(model))) if scaler else 1.0


def update(
    parameters: Sequence[nn.Parameter], optimizer: torch.optim.Optimizer, scaler: Any, max_grad_norm: float | None
) -> None:
    if scaler:
        scaler.unscale_(optimizer)
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()


def lower_the_scale(optimizer: torch.optim.Optimizer, scaler: Any) -> float:
    """Let the scaler find an overflow, which may have been another rank's. Returns the new scale."""
    parameter = next(p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    parameter.grad = torch.full_like(parameter, math.inf)
    scaler.step(optimizer)
    scaler.update()
    return float(scaler.get_scale())
