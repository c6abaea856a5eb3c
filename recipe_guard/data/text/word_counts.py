"""Whether the training set says its words often enough for a model to learn them."""

import logging
from collections import Counter
from dataclasses import dataclass

from recipe_guard.common.features import unperturbed
from recipe_guard.common.files import read_jsonl
from recipe_guard.data.cut_table import text_of
from recipe_guard.data.layout import DataDir
from recipe_guard.data.text.scripts import NOTABLE_SHARE, split_units, unspaced_share

log = logging.getLogger(__name__)

PRETRAINED_START = (
    "Start from a published model, in a new --exp-dir: --finetune-from facebook/wav2vec2-base-960h for English, or "
    "facebook/wav2vec2-xls-r-300m for other languages."
)
MORE_DATA = "Add transcribed audio with another --train. `recipe-guard label` makes that from untranscribed audio."

_ENOUGH_HOURS = 20  # for a model of any vocabulary to be of some use. No more than this is counted
_FEWEST_WORDS_SAID_ONCE = 50  # a few commands are no open vocabulary, however seldom each is said
# The share of words that are said once is about the share of new speech that train lacks (Good and Turing).
_OPEN_SHARE, _SPARSE_SHARE = 0.01, 0.03


@dataclass(frozen=True)
class WordCounts:
    """Of the first hours of train. In a script without spaces, each character counts as a word."""

    hours: float
    unit: str
    total: int
    distinct: int
    said_once: int

    @classmethod
    def of_train(cls, data: DataDir) -> "WordCounts":
        hours, texts = 0.0, []
        for cut in read_jsonl(data.cuts("train")):
            if unperturbed(cut["id"]) == cut["id"] and (text := text_of(cut)):
                hours += cut["duration"] / 3600
                texts.append(text)
            if hours >= _ENOUGH_HOURS:
                break
        counts = Counter(unit for text in texts for unit in split_units(text))
        unit = "character" if unspaced_share(texts) >= NOTABLE_SHARE else "word"
        return cls(hours, unit, counts.total(), len(counts), sum(count == 1 for count in counts.values()))

    @property
    def is_open(self) -> bool:
        """Whether the vocabulary is a language's, rather than a list such as the digits."""
        return self.said_once >= max(_FEWEST_WORDS_SAID_ONCE, _OPEN_SHARE * self.total)

    @property
    def is_too_small(self) -> bool:
        return self.is_open and self.hours < _ENOUGH_HOURS and self.said_once >= _SPARSE_SHARE * self.total

    def __str__(self) -> str:
        length = f"{self.hours:.1f} hours" if self.hours >= 1 else f"{60 * self.hours:.0f} minutes"
        return (
            f"Train is small for its vocabulary: {length} hold {self.distinct:,} different {self.unit}s, and "
            f"{self.said_once:,} of them are said only once."
        )


def warn_if_too_small(data: DataDir) -> None:
    """Before a model is trained from random weights. A run from Shar needs no manifest."""
    if data.cuts("train").exists() and (counts := WordCounts.of_train(data)).is_too_small:
        log.warning(f"{counts} A model trained from nothing will make many errors. {PRETRAINED_START} {MORE_DATA}")
