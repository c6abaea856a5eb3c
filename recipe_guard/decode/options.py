"""What a user can ask of a search. Imports no torch."""

from dataclasses import dataclass

# Each search, under icefall's name, with the head that it needs.
METHODS = {
    "greedy_search": "transducer",
    "modified_beam_search": "transducer",
    "ctc-greedy-search": "ctc",
    "ctc-decoding": "ctc",
}
DEFAULT_METHODS = ("greedy_search", "ctc-greedy-search")


@dataclass(frozen=True)
class SearchOptions:
    beam_size: int = 4
    ctc_topo: str = "auto"
    backend: str = "auto"
    max_duration: float | None = None

    @property
    def batch_seconds(self) -> float:
        return self.max_duration or 100.0
