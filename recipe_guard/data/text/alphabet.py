"""Which characters a trained model can write, and how text is normalised to suit it."""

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
from recipe_guard.data.text.scripts import case_of
from recipe_guard.experiment import published
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

NORMALIZATION_FILE = "text.json"
_SPECIAL_PIECE = regex.compile(r"<.+>")  # <blk>, or a byte
_NOTABLE_UNKNOWN_SHARE = 0.01  # of the characters


def record_normalization(data: DataDir, exp_dir: Path) -> None:
    """When training begins. The first release's preparation did not note its options."""
    if (options := data.options_of("import")).exists():
        write_json(exp_dir / NORMALIZATION_FILE, {"normalize_text": read_json(options)["normalize_case"]})
    else:
        (exp_dir / NORMALIZATION_FILE).unlink(missing_ok=True)


def trained_normalization(exp_dir: Path, pieces: Sequence[str]) -> str | None:
    """`upper`, `lower` or None. Without a record, it is the one that leaves the tokenizer's `pieces` as they are."""
    if (exp_dir / NORMALIZATION_FILE).exists():
        case: str | None = read_json(exp_dir / NORMALIZATION_FILE).get("normalize_text")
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


def normalization_for(finetuning: Finetuning) -> str | None:
    """That which brings text to the form that a published model writes, unless it is to get a new tokenizer."""
    if finetuning.new_tokenizer or not (finetuning.is_wav2vec2 or finetuning.is_icefall_repository):
        return None
    if folder := finetuning.published_folder:
        characters = published.characters_of(published.alphabet_of(folder))
    else:
        characters = Tokenizer.load(finetuning.bpe_model).alphabet if finetuning.bpe_model.exists() else []
    if (case := case_of(_characters(characters))) in (None, "mixed"):
        return None
    log.info(f"The base writes in {case} case, so the text is read with --normalize-text {case}.")
    return case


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
