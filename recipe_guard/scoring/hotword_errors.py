"""Dividing an alignment between the hotwords and the rest, as B-WER and U-WER do (Le et al., 2021)."""

from collections.abc import Iterable, Iterator, Sequence

from recipe_guard.scoring.alignment import NO_WORD, Pairs, units_of


class HotwordSplitter:
    def __init__(self, phrases: Iterable[str], metric: str) -> None:
        self._phrases = {tuple(units_of(phrase.split(), metric)) for phrase in phrases} - {()}
        self._lengths = {len(phrase) for phrase in self._phrases}

    def split(self, alignment: Pairs) -> tuple[Pairs, Pairs]:
        """The hotwords' pairs, and the rest. A pair goes by its reference, and an insertion by what was inserted."""
        in_ref = self._inside_a_phrase([ref for ref, _ in alignment])
        in_hyp = self._inside_a_phrase([hyp for _, hyp in alignment])
        hotwords: Pairs = []
        rest: Pairs = []
        for position, pair in enumerate(alignment):
            (hotwords if position in (in_hyp if pair[0] == NO_WORD else in_ref) else rest).append(pair)
        return hotwords, rest

    def _inside_a_phrase(self, side: Sequence[str]) -> set[int]:
        """Positions in one side of an alignment. A phrase's word counts only where the whole phrase stands."""
        positions = [position for position, unit in enumerate(side) if unit != NO_WORD]
        units = tuple(side[position] for position in positions)
        return {position for match in self._matches(units) for position in positions[match]}

    def _matches(self, units: tuple[str, ...]) -> Iterator[slice]:
        spans = (slice(start, start + length) for length in self._lengths for start in range(len(units) - length + 1))
        return (span for span in spans if units[span] in self._phrases)
