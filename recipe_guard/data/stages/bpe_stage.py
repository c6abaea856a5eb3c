"""Stage 2: train the tokenizer, or adopt the user's, and see how well it fits each split."""

import io
import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import sentencepiece as spm

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Verdict, rejected
from recipe_guard.common.files import file_digest, write_bytes, write_lines
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.stages.ownership import claim
from recipe_guard.data.stages.stage import Stage, Tolerance
from recipe_guard.models.tokenizer import SPECIAL_PIECES, Tokenizer

log = logging.getLogger(__name__)

_RESERVED_CHARACTERS = "\u2581\u2585\0"  # sentencepiece's own marks for a space and for the unknown
_LONGEST_WORD = 500  # in a script without spaces a whole transcript is one word
_UNKNOWN_RATE_WORTH_A_WARNING = 0.001


def run_bpe(data: DataDir, vocab_size: int, supplied: Path | None, tolerance: Tolerance) -> None:
    cuts = [file_digest(data.prepared(data.cuts(split))) for split in data.splits()]
    stage = Stage(data, "bpe", cuts, file_digest(supplied) if supplied else vocab_size)
    if not stage.is_up_to_date():
        tables = {split: CutTable.read(data.cuts(split)) for split in data.splits()}
        words = Counter(word for text in tables["train"].texts for word in (text or "").split())
        tokenizer = Tokenizer.load(supplied) if supplied else train_tokenizer(words, vocab_size)
        claim(data, [data.lang])
        stage.begin()
        for split, table in tables.items():
            changed = _examine(split, table, tokenizer)
            stage.record_verdicts(split, changed if split == "train" and not supplied else {})
        _warn_of_case(tables, tokenizer if supplied else None)
        stage.finish([], lasting=_write_lang(data, tokenizer, words))
    stage.conclude(tolerance)


def train_tokenizer(words: Counter[str], vocab_size: int) -> Tokenizer:
    pieces: Counter[str] = Counter()
    for word, count in words.items():
        if not any(mark in word for mark in _RESERVED_CHARACTERS):
            for start in range(0, len(word), _LONGEST_WORD):
                pieces[word[start : start + _LONGEST_WORD]] += count
    characters = sorted({character for piece in pieces for character in piece})
    if not characters:
        raise RecipeError("No training transcript has any text, so there is nothing to learn.")
    # The trainer skips a literal "<unk>", whose characters must still be spelled.
    pieces.update(character for character in characters if character in "".join(SPECIAL_PIECES))
    smallest = len(SPECIAL_PIECES) + len(characters) + 1
    model = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in sorted(pieces.items())),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=max(vocab_size, smallest),
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="".join(characters),
        normalization_rule_name="identity",  # the default, NFKC, changes Thai and Persian words
        control_symbols=list(SPECIAL_PIECES[:2]),  # unlike icefall's, no text can encode to these
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    tokenizer = Tokenizer(model.getvalue())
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


def _examine(split: str, table: CutTable, tokenizer: Tokenizer) -> dict[str, Verdict]:
    """Report the unknown tokens, and return the transcripts that do not come back as they went in."""
    changed = {}
    total = unknown = 0
    for name, text, tokens in zip(table.ids, table.texts, table.tokens(tokenizer), strict=True):
        total += len(tokens)
        unknown += tokens.count(tokenizer.unknown_id)
        if text is not None and (result := tokenizer.decode(tokens)) != text:
            changed[name] = round_trip_fault(text, result)
    rate = unknown / max(total, 1)
    log.log(
        logging.WARNING if rate > _UNKNOWN_RATE_WORTH_A_WARNING else logging.INFO,
        f"{split}: {unknown:,} of {plural(total, 'token')} are unknown ({rate:.2%}); "
        f"the tokenizer changes {plural(len(changed), 'transcript')}.",
    )
    return changed


def round_trip_fault(text: str, result: str) -> Verdict:
    lost = ", ".join(f"U+{ord(character):04X}" for character in sorted(set(text) - set(result)))
    return rejected("untokenizable", f"has characters that the tokenizer cannot keep ({lost}). Remove them.")


def _case_of(texts: Iterable[str | None]) -> str | None:
    upper = lower = 0
    for character, count in Counter("".join(filter(None, texts))).items():
        upper, lower = upper + count * character.isupper(), lower + count * character.islower()
    if upper + lower == 0:
        return None
    return "upper" if upper > 9 * lower else "lower" if lower > 100 * upper else "mixed"


def _warn_of_case(tables: dict[str, CutTable], supplied: Tokenizer | None) -> None:
    cases = {split: _case_of(table.texts) for split, table in tables.items()}
    if supplied:
        cases["--bpe-model"] = _case_of(piece for piece in supplied.pieces if not piece.startswith("<"))
    for name, case in cases.items():
        if case and cases["train"] and case != cases["train"]:
            log.warning(
                f"Case mismatch: train is in {cases['train']} case, but {name} is in {case} case. "
                "Words that differ in case count as errors. See --normalize-text."
            )


def _write_lang(data: DataDir, tokenizer: Tokenizer, words: Iterable[str]) -> list[Path]:
    before, after = ["<eps>", "!SIL", "<SPOKEN_NOISE>", "<UNK>"], ["#0", "<s>", "</s>"]
    tables = {
        data.lang / "tokens.txt": [*tokenizer.pieces, "#0"],
        data.lang / "words.txt": [*before, *sorted(set(words) - {*before, *after}), *after],
    }
    for path, symbols in tables.items():
        write_lines(path, (f"{symbol} {number}" for number, symbol in enumerate(symbols)))
    write_bytes(data.bpe_model, tokenizer.model)

    for link in data.root.glob("lang_bpe_*"):
        if link.is_symlink() and link.readlink() == Path(data.lang.name):
            link.unlink()
    alias = data.root / f"lang_bpe_{len(tokenizer)}"
    if alias.exists() or alias.is_symlink():
        log.warning(f"{alias} exists and is left alone. The tokenizer of this run is in {data.lang}.")
    else:
        alias.symlink_to(data.lang.name)
    return [*tables, data.bpe_model]
