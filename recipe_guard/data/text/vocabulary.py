"""What a model can write: its tokens, how its text was normalised, and what in the transcripts is hard to learn."""

import io
import logging
import math
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import regex
import sentencepiece as spm

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.text.normalize import SPELLING, normalize
from recipe_guard.data.text.scripts import NOTABLE_SHARE, TAG, UNSPACED_CHARACTER, case_of, unspaced_share
from recipe_guard.experiment import published
from recipe_guard.experiment.finetuning import Finetuning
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

_SHARE_WORTH_A_WARNING = 0.01  # of a split's transcripts
_UNLIKE_PUNCTUATION = 3  # times as many of one corpus's transcripts have marks as of another's
_EXCERPT_MARGIN = 15  # characters on each side
_CAPITAL = regex.compile(rf"(?:{TAG})(*SKIP)(*FAIL)|\p{{Lu}}")
# Apostrophes, hyphens and tags are usual in transcripts made for recognition.
_PUNCTUATION = regex.compile(rf"(?:['-]|{SPELLING})(*SKIP)(*FAIL)|\p{{P}}", regex.V1)

NORMALIZATION_FILE = "text.json"
_SPECIAL_PIECE = regex.compile(r"<.+>")  # <blk>, or a byte
_NOTABLE_UNKNOWN_SHARE = 0.01  # of the characters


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


def advise(tables: Mapping[str, CutTable], supplied_pieces: Sequence[str] = ()) -> None:
    """Warn while the text is still cheap to change. `tables` is by split, and `supplied_pieces` are --bpe-model's."""
    cases = {split: case_of(table.texts) for split, table in tables.items()}
    if cases["train"] == "mixed":
        advice = "Each spelling is learnt apart, and one for another is an error. --normalize-text folds the case."
        _warn({"train": tables["train"]}, _CAPITAL, "Mixed case: capitals", advice)
    cases["--bpe-model"] = case_of(supplied_pieces)
    for name, case in cases.items():
        if case and cases["train"] and case != cases["train"]:
            log.warning(
                f"Case mismatch: train is in {cases['train']} case, but {name} is in {case} case. "
                "--normalize-text upper or lower gives every split one case."
            )
    advice = "The model must guess them, and each wrong one is an error. --normalize-text upper or lower removes them."
    _warn(tables, _PUNCTUATION, "Punctuation: marks", advice)
    advice = (
        "A number can be read aloud in several ways, and --normalize-text leaves it as it is. Write numbers as they "
        "are spoken, or leave those utterances out of training with --exclude."
    )
    _warn(tables, regex.compile(r"\d"), "Digits: numbers", advice)


def warn_of_unlike_corpora(texts: Mapping[str, Sequence[str]]) -> None:
    """`texts` is by corpus."""
    cases = {name: case for name, own in texts.items() if (case := case_of(own))}
    marked = {name: sum(bool(_PUNCTUATION.search(text)) for text in own) / len(own) for name, own in texts.items()}
    advice = "The model would have to tell by ear which to write. --normalize-text upper or lower makes them alike."
    if len(set(cases.values())) > 1:
        found = ", ".join(f"{name} is in {case} case" for name, case in cases.items())
        log.warning(f"The corpora differ in case: {found}. {advice}")
    most, least = max(marked.values(), default=0), min(marked.values(), default=0)
    if most > max(_SHARE_WORTH_A_WARNING, _UNLIKE_PUNCTUATION * least):
        found = ", ".join(f"{share:.0%} of {name}" for name, share in marked.items())
        log.warning(f"The corpora differ in punctuation, which their transcripts have in {found}. {advice}")


def _warn(tables: Mapping[str, CutTable], pattern: "regex.Pattern[str]", what: str, advice: str) -> None:
    counts, example = [], ""
    for split, table in tables.items():
        rows = [row for row, text in enumerate(table.texts) if text and pattern.search(text)]
        if len(rows) > _SHARE_WORTH_A_WARNING * len(table):
            counts.append(f"{len(rows):,} of {plural(len(table), 'transcript')} of {split}")
            example = example or _example(table, rows[0], pattern)
    if counts:
        log.warning(f"{what} are in {' and '.join(counts)}, as in {example}. {advice}")


def _example(table: CutTable, row: int, pattern: "regex.Pattern[str]") -> str:
    text = table.texts[row] or ""
    start, end = next(pattern.finditer(text)).span()
    return f'{table.ids[row]} ({table.source(row)}), "{text[max(start - _EXCERPT_MARGIN, 0) : end + _EXCERPT_MARGIN]}"'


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
