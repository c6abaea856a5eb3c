"""Which cuts a training script gets to see, and a note of each that it does not."""

import functools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lhotse import CutSet

from recipe_guard.common.faults import NO_TRANSCRIPT, Fault, pairing_fault
from recipe_guard.common.feasibility import usual_output_frames
from recipe_guard.common.features import num_frames
from recipe_guard.common.limits import Limits
from recipe_guard.data.layout import unperturbed
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.plugin.script.manifests import Manifest, Predicate, goes_by_length, keep_all, source_of
from recipe_guard.plugin.train.books import Books
from recipe_guard.runtime.failures import describe

log = logging.getLogger(__name__)


@dataclass
class _Repeats:
    positions: set[int] | None  # known after one whole pass, so that later ones need not hold every id

    def marked(self, cuts: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
        if self.positions is not None:
            yield from ((cut, position in self.positions) for position, cut in enumerate(cuts))
            return
        seen, positions = set(), set()
        for position, cut in enumerate(cuts):
            if hash(cut.id) in seen:
                positions.add(position)
            seen.add(hash(cut.id))
            yield cut, position in positions
        self.positions = positions


class Admission:
    """Manifests are lazy, and read many times over. So this only takes notes, which `take_faults` hands on."""

    def __init__(self, books: Books, limits: Path | None) -> None:
        self._books, self._limits = books, Limits.load(limits) if limits else None
        self._faults: dict[str, Fault] = {}

    def read(self, name: str, cuts: CutSet) -> CutSet:
        # Only within a file is a repeated id a fault: a script may repeat a set to give it weight.
        repeats = _Repeats(positions=None if hasattr(cuts.data, "path") else set())
        sound = CutSet(Manifest(cuts, functools.partial(self._sound, repeats=repeats)))
        return sound if cuts.is_lazy else sound.to_eager()

    def counted(self, predicate: Predicate) -> Predicate:
        """One of the recipe's own filters."""
        if self._limits and goes_by_length(predicate):
            return keep_all
        name, remedy = predicate.__name__, " --limits replaces it." * goes_by_length(predicate)

        def is_kept(cut: Any) -> bool:
            try:
                if predicate(cut):
                    return True
                detail = f"({cut.duration:.2f} s) is left out by the recipe's {name}.{remedy}"
                self._note(cut, "recipe_filter", detail, requested=True)
            except Exception as error:
                self._note(cut, "bad_cut", f"makes the recipe's {name} raise {describe(error)}. Fix the cut.")
            return False

        return is_kept

    def take_faults(self) -> list[Fault]:
        faults, self._faults = self._faults, {}
        return list(faults.values())

    def _sound(self, cuts: Iterable[Any], repeats: _Repeats) -> Iterator[Any]:
        for cut, is_repeat in repeats.marked(cuts):
            if is_repeat:
                self._note(cut, "repeated_id", "repeats the id of an earlier cut. Rename or remove it.")
            elif len(cut.supervisions) != 1:
                self._note(cut, *pairing_fault(len(cut.supervisions)))
            elif not isinstance(cut.supervisions[0].text, str):
                self._note(cut, *NO_TRANSCRIPT)
            elif self._is_within_limits(cut):
                yield cut

    def _is_within_limits(self, cut: Any) -> bool:
        if not self._limits:
            return True
        tokens = self._tokenizer.encode([cut.supervisions[0].text])[0] if self._tokenizer else ()
        frames = usual_output_frames(num_frames(cut.duration))  # the screen asks the real model later
        if verdict := self._limits.judge(unperturbed(cut.id), cut.duration, frames, tokens, heads=()):
            self._note(cut, verdict.code, verdict.detail, verdict.requested)
        return not verdict

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        params = self._books.params
        path = Path(params.get("bpe_model") or Path(params.get("lang_dir") or "", "bpe.model"))
        if path.is_file():
            return Tokenizer.load(path)
        log.warning("The script has no BPE model, so of --limits only those on duration apply.")
        return None

    def _note(self, cut: Any, code: str, detail: str, requested: bool = False) -> None:
        self._faults.setdefault(cut.id, Fault(cut.id, code, detail, cut.duration, source_of(cut), requested))
