"""One rank's forward and backward pass over a batch: in as many pieces as memory demands, and bisected if it fails."""

import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.faults import Unusable
from recipe_guard.common.feasibility import LONG_SECONDS
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.guards.model_state import Buffers, first_non_finite
from recipe_guard.guards.results import Outcome, Result
from recipe_guard.runtime.activity import COMPUTING, doing
from recipe_guard.runtime.failures import describe, is_fatal, is_out_of_memory, release_memory

LossFunction = Callable[[Any], Tensor | tuple[Tensor, Mapping[str, Any]]]

_NEARLY = 0.9  # a batch this close to one that did not fit is not worth trying whole
SMALLEST_SCALE = 2.0**-16  # no valid gradient overflows fp16 here


@dataclass
class PassResult:
    loss: float = 0.0
    info: dict[str, Any] = field(default_factory=dict)
    code: str = ""  # of the failure, if it failed
    detail: str = ""
    error: Exception | None = None
    remedy: str = "Check its features and transcript."  # if an utterance is to blame
    grad_norm: float = 0.0


class ForwardBackward:
    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        self.model, self.loss_fn = model, loss_fn
        self.parameters = list(model.parameters())
        self.too_big: list[tuple[int, int]] = []  # (utterances, frames) of what ran out of memory
        self.most_frames_if_long = math.inf  # padded, in a piece that holds a long utterance
        self.last_good: Batch | None = None
        self._buffer_owners = Buffers.owners(model)
        # A mask of -inf is a buffer too.
        self._finite_buffers = [
            (module, name)
            for module, name in self._buffer_owners
            if (buffer := getattr(module, name)).is_floating_point() and buffer.isfinite().all()
        ]
        self._buffers = Buffers([])
        self._is_clean = True

    def begin_step(self) -> None:
        self._buffers, self._is_clean = Buffers(self._buffer_owners), True
        self._drop_gradients()

    def undo(self) -> None:
        """Take back every pass since `begin_step`."""
        if not self._is_clean:
            self._buffers.restore()
            self._drop_gradients()
            self._is_clean = True

    def run(self, batch: Batch, scale: Tensor | float | None) -> PassResult:
        """Leave the gradient of `scale` times the loss in the model. With no scale, run forward only."""
        while True:
            self.undo()
            self._is_clean = False
            pieces, total, info = self.pieces_of(batch), [], dict[str, Any]()
            try:
                for piece in pieces:
                    total.append(self.run_whole(piece, scale, info))
                return self._checked(torch.stack(total).sum(), info, scale)
            except Unusable as refusal:  # it has hung or crashed before
                return PassResult(code=refusal.code, detail=refusal.detail.rstrip("."), remedy="")
            except Exception as error:
                if is_fatal(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                if not is_out_of_memory(error):
                    return PassResult(
                        code="model_error", detail=f"makes the model raise {describe(error)}", error=error
                    )
                reason = describe(error)
            self.undo()
            release_memory()
            if batches.size(piece) == 1:
                detail = f"does not fit in memory even alone ({reason})"
                return PassResult(code="out_of_memory", detail=detail, remedy="Segment it.")
            self.too_big.append(tuple(piece["inputs"].shape[:2]))

    def run_whole(self, batch: Batch, scale: Tensor | float | None, info: dict[str, Any]) -> Tensor:
        # Each rank works alone: a failure inside DDP's synchronised backward could not be recovered from.
        alone = getattr(self.model, "no_sync", nullcontext)
        torch.clear_autocast_cache()  # inside the caller's autocast it outlives a pass, and a change of the weights
        with doing(COMPUTING, batch.get("cut_ids", ())), alone(), torch.set_grad_enabled(scale is not None):
            result = self.loss_fn(batch.get("members", batch))
            if not isinstance(result, Tensor | tuple | list):
                raise TypeError(f"loss_fn returns a {type(result).__name__}. It must return a loss, or (loss, info).")
            loss, own_info = (result, {}) if isinstance(result, Tensor) else result
            loss = loss.sum()
            if scale is not None:
                # The caller may have entered it around the whole step.
                with torch.autocast("cuda" if loss.is_cuda else "cpu", enabled=False):
                    (loss * scale).backward()
        for name, value in own_info.items():
            info[name] = info.get(name, 0) + (value.detach() if isinstance(value, Tensor) else value)
        return loss.detach().float()

    def pieces_of(self, batch: Batch) -> list[Batch]:
        count, frames = batch["inputs"].shape[:2]
        is_too_big = any(frames >= _NEARLY * t and count * frames >= _NEARLY * b * t for b, t in self.too_big)
        is_too_long = frames * FRAME_SECONDS > LONG_SECONDS and count * frames > self.most_frames_if_long
        if count > 1 and (is_too_big or is_too_long):
            halves = (half for half in batches.halves(batch) if not batches.is_only_noise(half))
            return [piece for half in halves for piece in self.pieces_of(half)]
        return [batch]

    def _checked(self, loss: Tensor, info: dict[str, Any], scale: Tensor | float | None) -> PassResult:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        buffers = [getattr(module, name) for module, name in self._finite_buffers]
        buffers = list(torch._foreach_mul(buffers, 0.0)) if buffers else []  # the norm of a huge mask would overflow
        grad_norm = _norm(gradients, loss) / (1.0 if scale is None else scale)
        # The step's one wait for the device.
        values = torch.stack([loss, grad_norm, _norm(buffers, loss)]).tolist()
        for value, what in zip(values, ("loss", "gradient", "buffer"), strict=True):
            if not math.isfinite(value):
                return PassResult(values[0], info, f"non_finite_{what}", f"gives a {what} that is not finite")
        return PassResult(values[0], info, grad_norm=values[1])

    def _drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _norm(tensors: list[Tensor], like: Tensor) -> Tensor:
    if not tensors:
        return torch.zeros_like(like)
    return torch.stack(torch._foreach_norm(tensors)).float().norm().to(like.device)


def run_and_blame(passes: ForwardBackward, batch: Batch, scale: Tensor | float | None) -> Outcome:
    """Get the gradient of as much of the batch as is valid. `scale` is a tensor under fp16."""
    outcome = Outcome()
    safe_scale = SMALLEST_SCALE if isinstance(scale, Tensor) else scale
    while True:
        result = passes.run(batch, scale)
        if result.code == "non_finite_gradient" and isinstance(scale, Tensor):
            result = passes.run(batch, safe_scale)
            outcome.overflowed = not result.code
        if not result.code:
            lengths, unit = batches.lengths(batch), batches.frame_seconds(batch)
            outcome.used = [(name, length * unit) for name, length in zip(batch["cut_ids"], lengths, strict=True)]
            outcome.result = Result(result.loss, len(lengths), sum(lengths), result.info, grad_norm=result.grad_norm)
            outcome.unused_parameters = frozenset(n for n, each in enumerate(passes.parameters) if each.grad is None)
            outcome.skipped = []
            if scale is not None:  # a batch that only went forward may yet fail in backward
                passes.last_good = batch
            return outcome
        if outcome.model_fault:  # the second time that it fails with nobody guilty
            break

        guilty = None if good_batch_fails(passes, safe_scale) else _bisect(passes, batch, safe_scale, result)
        count = batches.size(batch)
        # Until something has worked, a batch in which everything fails shows nothing about the data.
        unproven = passes.last_good is None and result.code not in ("out_of_memory", "stalled", "crashed")
        is_the_model = guilty is None or (unproven and len(guilty) == count)
        if is_the_model or not guilty:
            outcome.model_fault, outcome.error = _explain(passes, batch, safe_scale, result), result.error
            outcome.skipped = list(batch["cut_ids"])
            outcome.fails_everything = is_the_model and (guilty is None or count > 1)
            if is_the_model:
                break
            continue
        outcome.faults += [
            batches.fault_of(batch, row, failure.code, f"{failure.detail}. {failure.remedy}".strip())
            for row, failure in guilty.items()
        ]
        if len(guilty) == count:
            break
        batch = batches.select(batch, [row for row in range(count) if row not in guilty])
        if batches.is_only_noise(batch):
            break
    passes.undo()
    return outcome


def good_batch_fails(passes: ForwardBackward, scale: float | None) -> bool:
    if passes.last_good is None:
        return False
    texts = passes.last_good["supervisions"]["text"]
    control = batches.select(passes.last_good, [max(range(len(texts)), key=lambda row: len(texts[row]))])
    return bool(passes.run(control, scale).code)


def _bisect(
    passes: ForwardBackward, batch: Batch, scale: float | None, failure: PassResult, first: int = 0
) -> dict[int, PassResult]:
    """The rows, of a batch that failed, which fail alone."""
    if batches.size(batch) == 1:
        return {first: failure}
    guilty: dict[int, PassResult] = {}
    for half in batches.halves(batch):
        result = PassResult() if batches.is_only_noise(half) else passes.run(half, scale)
        # k2 asserts on a batch with no text at all, which only the halving has made of these.
        if result.code and not (result.error and not any(half["supervisions"]["text"])):
            guilty |= _bisect(passes, half, scale, result, first)
        first += batches.size(half)
    return guilty


def _explain(passes: ForwardBackward, batch: Batch, scale: float | None, failure: PassResult) -> str:
    cause = f"No utterance is to blame, so the model is. The batch {failure.detail}"
    if failure.code.startswith("non_finite"):
        place = first_non_finite(passes.model, lambda: passes.run(batch, scale))
        return f"{cause}; the first value that is not finite is in {place}."
    return f"{cause}."
