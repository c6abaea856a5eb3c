"""How a model's training text was normalised, so that new text can be brought to the same form."""

import logging
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import regex

from recipe_guard.common.console import some
from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.layout import DataDir
from recipe_guard.data.text.normalize import normalize

log = logging.getLogger(__name__)

_RECORD = "text.json"
_SPECIAL_PIECE = regex.compile(r"<.+>")  # <blk>, or a byte
_NOTABLE_UNKNOWN_SHARE = 0.01  # of the characters


def record_normalization(data: DataDir, exp_dir: Path) -> None:
    """When training begins. The first release's preparation did not note its options."""
    if (options := data.options_of("import")).exists():
        write_json(exp_dir / _RECORD, {"normalize_text": read_json(options)["normalize_case"]})
    else:
        (exp_dir / _RECORD).unlink(missing_ok=True)


def trained_normalization(exp_dir: Path, pieces: Sequence[str]) -> str | None:
    """`upper`, `lower` or None. Without a record, it is the one that leaves the tokenizer's `pieces` as they are."""
    if (exp_dir / _RECORD).exists():
        case: str | None = read_json(exp_dir / _RECORD).get("normalize_text")
        log.info(f"The model was trained with --normalize-text {case or 'false'}.")
        return case
    case = suitable_normalization(pieces)
    log.info(
        f"{exp_dir} does not say how its text was normalised. Its tokenizer suits --normalize-text {case or 'false'}."
    )
    return case


def unknown_characters(texts: Iterable[str], pieces: Sequence[str]) -> Counter[str]:
    known = _characters(pieces)
    return Counter(each for text in texts for each in text if each not in known and not each.isspace())


def suitable_normalization(pieces: Sequence[str]) -> str | None:
    characters = _characters(pieces)
    return next((case for case in ("upper", "lower") if _could_be_normalized(characters, case)), None)


def warn_of_unknown_characters(name: str, texts: Iterable[str], pieces: Sequence[str]) -> None:
    text = "".join("".join(texts).split())
    if (unknown := unknown_characters([text], pieces)).total() > _NOTABLE_UNKNOWN_SHARE * len(text):
        log.warning(
            f"{name}: the model has no token for {unknown.total() / len(text):.0%} of the characters, such as "
            f"{some([repr(character) for character, _ in unknown.most_common()])}. Words with them count as errors. "
            "If it is a matter of case or punctuation, pass --normalize-text upper, or lower."
        )


def _characters(pieces: Sequence[str]) -> set[str]:
    return {character for piece in pieces if not _SPECIAL_PIECE.fullmatch(piece) for character in piece} - {"\u2581"}


def _could_be_normalized(characters: set[str], case: str) -> bool:
    """Some marks are kept between letters, and others between digits."""
    letter = min(filter(str.isalpha, characters), default="")
    neighbours = [letter, *characters.intersection(string.digits)]
    samples = ([f"{each}{character}{each}" for each in neighbours] for character in characters)
    return all(any(normalize(sample, case) == sample for sample in own) for own in samples)
