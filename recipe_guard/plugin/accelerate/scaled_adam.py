"""ScaledAdam (Yao et al., 2024) for all of a group's parameters at once.

Adam's step is scaled by each parameter's RMS, and every few steps that RMS takes an Adam step of its own. A scalar has
a fixed scale instead, and a limit. Gradients are clipped by their norm under the same scales.

The state is the recipe's own: the same keys and shapes, as views of a few large tensors. So its checkpoints are stock
ones, and the recipe's code can still take any step. It takes the rare ones that re-estimate the clipping threshold
or warn of a wild gradient.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recipe_guard.plugin.accelerate.parameter_table import ParameterTable
from recipe_guard.runtime.replacement import Function

Settings = dict[str, Any]  # one of the optimizer's `param_groups`

_EARLY_ESTIMATES = (10, 20, 40)  # steps that set the clipping threshold before its first period is over
_WILD = 2.0  # times the threshold
_NO_MORE_BIAS = 0.99
_GREATEST_SIZE_STEP = 0.1


class _Group:
    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        table = self._table = ParameterTable(settings["params"])
        self._owners = [table.parameters[stack.start] for stack in table.stacks]  # a stack's state is under its first
        self._is_scalar, self._scalars = table.sizes == 1, [each for each in table.parameters if each.numel() == 1]
        self._momentum, self._power = table.zeros(), table.zeros()
        self._scale = self._scales_of(table.values(), settings)
        self._size_power = torch.zeros_like(self._scale)
        self._size_gradients = self._scale.new_zeros(settings["size_update_period"], len(self._scale))
        self._updates = [update for stack in table.stacks for update in table.stacked(self._momentum, stack)]
        self._views = [self._state_of(stack) for stack in table.stacks]
        for owner, views in zip(self._owners, self._views, strict=True):
            state = optimizer.state[owner]
            for name in views.keys() & state.keys():
                views[name].copy_(state[name])
            state.update(views, step=state.get("step", 0))

    def _state_of(self, stack: slice) -> dict[str, Tensor]:
        table = self._table
        views = {"delta": table.stacked(self._momentum, stack), "exp_avg_sq": table.stacked(self._power, stack)}
        if (first := table.parameters[stack.start]).numel() > 1:
            shape = (-1, *[1] * first.dim())
            views["param_rms"] = self._scale[stack].view(shape)
            views["scale_exp_avg_sq"] = self._size_power[stack].view(shape)
            views["scale_grads"] = self._size_gradients[:, stack].unflatten(1, shape)
        return views

    def holds_state_of(self, optimizer: Optimizer) -> bool:
        """No longer, once a checkpoint has been loaded."""
        pairs = zip(self._owners, self._views, strict=True)
        return all(optimizer.state[owner].get(name) is view for owner, views in pairs for name, view in views.items())

    def measure(self) -> tuple[Tensor, Tensor]:
        """The gradients, and the norm by which they are clipped."""
        gradients = self._table.gradients()
        return gradients, torch.dot(self._table.sums_of_squares(gradients), self._scale.square()).sqrt_()

    def is_routine(self, optimizer: Optimizer, settings: Settings, norm: float) -> bool:
        state = optimizer.state[self._owners[0]]
        if settings["clipping_scale"] is None or state["step"] == 0:
            return True
        is_estimate = state["step"] % settings["clipping_update_period"] == 0 or state["step"] in _EARLY_ESTIMATES
        return not is_estimate and norm < _WILD * state.get("model_norm_threshold", torch.inf)

    def step(self, optimizer: Optimizer, settings: Settings, gradients: Tensor, norm: float) -> None:
        table, state = self._table, optimizer.state[self._owners[0]]
        step, period, (beta1, beta2) = state["step"], settings["size_update_period"], settings["betas"]
        if settings["clipping_scale"] is not None and step > 0:
            _clip(gradients, norm, state, settings["clipping_update_period"])
        resizes = (step + 1) % period == 0

        scratch = table.values()
        if resizes:
            self._scale.copy_(self._scales_of(scratch, settings))
        self._size_gradients[step % period] = table.sums(scratch.mul_(gradients))

        self._power.mul_(beta2).addcmul_(gradients, gradients, value=1 - beta2)
        unbiased = 1 - beta2 ** (step + 1)
        correction = unbiased**0.5 if unbiased < _NO_MORE_BIAS else 1.0
        gradients /= torch.sqrt(self._power, out=scratch).add_(settings["eps"] * correction)
        del scratch
        scales = table.for_rows(torch.where(self._is_scalar, self._scale, self._scale.clamp(settings["param_min_rms"])))
        self._momentum.mul_(beta1).addcmul_(gradients, scales, value=-settings["lr"] * correction * (1 - beta1))
        if resizes and step > 0:
            growth = table.for_rows(self._growth(settings, (step + 1) // period))
            self._momentum.addcmul_(table.values(), growth, value=1 - beta1)

        torch._foreach_add_(table.parameters, self._updates)
        for scalar in self._scalars:
            scalar.clamp_(-settings["scalar_max"], settings["scalar_max"])
        for owner in self._owners:
            optimizer.state[owner]["step"] = step + 1

    def _scales_of(self, values: Tensor, settings: Settings) -> Tensor:
        rms = (self._table.sums_of_squares(values) / self._table.sizes).sqrt_()
        return rms.masked_fill_(self._is_scalar, settings["scalar_lr_scale"])

    def _growth(self, settings: Settings, count: int) -> Tensor:
        """The share by which each parameter is to grow: Adam's step on its log scale, kept within the RMS's limits."""
        decay = settings["betas"][1] ** settings["size_update_period"]
        self._size_power.lerp_(self._size_gradients.square().mean(0), 1 - decay)
        rate = settings["lr"] * settings["scalar_lr_scale"] * (1 - decay**count) ** 0.5
        growth = -rate * self._size_gradients.sum(0) / (self._size_power.sqrt() + settings["eps"])
        growth.masked_fill_(self._scale < settings["param_min_rms"], 0.0)
        room = settings["param_max_rms"] / self._scale - 1
        return growth.clamp_(-_GREATEST_SIZE_STEP, _GREATEST_SIZE_STEP).minimum(room).masked_fill_(self._is_scalar, 0.0)


def _clip(gradients: Tensor, norm: float, state: dict[str, Any], period: int) -> None:
    if "model_norms" not in state:
        state["model_norms"] = gradients.new_zeros(period)
    state["model_norms"][state["step"] % period].fill_(norm)
    if norm > state.get("model_norm_threshold", torch.inf):
        state["num_clipped"] += 1
        gradients *= state["model_norm_threshold"] / norm


_groups: weakref.WeakKeyDictionary[Optimizer, list[_Group]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def step_at_once(stock_step: Function, optimizer: Optimizer, closure: Function | None = None) -> Any:
    if closure or not all(_fits_a_table(settings["params"]) for settings in optimizer.param_groups):
        return stock_step(optimizer, closure)
    groups = _groups.get(optimizer, [])
    if len(groups) != len(optimizer.param_groups) or not all(group.holds_state_of(optimizer) for group in groups):
        groups = _groups[optimizer] = [_Group(optimizer, settings) for settings in optimizer.param_groups]
    gradients, on_device = zip(*(group.measure() for group in groups), strict=True)
    norms = [float(norm) for norm in on_device]  # the step's one wait for the device
    work = list(zip(groups, optimizer.param_groups, norms, strict=True))
    if not all(group.is_routine(optimizer, settings, norm) for group, settings, norm in work):
        del gradients
        return stock_step(optimizer)
    for (group, settings, norm), own in zip(work, gradients, strict=True):
        group.step(optimizer, settings, own, norm)
    return None


def _fits_a_table(parameters: list[Tensor]) -> bool:
    devices = {each.device for each in parameters}
    is_dense = not any(each.grad is not None and each.grad.is_sparse for each in parameters)
    return len(devices) == 1 and is_dense and all(each.dtype == torch.float32 and each.numel() for each in parameters)


def trial(optimizer_class: Any, step: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Past a period of clipping, with parameters at each of the limits, and one that gets no gradient."""
    values = [torch.randn(3, 50), 5 * torch.randn(3, 50), 1e-6 * torch.randn(7), torch.randn(7), torch.randn(7)]
    values += [torch.tensor(9.995), torch.tensor(0.5)]
    parameters = [nn.Parameter(value.to(device, dtype, copy=True)) for value in values]
    optimizer = optimizer_class(parameters, lr=0.05, clipping_scale=1.0, clipping_update_period=44, betas=(0.9, 0.88))
    thresholds = torch.zeros(50)
    for index in range(len(thresholds)):
        for parameter in parameters[:3] + parameters[4:]:
            noise = (torch.randn(parameter.shape) - 0.5) * (30 if index == 25 else 1 + index % 3 / 2)
            parameter.grad = noise.to(parameter)
        step(optimizer)
        thresholds[index] = max(state.get("model_norm_threshold", 0) for state in optimizer.state.values())
    states = [state for _, state in sorted(optimizer.state_dict()["state"].items())]
    stored = [torch.as_tensor(state[name], dtype=torch.float32) for state in states for name in sorted(state)]
    moves = [parameter.detach().cpu() - value for parameter, value in zip(parameters, values, strict=True)]
    return [*moves, *stored, thresholds]
