"""Several ranks where there is no GPU: icefall hard-codes NCCL and a device for each."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from recipe_guard.plugin.script.patching import Arguments, Script


class _OnTheCpu(DistributedDataParallel):
    def __init__(self, module: torch.nn.Module, device_ids: Any = None, **options: Any) -> None:
        super().__init__(module, **options)


def allow_ranks_on_a_cpu(script: Script) -> None:
    if not torch.cuda.is_available():
        script.around("setup_dist", _join_over_gloo)
        script.replace(DistributedDataParallel, _OnTheCpu)


def _join_over_gloo(_: Callable[..., Any], arguments: Arguments) -> None:
    os.environ.setdefault("MASTER_ADDR", arguments.get("master_addr") or "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", str(arguments.get("master_port") or 12354))
    place = {} if arguments.get("use_ddp_launch") else {name: arguments[name] for name in ("rank", "world_size")}
    dist.init_process_group("gloo", **place)
