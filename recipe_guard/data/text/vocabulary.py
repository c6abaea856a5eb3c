"""Training a tokenizer: BPE pieces, or one token for each character."""

import io
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import sentencepiece as spm

from recipe_guard.common.errors import RecipeError
from recipe_guard.data.text.scripts import NOTABLE_SHARE, UNSPACED_CHARACTER, unspaced_share
from recipe_guard.models.tokenizer import SPECIAL_PIECES, Tokenizer

log = logging.getLogger(__name__)

_RESERVED_CHARACTERS = "\u2581\u2585\0"  # sentencepiece's own marks for a space and for the unknown
_LONGEST_WORD = 500  # in a script without spaces a whole transcript is one word
_LONGEST_MEAN_WORD = 12  # characters; a list of real words stays below it
_FEWEST_TRANSCRIPTS_TO_JUDGE = 20
_FEWEST_USES_OF_A_PIECE = 20  # on average, for a model to learn them


def choose_and_train(texts: Sequence[str], words: Counter[str], tokens: str, vocab_size: int) -> Tokenizer:
    """`words` counts those of `texts`, and `tokens` is auto, bpe or char."""
    share = unspaced_share(texts)
    lacks_spaces = share >= 0.5 or _are_run_together(words, len(texts))
    if tokens == "char" or (tokens == "auto" and lacks_spaces):
        tokenizer = train_characters(words)
        reason = "The text is written without spaces, so each" if tokens == "auto" else "Each"
        log.info(
            f"{reason} character is a token: {len(tokenizer):,} in all. --vocab-size applies only to --tokens bpe."
        )
        return tokenizer
    tokenizer = train_tokenizer(words, vocab_size, merge_unspaced=tokens == "bpe" or share < NOTABLE_SHARE)
    if lacks_spaces and (uses := sum(map(len, tokenizer.encode(texts))) / len(tokenizer)) < _FEWEST_USES_OF_A_PIECE:
        log.warning(
            f"The text has no spaces, and uses each of the {len(tokenizer):,} pieces only {uses:.1f} times on average: "
            "they are whole phrases, too rare to learn. Pass --tokens char, or lower --vocab-size."
        )
    return tokenizer


def has_mostly_phrases(tokenizer: Tokenizer) -> bool:
    return sum(len(UNSPACED_CHARACTER.findall(piece)) > 1 for piece in tokenizer.pieces) > len(tokenizer) / 2


def _are_run_together(words: Counter[str], transcripts: int) -> bool:
    """Whether each transcript is a sentence without its spaces, such as a string of digits, rather than one word."""
    total = words.total()
    if total < _FEWEST_TRANSCRIPTS_TO_JUDGE or total > 1.1 * transcripts or len(words) < total / 2:
        return False
    characters = "".join(words)
    cased = sum(character.isupper() or character.islower() for character in characters)
    return len(characters) > _LONGEST_MEAN_WORD * len(words) or cased < len(characters) / 2


def train_tokenizer(words: Counter[str], vocab_size: int, merge_unspaced: bool = True) -> Tokenizer:
    """BPE. Without `merge_unspaced`, each character of a script without spaces stays a piece of its own."""
    pieces = _trainable(words)
    characters = sorted({character for piece in pieces for character in piece})
    # The trainer skips a literal "<unk>", whose characters must still be spelled.
    pieces.update(character for character in characters if character in "".join(SPECIAL_PIECES))
    smallest = len(SPECIAL_PIECES) + len(characters) + 1
    single = [] if merge_unspaced else UNSPACED_CHARACTER.findall("".join(characters))
    tokenizer = _train(
        pieces,
        model_type="bpe",
        vocab_size=max(vocab_size, smallest),
        required_chars="".join(sorted(set(characters) - set(single))),
        user_defined_symbols=single,
    )
    if vocab_size < smallest:
        log.warning(
            f"--vocab-size {vocab_size} cannot hold the text's {len(characters):,} characters. "
            f"Using the smallest size that can, {len(tokenizer):,}."
        )
    elif len(tokenizer) < vocab_size:
        log.warning(
            f"The text cannot support --vocab-size {vocab_size}. Using the largest that it can, {len(tokenizer):,}."
        )
    return tokenizer


def train_characters(words: Counter[str]) -> Tokenizer:
    characters = sorted(set("".join(_trainable(words))))
    # A space is a token too, but none starts a transcript: a phrase has the same tokens wherever it stands.
    return _train(
        {f"{character} {character}": 1 for character in characters},
        model_type="char",
        vocab_size=len(SPECIAL_PIECES) + len(characters) + 1,
        add_dummy_prefix=False,
    )


def _trainable(words: Counter[str]) -> Counter[str]:
    pieces: Counter[str] = Counter()
    for word, count in words.items():
        if not any(mark in word for mark in _RESERVED_CHARACTERS):
            for start in range(0, len(word), _LONGEST_WORD):
                pieces[word[start : start + _LONGEST_WORD]] += count
    if not pieces:
        raise RecipeError("No training transcript has any text, so there is nothing to learn.")
    return pieces


def _train(counts: Mapping[str, int], **options: Any) -> Tokenizer:
    model = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=(f"{text}\t{count}" for text, count in sorted(counts.items())),
        input_format="tsv",
        model_writer=model,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",  # the default, NFKC, changes Thai and Persian words
        control_symbols=list(SPECIAL_PIECES[:2]),  # unlike icefall's, no text can encode to these
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
        **options,
    )
    return Tokenizer(model.getvalue())
