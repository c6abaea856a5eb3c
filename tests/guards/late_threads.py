"""One rank of two, whose gloo threads lag behind as on a crowded machine: `late_threads.py RANK FOLDER ENDING`."""

import ctypes
import os
import sys

import torch.distributed as dist
from torch import nn

from recipe_guard.guards.ranks import Ranks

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

if ending == "gradients":
    ranks.average_gradients(list(model.parameters()))
else:
    assert ranks.gather(rank) == [0, 1]
ctypes.PyDLL(None).usleep(50_000)  # with the GIL held, so that the thread is left waiting for it
if ending == "error":
    sys.exit(3)
dist.destroy_process_group()
