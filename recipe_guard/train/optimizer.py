"""The optimizers: Muon for our Conformer, and AdamW for published models and the runs that began with it."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from recipe_guard.runtime.devices import fastest_precision

_BETAS = (0.9, 0.98)
_ADAMW_WEIGHT_DECAY, _MUON_WEIGHT_DECAY = 0.05, 0.1
_MOMENTUM = 0.95
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 4
_ADAMS_STEP = 0.2  # its usual root mean square. Muon's is scaled to that, so one rate serves both (Liu et al., 2025)


def make_adamw(model: nn.Module) -> torch.optim.Optimizer:
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_fast = {"foreach": True} if torch.__version__ < "2.4" else {"fused": True}
    return torch.optim.AdamW(_by_decay(learning, _ADAMW_WEIGHT_DECAY), betas=_BETAS, **is_fast)


class Muon(torch.optim.Optimizer):
    """Each of `matrices` moves equally far in all directions (Jordan et al., 2024). The rest of the model gets AdamW.

    torch's own takes nothing but matrices, and computes in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, model: nn.Module, matrices: Collection[nn.Parameter]) -> None:
        chosen = set(matrices)
        groups = _by_decay([each for each in model.parameters() if each not in chosen], _MUON_WEIGHT_DECAY)
        groups.append({"params": list(matrices), "weight_decay": _MUON_WEIGHT_DECAY, "are_matrices": True})
        super().__init__(groups, {"lr": 0.0, "are_matrices": False})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                update = self._update_matrices if group["are_matrices"] else self._update_by_adamw
                update(weights, [weight.grad for weight in weights], group["lr"], group["weight_decay"])

    def _update_matrices(self, weights: list[Tensor], gradients: list[Tensor], rate: float, decay: float) -> None:
        momenta = self._state_of(weights, "exp_avg")
        torch._foreach_mul_(momenta, _MOMENTUM)
        torch._foreach_add_(momenta, gradients, alpha=1 - _MOMENTUM)
        ahead = torch._foreach_add(gradients, momenta, alpha=_MOMENTUM / (1 - _MOMENTUM))  # Nesterov's
        torch._foreach_mul_(weights, 1 - rate * decay)
        by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight, direction in zip(weights, ahead, strict=True):
            by_shape[weight.shape][weight] = direction
        for shape, directions in by_shape.items():
            steps = _orthogonalized(torch.stack(list(directions.values())).flatten(2))
            scale = rate * _ADAMS_STEP * max(steps.shape[1:]) ** 0.5
            torch._foreach_add_(list(directions), steps.reshape(-1, *shape).unbind(), alpha=-scale)

    def _update_by_adamw(self, weights: list[Tensor], gradients: list[Tensor], rate: float, decay: float) -> None:
        averages, squares = self._state_of(weights, "exp_avg"), self._state_of(weights, "exp_avg_sq")
        steps = [self.state[weight].setdefault("step", torch.zeros(())) for weight in weights]
        settings: dict[str, Any] = {"beta1": _BETAS[0], "beta2": _BETAS[1], "eps": 1e-8, "foreach": True}
        settings |= {"amsgrad": False, "maximize": False}
        adamw(weights, gradients, averages, squares, [], steps, lr=rate, weight_decay=decay, **settings)

    def _state_of(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def _by_decay(parameters: Collection[nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    return [
        {"params": [each for each in parameters if each.dim() > 1], "weight_decay": weight_decay},
        {"params": [each for each in parameters if each.dim() <= 1], "weight_decay": 0.0},
    ]


def _orthogonalized(matrices: Tensor) -> Tensor:
    """(N, rows, columns), with each one's singular values brought near 1."""
    is_tall, (a, b, c) = matrices.size(1) > matrices.size(2), _NEWTON_SCHULZ
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if fastest_precision(x.device) == "bf16":
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype)
