"""What a user can ask of a search. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from recipe_guard.common.errors import UsageError
from recipe_guard.common.options import (
    COUNT,
    EXISTING_FILE,
    EXISTING_FOLDER,
    NOT_NEGATIVE,
    POSITIVE,
    Number,
    automatic,
    backend_option,
    check_values,
    option,
)

# Each search, under icefall's name, with the head that it needs.
METHODS = {
    "greedy_search": "transducer",
    "modified_beam_search": "transducer",
    "ctc-greedy-search": "ctc",
    "ctc-decoding": "ctc",
}
DEFAULT_METHODS = ("greedy_search", "ctc-greedy-search")
GUIDED_METHODS = ("modified_beam_search", "ctc-decoding")  # those that can use a language model and hotwords
TRAINING_TEXT = "train"


class UnsupportedModel(UsageError):
    """Only an icefall recipe's own scripts can run it."""

    def __init__(self, script: Path, reason: str) -> None:
        remedy = "Run its own scripts under `recipe-guard exec`."
        super().__init__(f"The model of {script} cannot be used here, since {reason}. {remedy}")
        self.reason = reason


@dataclass(frozen=True)
class SearchOptions:
    beam_size: int | None = automatic(COUNT, "N", "For modified_beam_search. auto is 4, or 32 with --lm.")
    ctc_topo: str = option(
        "auto", click.Choice(["auto", "standard", "modified"]), "For ctc-decoding. auto is modified above 500 tokens."
    )
    backend: str = backend_option()
    max_duration: float | None = automatic(POSITIVE, "SECONDS", "Padded seconds in a batch.")

    def __post_init__(self) -> None:
        check_values(self)

    @property
    def batch_seconds(self) -> float:
        return self.max_duration or 100.0


def _existing_lm(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    return value if value in (None, TRAINING_TEXT) else EXISTING_FILE.convert(value, parameter, context)


def _existing_hotwords(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    return None if value is None else EXISTING_FILE.convert(value, parameter, context)


@dataclass(frozen=True)
class GuidanceOptions:
    lm: str | Path | None = option(
        None,
        str,
        "Decode with an n-gram model: of the training transcripts, of a text file, or in an ARPA file.",
        metavar="train|TEXT|ARPA",
        callback=_existing_lm,
    )
    lm_order: int = option(3, click.IntRange(1, 9), "Of a model that is estimated from text.")
    ngram_lm_scale: float | None = automatic(NOT_NEGATIVE, "X", "The language model's weight. auto is tuned on dev.")
    word_bonus: float | None = automatic(Number(-100, 100), "X", "For each word, with --lm. auto is tuned on dev.")
    hotwords: Path | tuple[str, ...] | None = option(  # from Python, also the lines themselves
        None, str, "Words and phrases to favour, one to a line.", metavar="FILE", callback=_existing_hotwords
    )
    context_score: float = option(1.5, Number(-100, 100), "For each token of a hotword that has no score of its own.")
    max_active_states: int = option(64, click.IntRange(1, 1000), "The beam of ctc-decoding with --lm or --hotwords.")

    def __post_init__(self) -> None:
        check_values(self)
        if not self.lm and (self.ngram_lm_scale, self.word_bonus) != (None, None):
            raise UsageError("--ngram-lm-scale and --word-bonus need --lm.")

    @property
    def is_wanted(self) -> bool:
        return bool(self.lm or self.hotwords)

    def check_methods(self, methods: Sequence[str]) -> None:
        if self.is_wanted and methods and {"all", *GUIDED_METHODS}.isdisjoint(methods):
            raise UsageError(
                f"{methods[0]} cannot use {'--lm' if self.lm else '--hotwords'}. "
                f"Leave --decoding-method out, or name {' or '.join(GUIDED_METHODS)}."
            )


@dataclass(frozen=True)
class ModelOptions:
    """Which weights of an experiment to use, and what its folder may not say."""

    epoch: int | None = automatic(click.IntRange(0), "N", "The last epoch to use.")
    avg: int | None = automatic(COUNT, "N", "Epochs to average. auto is what dev chose when training ended.")
    bpe_model: Path | None = option(None, EXISTING_FILE, "Must be the model's. [default: the one that EXP names]")
    icefall_recipe: Path | None = option(
        None, EXISTING_FOLDER, "The folder with the train.py of an icefall model. [default: the one that EXP names]"
    )

    def __post_init__(self) -> None:
        check_values(self)


@dataclass(frozen=True)
class DecodeOptions:
    """All that `decode` and `evaluate` share."""

    model: ModelOptions
    search: SearchOptions
    guiding: GuidanceOptions
    methods: Sequence[str]
    allow_missing: bool
    world_size: int = 1
    stall_timeout: float | None = None
    max_restarts: int = 3
