"""What a user can ask of a search. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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
    flag_of,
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
    beam_size: int | None = automatic(COUNT, "N", "For modified_beam_search. auto is 4, or 64 with --lm.")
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


class Weights(NamedTuple):
    """Of a language model in a search."""

    ngram_lm_scale: float
    word_bonus: float  # makes up for the cost of each word, which would favour deletions
    blank_penalty: float = 0.0  # likewise, where a weak model gives blank much of the probability of any frame
    ilme_scale: float = 0.0

    def __str__(self) -> str:
        shown = {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}
        return " ".join(f"{flag_of(name)} {value:g}" for name, value in shown.items())

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Weights":
        return cls(**{name: record[name] for name in cls._fields if name in record})


USUAL_WEIGHTS = Weights(0.3, 0.5)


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
    blank_penalty: float | None = automatic(
        Number(-100, 100), "X", "Taken from each blank's score, with --lm. auto is tuned on dev for CTC, and else 0."
    )
    ilme_scale: float | None = automatic(
        NOT_NEGATIVE, "X", "How much of a transducer's own language model --lm replaces. auto is tuned on dev."
    )
    hotwords: Path | tuple[str, ...] | None = option(  # from Python, also the lines themselves
        None, str, "Words and phrases to favour, one to a line.", metavar="FILE", callback=_existing_hotwords
    )
    context_score: float = option(1.5, Number(-100, 100), "For each token of a hotword that has no score of its own.")
    max_active_states: int = option(256, click.IntRange(1, 1000), "The beam of ctc-decoding with --lm or --hotwords.")

    def __post_init__(self) -> None:
        check_values(self)
        if not self.lm and self.given_weights:
            raise UsageError("--ngram-lm-scale, --word-bonus, --blank-penalty and --ilme-scale need --lm.")

    @property
    def given_weights(self) -> dict[str, float]:
        return {name: value for name in Weights._fields if (value := getattr(self, name)) is not None}

    @property
    def needs_tuning(self) -> bool:
        """With the first two weights given, the others are 0 unless they are given too."""
        return bool(self.lm) and None in (self.ngram_lm_scale, self.word_bonus)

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
