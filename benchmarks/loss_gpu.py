"""The pruned loss with its joiner, beside torchaudio's full one: `python -m benchmarks.loss_gpu`, in a checkout.

Needs only torch, Triton and torchaudio. k2 is measured too if it is installed.
"""

import argparse
import functools
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchaudio.functional import rnnt_loss

from recipe_guard.losses import builtin
from recipe_guard.losses.kernels import kernels_for, reference

_DIM, _CLASSES, _RANGE = 512, 500, 5
_FRAMES_PER_SECOND, _TOKENS_PER_SECOND = 25, 4.5


class Batch(NamedTuple):
    encoded: Tensor  # (B, T, dim)
    decoded: Tensor  # (B, S + 1, dim)
    symbols: Tensor
    boundary: Tensor


def librispeech_like(size: int, device: torch.device) -> Batch:
    """Unsorted. Four utterances in five last 12 to 16.5 s, and the rest 2 to 12 s."""
    seconds = torch.where(torch.rand(size) < 0.8, 12 + 4.5 * torch.rand(size), 2 + 10 * torch.rand(size))
    frames = (seconds * _FRAMES_PER_SECOND).long()
    lengths = (seconds * _TOKENS_PER_SECOND * (0.75 + 0.5 * torch.rand(size))).long()
    return Batch(
        torch.randn(size, int(frames.max()), _DIM, device=device, requires_grad=True),
        torch.randn(size, int(lengths.max()) + 1, _DIM, device=device, requires_grad=True),
        torch.randint(1, _CLASSES, (size, int(lengths.max())), device=device),
        nn.functional.pad(torch.stack([lengths, frames], 1), (2, 0)).to(device),
    )


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.output, self.simple_am, self.simple_lm = (nn.Linear(_DIM, _CLASSES) for _ in range(3))

    def joiner(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        return self.output(torch.tanh(encoded + decoded))

    def full_loss(self, batch: Batch) -> Tensor:
        logits = self.joiner(batch.encoded.unsqueeze(2), batch.decoded.unsqueeze(1))
        _, _, lengths, frames = batch.boundary.T.int().contiguous()
        return rnnt_loss(logits, batch.symbols.int(), frames, lengths, blank=0, reduction="sum")

    def pruned_losses(self, batch: Batch, library: ModuleType, s_range: int) -> tuple[Tensor, Tensor]:
        common = {"symbols": batch.symbols, "termination_symbol": 0, "boundary": batch.boundary, "reduction": "sum"}
        lm, am = self.simple_lm(batch.decoded), self.simple_am(batch.encoded)
        simple, shares = library.rnnt_loss_smoothed(
            lm, am, lm_only_scale=0.25, am_only_scale=0.0, return_grad=True, **common
        )
        ranges = library.get_rnnt_prune_ranges(*shares, batch.boundary, s_range)
        logits = self.joiner(*library.do_rnnt_pruning(batch.encoded, batch.decoded, ranges))
        return simple, library.rnnt_loss_pruned(logits, ranges=ranges, **common)

    def pruned_loss(self, batch: Batch, library: ModuleType) -> Tensor:
        simple, pruned = self.pruned_losses(batch, library, _RANGE)
        return 0.5 * simple + pruned


def disagreement(head: Head, batch: Batch) -> str:
    """With a band as wide as the transcript, nothing is pruned, and the two losses are the same function."""
    losses = head.pruned_losses(batch, builtin, batch.decoded.size(1))[1], head.full_loss(batch)
    ours, theirs = (torch.autograd.grad(loss, batch.encoded)[0] for loss in losses)
    loss_gap, gradient_gap = (losses[0] / losses[1] - 1).abs(), (ours - theirs).abs().max() / theirs.abs().max()
    return f"the loss differs from torchaudio's by {loss_gap.item():.0e}, and its gradient by {gradient_gap.item():.0e}"


def measure(loss_of: Callable[[Batch], Tensor], batches: list[Batch]) -> tuple[float, str]:
    """Mean milliseconds for forward and backward, on the second pass over the batches, and the peak of memory."""
    on_gpu = batches[0].encoded.is_cuda

    def one_pass() -> float:
        began = time.perf_counter()
        for batch in batches:
            loss_of(batch).backward()
            batch.encoded.grad = batch.decoded.grad = None
        if on_gpu:
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began) / len(batches)

    one_pass()
    if not on_gpu:
        return one_pass(), ""
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    return one_pass(), f", {(torch.cuda.max_memory_allocated() - resident) / 2**20:,.0f} MB beyond the inputs"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loss_gpu", description=__doc__)
    parser.add_argument("--batch-size", type=int, default=30, help="lower it if torchaudio runs out of memory")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out this script")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU. For a CPU there is `python -m benchmarks loss`.")

    torch.manual_seed(0)
    head = Head().to(device)
    batches = [librispeech_like(options.batch_size, device) for _ in range(options.batches)]
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    kernels = "PLAIN TORCH, not the kernels" if kernels_for(batches[0].encoded) is reference else "compiled kernels"
    print(f"{hardware}, torch {torch.__version__}, float32, {kernels}, batches of {options.batch_size}")
    print(f"Unpruned, {disagreement(head, librispeech_like(2, device))}")

    losses = {"ours": functools.partial(head.pruned_loss, library=builtin), "torchaudio": head.full_loss}
    if importlib.util.find_spec("k2"):
        losses["k2"] = functools.partial(head.pruned_loss, library=importlib.import_module("k2"))
    times = {}
    for name, loss_of in losses.items():
        times[name], memory = measure(loss_of, batches)
        print(f"{name}: {times[name]:,.1f} ms a batch, {times[name] / times['ours']:.1f} times ours{memory}")


if __name__ == "__main__":
    main()
