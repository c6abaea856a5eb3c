"""Getting every test utterance through a script's search: short clips are padded, and a batch that fails is halved."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from lhotse import CutSet

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import RecipeError
from recipe_guard.plugin.decode.held_out import HeldOut
from recipe_guard.plugin.script.patching import Arguments
from recipe_guard.plugin.train.loaders import for_a_script
from recipe_guard.runtime.failures import describe, is_fatal, release_memory

_SILENCE = math.log(1e-10)  # as lhotse pads features
_FAILURES_THAT_SHOW_A_BUG = 10  # before any success


def with_usable_audio(cuts: Iterable[Any], held_out: HeldOut) -> CutSet:
    """For a streaming script, which loads the audio itself and has no batches to halve."""
    usable = []
    for cut in cuts:
        if reason := _why_unusable(cut):
            held_out.lose(cut.id, reason)
        else:
            usable.append(cut)
    return CutSet.from_cuts(usable)


def _why_unusable(cut: Any) -> str:
    if not cut.has_recording:
        return "it has no recording, and a streaming script needs the audio"
    try:
        audio = cut.load_audio()
    except Exception as error:  # each of lhotse's backends has errors of its own
        return f"its audio cannot be loaded ({describe(error)})"
    if len(audio) != 1:
        return f"its audio has {len(audio)} channels, and a streaming script takes one"
    return "" if np.isfinite(audio).all() else "its audio has NaN or infinite samples"


class DecodeBatches:
    """One pass over a test set. What is lost is noted in `held_out`."""

    def __init__(self, loader: Iterable[Batch], held_out: HeldOut, shortest_frames: int) -> None:
        self._loader, self._held_out, self._shortest_frames = loader, held_out, shortest_frames
        self.order: list[str] = []  # for the scripts that keep no ids
        self.padded: list[str] = []
        self.failed: dict[str, Exception] = {}
        self.has_worked = False

    def __iter__(self) -> Iterator[Batch]:
        for loaded in self._loader:
            for fault in loaded.get("faults", ()):
                self._held_out.lose(fault.id, str(fault))
            if "inputs" in loaded and (batch := self._finite(loaded | {"cut_ids": batches.cut_ids(loaded)})):
                self.order += batch["cut_ids"]
                yield self._padded(batch)

    def search(self, decode_one_batch: Callable[..., Any], arguments: Arguments) -> Any:
        batch = arguments["batch"]
        count = batches.size(batch)
        try:
            found = decode_one_batch(**arguments | {"batch": for_a_script(batch)})
            self.has_worked = True
            return found
        except Exception as error:
            is_a_bug = not self.has_worked and len(self.failed) >= _FAILURES_THAT_SHOW_A_BUG
            if is_a_bug or is_fatal(error) or isinstance(error, RecipeError):
                raise
            if count == 1:
                self.failed[batch["cut_ids"][0]] = error.with_traceback(None) if self.has_worked else error
                self._held_out.lose(batch["cut_ids"][0], describe(error))
                return {}
        release_memory()
        parts = [
            (batches.size(half), self.search(decode_one_batch, arguments | {"batch": half}))
            for half in batches.halves(batch)
        ]
        if not all(isinstance(found, dict) for _, found in parts):
            raise RecipeError(f"A batch with {batch['cut_ids'][0]} failed, and this script's results cannot be joined.")
        methods = dict.fromkeys(method for _, found in parts for method in found)
        return {method: [hyp for size, found in parts for hyp in found.get(method, [[]] * size)] for method in methods}

    def _finite(self, batch: Batch) -> Batch | None:
        is_finite = batch["inputs"].flatten(1).sum(1).isfinite().tolist()
        if all(is_finite):
            return batch
        for name in (name for name, is_sound in zip(batch["cut_ids"], is_finite, strict=True) if not is_sound):
            self._held_out.lose(name, "it has NaN or infinite features")
        return (
            batches.select(batch, [row for row, is_sound in enumerate(is_finite) if is_sound])
            if any(is_finite)
            else None
        )

    def _padded(self, batch: Batch) -> Batch:
        lengths = batch["supervisions"].get("num_frames")
        if lengths is None or not (is_short := lengths < self._shortest_frames).any():
            return batch
        self.padded += [name for name, is_padded in zip(batch["cut_ids"], is_short.tolist(), strict=True) if is_padded]
        batch = batch | {
            "supervisions": batch["supervisions"] | {"num_frames": lengths.clamp(min=self._shortest_frames)}
        }
        more_frames = max(max(batches.ends(batch)) - batch["inputs"].size(1), 0)
        return batch | {"inputs": torch.nn.functional.pad(batch["inputs"], (0, 0, 0, more_frames), value=_SILENCE)}
