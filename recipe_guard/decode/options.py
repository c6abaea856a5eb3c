"""What a user can ask of a search. Imports no torch."""

from dataclasses import dataclass

import click

from recipe_guard.common.options import COUNT, POSITIVE, automatic, backend_option, option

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
    beam_size: int = option(4, COUNT, "For the beam searches.")
    ctc_topo: str = option(
        "auto", click.Choice(["auto", "standard", "modified"]), "For ctc-decoding. auto is modified above 500 tokens."
    )
    backend: str = backend_option()
    max_duration: float | None = automatic(POSITIVE, "SECONDS", "Padded seconds in a batch. It changes no result.")

    @property
    def batch_seconds(self) -> float:
        return self.max_duration or 100.0


@dataclass(frozen=True)
class Averaging:
    epoch: int | None = automatic(COUNT, "N", "The last epoch to use.")
    avg: int | None = automatic(COUNT, "N", "Epochs to average. auto is what dev chose when training ended.")
