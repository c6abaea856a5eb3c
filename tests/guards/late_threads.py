"""One rank of two, whose gloo threads lag behind as on a crowded machine: `late_threads.py RANK FOLDER ENDING`."""

import ctypes
import os
import sys
import weakref

import torch.distributed as dist
from torch import nn

from recipe_guard.runtime.ranks import Ranks

rank, folder, ending = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))  # it keeps the default group alive
ranks = Ranks()

cores = sorted(os.sched_getaffinity(0))
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, {cores[rank % len(cores)]})
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(1)

given_to_gloo = []


def watch(name):
    collective = getattr(dist, name)

    def watched(*arguments, **options):
        tensors = [*arguments[0], arguments[1]] if name == "all_gather" else arguments[:1]
        given_to_gloo.extend(map(weakref.ref, tensors))
        return collective(*arguments, **options)

    for module in (dist, dist.distributed_c10d):
        setattr(module, name, watched)


watch("all_gather")
watch("all_reduce")
if "gradients" in ending:
    ranks.average_gradients(list(model.parameters()))
else:
    assert ranks.gather("x" * rank) == ["", "x"]
if "fork" in ending:
    # The deadlock itself needs a fork within one microsecond, so this looks for the tensors that would lead to it.
    assert given_to_gloo
    if not (child := os.fork()):
        os._exit(any(tensor() is not None for tensor in given_to_gloo))
    assert os.waitpid(child, 0)[1] == 0
ctypes.PyDLL(None).usleep(50_000)  # with the GIL held, so that the thread is left waiting for it
if ending == "error":
    sys.exit(3)
dist.destroy_process_group()
