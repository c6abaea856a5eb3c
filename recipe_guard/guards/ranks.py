"""Keeping ranks in step: each works alone, then all vote, then one reduction joins their gradients."""

import atexit
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from recipe_guard.errors import RecipeError, first_line

T = TypeVar("T")


class Ranks:
    """Every rank must construct this, and call its methods, in the same order."""

    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.world_size = dist.get_world_size() if is_distributed else 1
        if self.world_size > 1:
            # Votes go over the CPU: they need no wait for the GPU, and still work after a CUDA error.
            self._cpu_group = _new_cpu_group()

    def gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with self._in_contact():
            dist.all_gather_object(values, value, self._cpu_group())
        return values

    def average_gradients(self, parameters: Sequence[nn.Parameter], unused: Collection[int] = ()) -> None:
        """As DDP would. A rank without a gradient adds zeros; those `unused` on every rank stay without."""
        if self.world_size == 1:
            return
        used = [parameter for index, parameter in enumerate(parameters) if index not in unused]
        for dtype in dict.fromkeys(parameter.dtype for parameter in used):
            group = [parameter for parameter in used if parameter.dtype == dtype]
            flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in group])
            is_on_the_cpu = flat.device.type == "cpu"
            with self._in_contact():
                dist.all_reduce(flat.div_(self.world_size), group=self._cpu_group() if is_on_the_cpu else None)
            for parameter, values in zip(group, flat.split([p.numel() for p in group]), strict=True):
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(values.view(parameter.shape))

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = first_line(error)
            raise RecipeError(f"Rank {self.rank} lost contact with another rank: {reason}") from error


def _new_cpu_group() -> Callable[[], Any]:
    """A weak reference to a gloo group whose threads end before Python does.

    They free a collective's tensors after it has returned, and one that does so while Python shuts down aborts the
    process. They end with the group's last reference. So the default group will not do: DDP and others hold on to it.
    """
    store: Any = dist.distributed_c10d._get_default_store()
    patience = store.timeout  # what init_process_group was given
    if dist.get_backend() != "gloo":  # NCCL's shorter default is not meant for ranks that wait for a slow one
        patience = max(patience, dist.default_pg_timeout)
    group = weakref.ref(dist.new_group(backend="gloo", timeout=patience))

    @atexit.register
    def destroy_if_left() -> None:
        if group() is not None:
            with suppress(ValueError, RuntimeError):  # destroyed already, and only a traceback holds it
                dist.destroy_process_group(group())

    return group
