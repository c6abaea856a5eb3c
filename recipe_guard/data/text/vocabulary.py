"""Choosing the kind of tokens, and training the tokenizer."""

import io
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import sentencepiece as spm

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.data.text.alphabet import unknown_characters
from recipe_guard.data.text.scripts import NOTABLE_SHARE, UNSPACED_CHARACTER, unspaced_share
from recipe_guard.models.tokenizer import SPECIAL_PIECES, Tokenizer

log = logging.getLogger(__name__)

_RESERVED_CHARACTERS = "\u2581\u2585\0"  # sentencepiece's own marks for a space and for the unknown
_LONGEST_WORD = 500  # in a script without spaces a whole transcript is one word
_LONGEST_MEAN_WORD = 12  # characters; a list of real words stays below it
ICEFALLS_VOCAB_SIZE = 500
_FEWEST_MERGES = 150  # with fewer, fast speech has nearly as many tokens as the encoder has frames
_FEWEST_TRANSCRIPTS_TO_JUDGE = 20
_FEWEST_USES_OF_A_PIECE = 20  # on average, for a model to learn them
_MOST_SHARE_TO_ADD = 0.2  # of the text's characters, to a published model's head


def choose_and_train(
    texts: Sequence[str], words: Counter[str], tokens: str, vocab_size: int | None, model_so_far: bytes = b""
) -> Tokenizer:
    """`words` counts those of `texts`, and `tokens` is auto, bpe or char. `model_so_far` is the folder's bpe.model."""
    share = unspaced_share(texts)
    lacks_spaces = share >= 0.5 or _are_run_together(words, len(texts))
    if tokens == "char" or (tokens == "auto" and lacks_spaces):
        tokenizer = train_characters(words)
        reason = "The text is written without spaces, so each" if tokens == "auto" else "Each"
        log.info(
            f"{reason} character is a token: {len(tokenizer):,} in all. --vocab-size applies only to --tokens bpe."
        )
        return tokenizer
    tokenizer = train_tokenizer(words, vocab_size, tokens == "bpe" or share < NOTABLE_SHARE, model_so_far)
    if lacks_spaces and (uses := sum(map(len, tokenizer.encode(texts))) / len(tokenizer)) < _FEWEST_USES_OF_A_PIECE:
        log.warning(
            f"The text has no spaces, and uses each of the {len(tokenizer):,} pieces only {uses:.1f} times on average: "
            "they are whole phrases, too rare to learn. Pass --tokens char, or lower --vocab-size."
        )
    return tokenizer


def with_alphabet(words: Counter[str], alphabet: Sequence[str]) -> Tokenizer | None:
    """The characters of a published model, and the few more that the text has. None if they do not spell it."""
    if not alphabet:
        return None
    lacking = unknown_characters(words.elements(), alphabet)
    share = lacking.total() / max(sum(len(word) * count for word, count in words.items()), 1)
    listed = some([repr(character) for character, _ in lacking.most_common()], 10)
    if share > _MOST_SHARE_TO_ADD:
        log.info(f"The base cannot write {share:.0%} of the text's characters ({listed}), so it gets a new head.")
        return None
    log.info("The base's alphabet spells the text, so it keeps its head." + (f" It gains {listed}." if lacking else ""))
    return train_characters(words + Counter(alphabet))


def _are_run_together(words: Counter[str], transcripts: int) -> bool:
    """Whether each transcript is a sentence without its spaces, such as a string of digits, rather than one word."""
    total = words.total()
    if total < _FEWEST_TRANSCRIPTS_TO_JUDGE or total > 1.1 * transcripts or len(words) < total / 2:
        return False
    characters = "".join(words)
    cased = sum(character.isupper() or character.islower() for character in characters)
    return len(characters) > _LONGEST_MEAN_WORD * len(words) or cased < len(characters) / 2


def train_tokenizer(
    words: Counter[str], vocab_size: int | None, merge_unspaced: bool = True, model_so_far: bytes = b""
) -> Tokenizer:
    """BPE. Without `merge_unspaced`, each character of a script without spaces stays a piece of its own."""
    pieces = _trainable(words)
    characters = sorted({character for piece in pieces for character in piece})
    # The trainer skips a literal "<unk>", whose characters must still be spelled.
    pieces.update(character for character in characters if character in "".join(SPECIAL_PIECES))
    smallest = len(SPECIAL_PIECES) + len(characters) + 1
    single = [] if merge_unspaced else UNSPACED_CHARACTER.findall("".join(characters))
    required = "".join(sorted(set(characters) - set(single)))

    def of_size(size: int) -> Tokenizer:
        size = max(size, smallest)
        return _train(pieces, model_type="bpe", vocab_size=size, required_chars=required, user_defined_symbols=single)

    # Earlier releases gave every folder that size. Their runs need the same tokenizer, after a move or an upgrade too.
    if not vocab_size and model_so_far and (usual := of_size(ICEFALLS_VOCAB_SIZE)).model == model_so_far:
        tokenizer = usual
    else:
        tokenizer = of_size(vocab_size or _suitable_size(words, smallest))
    if not vocab_size:
        log.info(f"For {plural(words.total(), 'word')}, --vocab-size auto is {len(tokenizer):,}.")
    elif vocab_size < smallest:
        log.warning(
            f"--vocab-size {vocab_size} cannot hold the text's {len(characters):,} characters. "
            f"Using the smallest size that can, {len(tokenizer):,}."
        )
    elif len(tokenizer) < vocab_size:
        log.warning(
            f"The text cannot support --vocab-size {vocab_size}. Using the largest that it can, {len(tokenizer):,}."
        )
    return tokenizer


def _suitable_size(words: Counter[str], smallest: int) -> int:
    """Words that are all heard often enough can be pieces of their own. Else less text needs shorter pieces."""
    is_closed = words.total() >= _FEWEST_USES_OF_A_PIECE * len(words)
    size = ICEFALLS_VOCAB_SIZE if is_closed else min(math.isqrt(words.total()), ICEFALLS_VOCAB_SIZE)
    return max(size, smallest + _FEWEST_MERGES)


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
