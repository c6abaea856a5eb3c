"""When a pass fails: which utterances are guilty, or is it the model?"""

from torch import Tensor

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.guards.forward_backward import ForwardBackward, PassResult
from recipe_guard.guards.model_state import first_non_finite
from recipe_guard.guards.results import Outcome, Result

SMALLEST_SCALE = 2.0**-16  # no valid gradient overflows fp16 here
_USUAL_REMEDY, _REMEDIES = "Check its features and transcript.", {"out_of_memory": "Segment it."}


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
            lengths = batches.as_list(batch["supervisions"]["num_frames"])
            outcome.used, outcome.result = batch, Result(result.loss, len(lengths), sum(lengths), result.info)
            if scale is not None:  # a batch that only went forward may yet fail in backward
                passes.last_good = batch
            return outcome
        if outcome.model_fault:  # the second time that it fails with nobody guilty
            break

        guilty = None if good_batch_fails(passes, safe_scale) else _bisect(passes, batch, safe_scale, result)
        count = batches.size(batch)
        # Until something has worked, a batch in which everything fails shows nothing about the data.
        unproven = passes.last_good is None and result.code != "out_of_memory"
        if guilty is None or (unproven and len(guilty) == count):
            outcome.fails_everything = guilty is None or count > 1
            outcome.model_fault, outcome.error = _explain(passes, batch, safe_scale, result), result.error
            break
        if not guilty:
            outcome.model_fault, outcome.error = _explain(passes, batch, safe_scale, result), result.error
            continue
        outcome.faults += [
            batches.fault_of(
                batch, row, failure.code, f"{failure.detail}. {_REMEDIES.get(failure.code, _USUAL_REMEDY)}"
            )
            for row, failure in guilty.items()
        ]
        if len(guilty) == count:
            break
        batch = batches.select(batch, [row for row in range(count) if row not in guilty])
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
        result = passes.run(half, scale)
        # k2 asserts on a batch with no text at all, which only the halving has made of these.
        if result.code and not (result.error and not any(half["supervisions"]["text"])):
            guilty |= _bisect(passes, half, scale, result, first)
        first += batches.size(half)
    return guilty


def _explain(passes: ForwardBackward, batch: Batch, scale: float | None, failure: PassResult) -> str:
    if not failure.code.startswith("non_finite"):
        return f"The batch {failure.detail}"
    place = first_non_finite(passes.model, lambda: passes.run(batch, scale))
    return f"The batch {failure.detail}; the first value that is not finite is in {place}"
