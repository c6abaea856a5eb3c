"""Zipformer's Whitener (Yao et al., 2024, appendix A.3), with its gradient in closed form and no wait for the device.

X is a group's centred frames, and C is XᵀX over the mean of all groups' diagonals. The metric is the mean of the
diagonal of C², and its gradient is a multiple of X (C - metric I). At or above the limit that is added to the incoming
gradient, at a set share of its norm.

The metric also decides how likely the module is to act next time. That can wait until the backward pass has ended,
when one read serves every module.
"""

import functools
import logging
import random
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recipe_guard.runtime.replacement import Function, output_and_gradients

_TINY = 1e-20
_LOGGED_SHARE = 0.005  # as in the recipe, whose random draws these are too: one seed gives one run with either


class WhitenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, module: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.module = module
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (x,), (gradient,), module = ctx.saved_tensors, gradients, ctx.module
        with torch.autocast(x.device.type, enabled=False):
            metric, direction = _metric_and_direction(x, module.num_groups)
        logged_limit = float(module.whitening_limit) if random.random() < _LOGGED_SHARE else None
        limit = float(module.whitening_limit)
        _read_after_backward(_Measurement(module, metric, limit, x.size(-1), logged_limit))
        share = (_norm(gradient) / _norm(direction).add_(_TINY)).masked_fill_(metric < limit, 0.0)
        scale = float(module.grad_scale)
        return torch.addcmul(gradient, direction, share, value=scale, out=torch.empty_like(gradient)), None


def _metric_and_direction(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    frames = x.reshape(-1, groups, x.size(-1) // groups)
    centred = (frames - frames.mean(0, dtype=torch.float32)).transpose(0, 1)
    covariance = torch.bmm(centred.mT, centred)
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    covariance /= diagonal.mean().add_(_TINY**0.5)
    metric = covariance.square().sum().div_(x.size(-1))
    diagonal -= metric
    return metric, torch.bmm(centred, covariance).transpose(0, 1).reshape(x.shape)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


@dataclass
class _Measurement:
    module: Any
    metric: Tensor
    limit: float
    channels: int
    logged_limit: float | None

    def apply(self, metric: float) -> None:
        module = self.module
        module.prob = module.min_prob if metric < self.limit else module.max_prob
        if self.logged_limit is not None:
            logging.info(
                f"Whitening: name={module.name}, num_groups={module.num_groups}, num_channels={self.channels}, "
                f"metric={metric:.2f} vs. limit={self.logged_limit}"
            )


_unread: list[weakref.ref[_Measurement]] = []


def _read_after_backward(measurement: _Measurement) -> None:
    # Only the callback keeps it alive, so those of a backward pass that fails are forgotten with it.
    _unread.append(weakref.ref(measurement))
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_read_all, measurement))


def _read_all(kept_alive: _Measurement) -> None:
    measurements = [measurement for reference in _unread if (measurement := reference())]
    _unread.clear()
    if measurements:
        metrics = torch.stack([measurement.metric for measurement in measurements]).tolist()
        for measurement, metric in zip(measurements, metrics, strict=True):
            measurement.apply(metric)


def trial(whiten: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    x = (torch.randn(6, 20, 16) + torch.randn(6, 20, 1) * torch.randn(16) + 0.5).to(device, dtype)
    results = []
    for groups, limit in [(1, 1.1), (4, 1.1), (1, 17.0)]:  # no metric exceeds the number of channels
        module = SimpleNamespace(num_groups=groups, whitening_limit=limit, grad_scale=0.5, name="trial")
        vars(module).update(prob=0.5, min_prob=0.1, max_prob=0.9)
        results += [*output_and_gradients(whiten, x, module), torch.tensor(module.prob)]
    return results
