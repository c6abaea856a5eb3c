"""Stage 2: train the tokenizer, or adopt the user's, and see how well it fits each split."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from recipe_guard.common.console import plural, some
from recipe_guard.common.corpora import label_of
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Verdict, rejected
from recipe_guard.common.files import file_digest, write_bytes, write_lines
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.stages.stage import Stage, Tolerance
from recipe_guard.data.text.advice import advise
from recipe_guard.data.text.alphabet import unknown_characters
from recipe_guard.data.text.vocabulary import ICEFALLS_VOCAB_SIZE, choose_and_train, with_alphabet
from recipe_guard.experiment import published
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_UNKNOWN_RATE_WORTH_A_WARNING = 0.001


def run_bpe(
    data: DataDir,
    tokens: str,
    vocab_size: int | None,
    supplied: Path | None,
    finetuning: Finetuning,
    tolerance: Tolerance,
) -> None:
    keeps_tokenizer = bool(finetuning) and not finetuning.new_tokenizer and not finetuning.published_folder
    alphabet = _alphabet_of_base(finetuning, is_chosen=bool(supplied) or tokens == "bpe")
    if finetuning.is_wav2vec2 and not keeps_tokenizer and not supplied and tokens == "auto":
        tokens = "char"
    if keeps_tokenizer:
        supplied = _tokenizer_of_base(finetuning, supplied, tokens)
    if supplied and tokens != "auto":
        raise UsageError(f"--tokens {tokens} trains a tokenizer, and --bpe-model supplies one. Leave out one of them.")
    cuts = [file_digest(data.prepared(data.cuts(split))) for split in data.splits()]
    # auto adds nothing to the fingerprint, so that a folder prepared without --tokens keeps its tokenizer.
    choice = [] if tokens == "auto" else [tokens, *alphabet]
    if not vocab_size and Stage(data, "bpe", cuts, ICEFALLS_VOCAB_SIZE, *choice).last_ran_on_these_inputs:
        vocab_size = ICEFALLS_VOCAB_SIZE  # auto would keep that tokenizer, so there is nothing to do
    stage = Stage(data, "bpe", cuts, file_digest(supplied) if supplied else vocab_size, *choice)

    def work() -> None:
        tables = {split: CutTable.read(data.cuts(split)) for split in data.splits()}
        texts = list(filter(None, tables["train"].texts))
        words = Counter(word for text in texts for word in text.split())
        if supplied:
            tokenizer = Tokenizer.load(supplied)
        else:
            so_far = data.bpe_model.read_bytes() if data.bpe_model.is_file() else b""
            tokenizer = with_alphabet(words, alphabet) or choose_and_train(texts, words, tokens, vocab_size, so_far)
        stage.begin(data.lang)
        for split, table in tables.items():
            changed = _examine(split, table, tokenizer)
            stage.record_verdicts(split, changed if split == "train" and not supplied else {})
        advise(tables, tokenizer.pieces if supplied else ())
        stage.finish([], lasting=_write_lang(data, tokenizer, words))

    stage.run(work, tolerance)
    if keeps_tokenizer:
        tokenizer = Tokenizer.load(data.bpe_model)
        for corpus, table in CutTable.read(data.cuts("train")).by_corpus(data.corpora()).items():
            _report_unspellable(label_of("train", corpus), table, tokenizer, tolerance.max_rejected)


def _alphabet_of_base(finetuning: Finetuning, is_chosen: bool) -> list[str]:
    """The characters of a published model whose head may be kept. `is_chosen` if the user asks for other tokens."""
    if finetuning.new_tokenizer or not (folder := finetuning.published_folder):
        return []
    if (alphabet := published.characters_of(published.alphabet_of(folder))) and is_chosen:
        raise UsageError("The base has its own characters, so --bpe-model and --tokens bpe need --new-tokenizer true.")
    return alphabet


def _tokenizer_of_base(finetuning: Finetuning, supplied: Path | None, tokens: str) -> Path:
    if tokens != "auto":
        raise UsageError(
            f"--tokens {tokens} trains a tokenizer, so with --finetune-from it needs --new-tokenizer true."
        )
    if not supplied and not finetuning.bpe_model.exists():
        raise UsageError(
            f"There is no bpe.model beside {finetuning.checkpoint}. Name its tokenizer with --bpe-model, or keep only "
            "its encoder with --new-tokenizer true."
        )
    return supplied or finetuning.bpe_model


def _report_unspellable(label: str, train: CutTable, tokenizer: Tokenizer, most: float) -> None:
    """Fine-tuning would teach the model to say <unk> for it."""
    if not (rows := [row for row, tokens in enumerate(train.tokens(tokenizer)) if tokenizer.unknown_id in tokens]):
        return
    unknown = unknown_characters((train.texts[row] or "" for row in rows), tokenizer.pieces)
    message = (
        f"The base model's tokenizer cannot spell {len(rows):,} of {plural(len(train), 'transcript')} of {label}, "
        f"such as that of {train.ids[rows[0]]} ({train.source(rows[0])}). It lacks "
        f"{some([repr(character) for character, _ in unknown.most_common()], 10)}. If it is a matter of case or "
        "punctuation, pass --normalize-text upper, or lower. Otherwise --new-tokenizer true keeps only the encoder."
    )
    if len(rows) > most * len(train):
        raise RecipeError(f"{message} To train on them as they are, raise --max-rejected.")
    log.warning(message)


def _examine(split: str, table: CutTable, tokenizer: Tokenizer) -> dict[str, Verdict]:
    """Report the unknown tokens, and return the transcripts that do not come back as they went in."""
    changed = {}
    total = unknown = 0
    for name, text, tokens in zip(table.ids, table.texts, table.tokens(tokenizer), strict=True):
        total += len(tokens)
        unknown += tokens.count(tokenizer.unknown_id)
        if text is not None and (result := tokenizer.decode(tokens)) != text:
            changed[name] = _round_trip_fault(text, result)
    rate = unknown / max(total, 1)
    log.log(
        logging.WARNING if rate > _UNKNOWN_RATE_WORTH_A_WARNING else logging.INFO,
        f"{split}: {unknown:,} of {plural(total, 'token')} are unknown ({rate:.2%}); "
        f"the tokenizer changes {plural(len(changed), 'transcript')}.",
    )
    return changed


def _round_trip_fault(text: str, result: str) -> Verdict:
    lost = ", ".join(f"U+{ord(character):04X}" for character in sorted(set(text) - set(result)))
    return rejected("untokenizable", f"has characters that the tokenizer cannot keep ({lost}). Remove them.")


def _write_lang(data: DataDir, tokenizer: Tokenizer, words: Iterable[str]) -> list[Path]:
    before, after = ["<eps>", "!SIL", "<SPOKEN_NOISE>", "<UNK>"], ["#0", "<s>", "</s>"]
    tables = {
        data.lang / "tokens.txt": [*tokenizer.pieces, "#0"],
        data.lang / "words.txt": [*before, *sorted(set(words) - {*before, *after}), *after],
    }
    for path, symbols in tables.items():
        write_lines(path, (f"{symbol} {number}" for number, symbol in enumerate(symbols)))
    write_bytes(data.bpe_model, tokenizer.model)

    for link in data.lang_aliases():
        link.unlink()
    alias = data.root / f"lang_bpe_{len(tokenizer)}"
    if alias.exists() or alias.is_symlink():
        log.warning(f"{alias} exists and is left alone. The tokenizer of this run is in {data.lang}.")
    else:
        alias.symlink_to(data.lang.name)
    return [*tables, data.bpe_model]
