"""The pruned transducer loss on a CPU, forward and backward, beside k2's where that is installed.

Later versions of k2 rewrote two costly gathers in their Python. If K2_ROOT names a checkout of k2, its
rnnt_loss.py is measured too, on the installed k2's recursion.
"""

import functools
import importlib
import importlib.util
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from benchmarks.measure import call

if TYPE_CHECKING:
    from torch import Tensor

_BATCH, _FRAMES, _SYMBOLS, _RANGE = 16, 300, 70, 5
_JOINER_DIM = 512
_ROUNDS = {500: 7, 5000: 3}  # by vocabulary; at 5,000, a step of k2 1.23.4 takes many seconds and 8 GB


def _libraries() -> list[str]:
    if not importlib.util.find_spec("k2"):
        return ["ours"]
    return ["ours", "k2", *(["K2_ROOT"] if "K2_ROOT" in os.environ else [])]


@functools.cache
def _load(library: str) -> ModuleType:
    if library != "K2_ROOT":
        return importlib.import_module("k2" if library == "k2" else "recipe_guard.losses.builtin")
    source = Path(os.environ["K2_ROOT"], "k2/python/k2/rnnt_loss.py")
    module = ModuleType("k2.checked_out")
    module.__package__ = "k2"
    exec(compile(source.read_text(), source, "exec"), vars(module))
    return module


class _Step:
    """All four functions, as a recipe calls them, but no joiner: its output is given, as is its input's gradient."""

    def __init__(self, classes: int) -> None:
        import torch

        torch.manual_seed(0)
        sides = [(rows, dim) for dim in (classes, _JOINER_DIM) for rows in (_FRAMES, _SYMBOLS + 1)]
        shapes = [*sides, (_FRAMES, _RANGE, classes)]
        self.inputs = [torch.randn(_BATCH, *shape, requires_grad=True) for shape in shapes]
        self.joiner_gradient = torch.randn(_BATCH, _FRAMES, _RANGE, _JOINER_DIM)
        self.symbols = torch.randint(1, classes, (_BATCH, _SYMBOLS))
        self.boundary = torch.tensor([[0, 0, _SYMBOLS, _FRAMES]] * _BATCH)
        self.ranges: Tensor | None = None

    def run(self, library: str) -> list["Tensor"]:
        """Both losses, then the gradients."""
        import torch

        module, (am, lm, encoded, decoded, logits) = _load(library), self.inputs
        common = {"symbols": self.symbols, "termination_symbol": 0, "boundary": self.boundary, "reduction": "sum"}
        simple, shares = module.rnnt_loss_smoothed(
            lm, am, lm_only_scale=0.25, am_only_scale=0.0, return_grad=True, **common
        )
        ranges = module.get_rnnt_prune_ranges(*shares, self.boundary, _RANGE)
        if self.ranges is None:  # one band for all libraries, which may break a near tie differently
            self.ranges = ranges
        joiner_inputs = module.do_rnnt_pruning(encoded, decoded, self.ranges)
        pruned = module.rnnt_loss_pruned(logits, ranges=self.ranges, **common)
        outputs, weights = [0.5 * simple + pruned, *joiner_inputs], [None, self.joiner_gradient, self.joiner_gradient]
        return [simple.detach(), pruned.detach(), *torch.autograd.grad(outputs, self.inputs, weights)]


def _time(classes: str, threads: str) -> None:
    """The libraries take turns in one process. The least time counts, which leaves out the first use."""
    import torch

    torch.set_num_threads(int(threads))
    clock = time.process_time if threads == "1" else time.perf_counter  # the first is blind to other load
    step, least = _Step(int(classes)), dict.fromkeys(_libraries(), float("inf"))
    for _ in range(_ROUNDS[int(classes)]):
        for library in least:
            began = clock()
            step.run(library)
            least[library] = min(least[library], clock() - began)
    ours = least.pop("ours")
    peers = (f", {library} {1000 * seconds:,.0f} ms ({seconds / ours:.1f} times)" for library, seconds in least.items())
    print(f"ours {1000 * ours:,.0f} ms{''.join(peers)}")


def _run_once(classes: str, library: str) -> None:
    _Step(int(classes)).run(library)


def _compare(classes: str) -> None:
    """The greatest difference in any tensor, over that tensor's greatest value. float64 runs the reference."""
    step = _Step(int(classes))
    results = {library: step.run(library) for library in _libraries()[:2]}
    step.inputs = [tensor.detach().double().requires_grad_() for tensor in step.inputs]
    results["float64"] = step.run("ours")
    for one, other in [("ours", "k2"), ("ours", "float64"), ("k2", "float64")]:
        if one in results and other in results:
            pairs = zip(results[one], results[other], strict=True)
            gaps = [float((found - wanted).abs_().max() / wanted.abs().max()) for found, wanted in pairs]
            print(f"{one} against {other}: losses {max(gaps[:2]):.0e}, gradients {max(gaps[2:]):.0e}")


def beside_k2(_: Path) -> Iterator[str]:
    if "k2" not in _libraries():
        yield "k2 is not installed, so there is no peer; run this in .venv-k2"
    for classes in _ROUNDS:
        for threads, label in [(1, "one thread"), (2, "two threads")]:
            yield f"V={classes:,}, {label}: {call(_time, classes, threads).output}"
        peaks = (f"{library} {call(_run_once, classes, library).peak_mb:,.0f} MB" for library in _libraries())
        yield f"V={classes:,}, peak of the whole process: {', '.join(peaks)}"
        for line in call(_compare, classes).output.splitlines():
            yield f"V={classes:,}, {line}"
