"""Writing a teacher's text as the training text is written."""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from recipe_guard.common.files import read_jsonl
from recipe_guard.data.cut_table import text_of
from recipe_guard.data.layout import DataDir
from recipe_guard.data.sources.utterance import MODEL_LABELLED
from recipe_guard.data.text.normalize import drop_punctuation, fold_case, normalize
from recipe_guard.data.text.scripts import case_of

log = logging.getLogger(__name__)

_MOST_TEXTS_READ = 20_000
# Shares of the transcripts, from which on it is a convention and no accident.
_PUNCTUATED_SHARE, _SHARE_WITH_DIGITS = 0.5, 0.01
_DIGIT = re.compile(r"\d")
_ENGLISH_TITLES = {"Mr": "Mister", "Mrs": "Missus", "Dr": "Doctor"}
_TITLE = re.compile(rf"\b({'|'.join(_ENGLISH_TITLES)})\b\.?", re.IGNORECASE)


@dataclass(frozen=True)
class Conventions:
    """By default, text stays as it is."""

    case: str | None = None  # upper or lower
    has_punctuation: bool = True
    has_digits: bool = True
    has_short_titles: bool = True

    @classmethod
    def as_spoken(cls, case: str) -> "Conventions":
        return cls(case, has_punctuation=False, has_digits=False, has_short_titles=False)

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> "Conventions":
        case = case_of(texts)
        return cls(
            case if case in ("upper", "lower") else None,
            sum(drop_punctuation(text) != text for text in texts) > _PUNCTUATED_SHARE * len(texts),
            sum(bool(_DIGIT.search(text)) for text in texts) > _SHARE_WITH_DIGITS * len(texts),
            any(map(_TITLE.search, texts)),
        )

    @classmethod
    def choose(cls, data: DataDir, asked: str | None, usual: "Conventions") -> "Conventions":
        """Those of the prepared training text, or else the `usual` ones. `asked` is --normalize-text."""
        if asked is None:
            return cls()
        if texts := _training_texts(data):
            log.info(f"The labels follow the training text of {data.root}.")
        chosen = cls.of_texts(texts) if texts else usual
        return chosen if asked == "auto" else replace(chosen, case=asked, has_punctuation=False)

    def apply(self, text: str, language: str, turkish: bool) -> str:
        if language == "en" and not self.has_short_titles:
            text = _TITLE.sub(lambda title: _ENGLISH_TITLES[title[1].title()], text)
        if self.case and not self.has_punctuation:
            return normalize(text, self.case, turkish)
        text = normalize(fold_case(text, self.case, turkish) if self.case else text, None)
        return text if self.has_punctuation else " ".join(drop_punctuation(text).split())

    def forbid_digits_in(self, text: str) -> bool:
        return not self.has_digits and bool(_DIGIT.search(text))

    def __str__(self) -> str:
        case = f"in {self.case} case" if self.case else "in the teacher's case"
        punctuation = "with any punctuation" if self.has_punctuation else "without punctuation"
        return f"{case}, {punctuation}, and with numbers {'as it writes them' if self.has_digits else 'in words'}"


def _training_texts(data: DataDir) -> list[str]:
    """Not earlier labels, which would only confirm themselves."""
    path = data.imported_cuts("train")
    cuts = (cut for cut in (read_jsonl(path) if path.exists() else ()) if MODEL_LABELLED not in cut["id"])
    return list(itertools.islice(filter(None, map(text_of, cuts)), _MOST_TEXTS_READ))
