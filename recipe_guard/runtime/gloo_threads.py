"""gloo's threads free a collective's tensors after it has returned, and enter Python to do so.

If Python is shutting down just then, the process aborts. If it is forking a worker, the worker may inherit a held lock
and hang for ever. So both wait for those threads.
"""

import atexit
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor

from recipe_guard.runtime.gloo_interface import connecting_over_gloo

_LONGEST_WAIT_SECONDS = 10
_not_yet_freed: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def new_group() -> Callable[[], Any]:
    """A weak reference to a gloo group whose threads end before Python does.

    They end with the group's last reference. So the default group will not do: DDP and others hold on to it.
    """
    store: Any = dist.distributed_c10d._get_default_store()
    patience = store.timeout  # what init_process_group was given
    if dist.get_backend() != "gloo":  # NCCL's shorter default is not meant for ranks that wait for a slow one
        patience = max(patience, dist.default_pg_timeout)
    with connecting_over_gloo():
        group = weakref.ref(dist.new_group(backend="gloo", timeout=patience))

    @atexit.register
    def destroy_if_left() -> None:
        if group() is not None:
            with suppress(ValueError, RuntimeError):  # destroyed already, and only a traceback holds it
                dist.destroy_process_group(group())

    return group


def free_before_any_fork(*tensors: Tensor) -> None:
    """For the tensors of a finished collective, which the caller is about to drop."""
    _not_yet_freed.update({id(tensor): tensor for tensor in tensors})


def _wait_until_freed() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _not_yet_freed and time.monotonic() < deadline:
        time.sleep(0.001)
    _not_yet_freed.clear()


os.register_at_fork(before=_wait_until_freed)
