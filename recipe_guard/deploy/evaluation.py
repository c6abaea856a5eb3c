"""`decode` and `evaluate`: scoring a trained model on the prepared test sets, or on new ones."""

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import click

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import Json, locked
from recipe_guard.common.options import Folders
from recipe_guard.data.layout import DataDir, EvaluationSet
from recipe_guard.data.options import FbankOptions, ImportOptions
from recipe_guard.data.overlap import shared_audio
from recipe_guard.data.references import read_references
from recipe_guard.data.stages.fbank_stage import run_fbank
from recipe_guard.data.stages.import_stage import run_import
from recipe_guard.data.stages.stage import Tolerance
from recipe_guard.data.text.alphabet import (
    suitable_normalization,
    trained_normalization,
    unknown_characters,
    warn_of_unknown_characters,
)
from recipe_guard.data.text.normalize import normalize
from recipe_guard.decode.decoder import Decoder
from recipe_guard.decode.guidance import Guidance
from recipe_guard.decode.options import DecodeOptions
from recipe_guard.decode.test_sets import SplitDecoder, Workers, leave_threads_to_workers
from recipe_guard.decode.tuning import tune_weights
from recipe_guard.deploy.base_model import base_name, wind_back
from recipe_guard.deploy.leaks import INHERITED, find_leaks, find_training_data
from recipe_guard.deploy.loading import load_model
from recipe_guard.deploy.stress import StressTest, stress_complaints, stress_lines
from recipe_guard.experiment.published import folder_of, results_folder
from recipe_guard.runtime.processes import Pool
from recipe_guard.runtime.ranks import process_group, writing_to
from recipe_guard.runtime.supervisor import is_a_rank
from recipe_guard.scoring.coverage import Coverage, choose_splits
from recipe_guard.scoring.error_rates import headline

log = logging.getLogger(__name__)

_NO_BUDGET = Tolerance(max_rejected=1)  # what is rejected counts in the score, as deleted
_LONGEST_WAIT_FOR_A_RANK = timedelta(days=1)  # ranks meet only when they have finished a split
_CHARACTERS_WORTH_A_BEAM = 15_000  # about 3,000 words. Fewer seldom tell a transducer's two searches apart

Split = tuple[DataDir, str]


def decode_prepared(folders: Folders, options: DecodeOptions, splits: Sequence[str]) -> None:
    with (data := DataDir(folders.data_dir)).in_use():
        test_sets = [(data, split) for split in choose_splits(data, splits)]
        model = replace(options.model, bpe_model=options.model.bpe_model or data.prepared(data.bpe_model))
        _Decoding(folders, replace(options, model=model), data).run(test_sets, _dev_set_of(data))


def evaluate(
    folders: Folders,
    options: DecodeOptions,
    reading: ImportOptions,
    test: Sequence[Path],
    dev: Path | None,
    nj: int,
    stress: bool = False,
) -> None:
    if is_a_rank():
        raise UsageError("evaluate does not run under torchrun. Start it once, with a --world-size for its workers.")
    if dev and not options.guiding.lm:
        raise UsageError("--dev is for tuning the weights of --lm. To score a set, name it with --test.")
    exp_dir, decoding = results_folder(folders.exp_dir), _Decoding(folders, options)
    tokenizer, prepared = decoding.decoder.tokenizer, decoding.training_data or DataDir(folders.data_dir)
    splits = prepared.splits() if prepared.splits_file.exists() else []
    sources, pool = {path.resolve(): path for path in test}, Pool(nj, options.stall_timeout)

    def prepare(source: Path, role: str | None = None) -> Split:
        """`role` picks the rows of a source that has several splits, which may so be both dev and test."""
        own = EvaluationSet.claim(exp_dir, source / role if role and source.resolve() in sources else source, splits)
        log.info(f"{source} is the set {own.name}. Its ledger is {own.data.ledger(own.name)}.")

        def texts_in(case: str | None) -> list[str]:
            run_import(own.data, {own.name: source}, replace(reading, normalize_case=case), pool, _NO_BUDGET, role)
            return [reference.text for reference in read_references(own.data.references(own.name)).values()]

        if reading.normalize_case == "auto":
            texts = _in_the_models_form(own, folder_of(folders.exp_dir), tokenizer.alphabet, texts_in)
        else:
            texts = texts_in(reading.normalize_case)
        run_fbank(own.data, FbankOptions(allow_pipes=reading.audio.allow_pipes), pool, _NO_BUDGET)
        if not tokenizer.is_byte_level:
            warn_of_unknown_characters(own.name, texts, tokenizer.alphabet)
        return own.data, own.name

    prepared_dev = _dev_set_of(decoding.training_data) if options.guiding.lm and not dev else None
    with locked(exp_dir / "evaluate"), prepared.in_use() if prepared_dev else nullcontext():
        test_sets = {path: prepare(source) for path, source in sources.items()}
        dev_set = prepare(dev, "dev") if dev else prepared_dev
        if dev and dev_set and (same := test_sets.get(dev.resolve())) and shared_audio(*same, *dev_set):
            raise UsageError(f"{dev} is both --dev and --test. Weights that are tuned on a test set flatter its score.")
        decoding.run(list(test_sets.values()), dev_set, stress)


def _in_the_models_form(
    own: EvaluationSet, model_dir: Path, alphabet: list[str], texts_in: Callable[[str | None], list[str]]
) -> list[str]:
    """A corpus that came normalised was trained on as it is. New text is normalised only if the model needs that."""
    if (case := trained_normalization(model_dir, alphabet)) or not (case := suitable_normalization(alphabet)):
        return texts_in(case)
    if not (decided := own.data.root / ".normalized").exists():  # or each run would import twice
        lacking = unknown_characters(texts := texts_in(None), alphabet)
        if unknown_characters((normalize(text, case) for text in texts), alphabet).total() >= lacking.total():
            return texts
        decided.touch()
    log.info(f"{own.name} has case or punctuation that the model lacks, and is read with --normalize-text {case}.")
    return texts_in(case)


def _dev_set_of(data: DataDir | None) -> Split | None:
    return (data, "dev") if data and "dev" in data.splits() else None


class _Decoding:
    def __init__(self, folders: Folders, options: DecodeOptions, text_data: DataDir | None = None) -> None:
        """`text_data` has the transcripts for `--lm train`. By default it is the training data."""
        self._options, self._threads = options, leave_threads_to_workers()
        self._exp_dir, self._model_dir = results_folder(folders.exp_dir), folder_of(folders.exp_dir)
        model = load_model(self._model_dir, options.model)
        self.training_data = find_training_data(self._model_dir, model.tokenizer.model, folders.data_dir)
        guidance = Guidance.load(options.guiding, model.tokenizer, folders.exp_dir, text_data or self.training_data)
        self.decoder = Decoder(model, options.search, guidance)
        self._methods = self.decoder.methods(options.methods)

    def run(self, test_sets: Sequence[Split], dev_set: Split | None, stress: bool = False) -> None:
        """A language model is tuned on `dev_set`."""
        exp_dir, options, complaints = self._exp_dir, self._options, []
        count, methods = 1 if is_a_rank() else options.world_size, self._methods_for(test_sets)
        # Over gloo, since the GPUs belong to the workers.
        with (
            process_group("gloo", _LONGEST_WAIT_FOR_A_RANK),
            writing_to(exp_dir / "decode", exp_dir, "decode") as ranks,
        ):
            names = ", ".join(path.name for path in self.decoder.model.checkpoints)
            log.info(
                f"Decoding with {names}." if exp_dir == self._model_dir else f"The results go to {exp_dir}/decode."
            )
            threads = max(1, self._threads // count)
            workers = Workers(self.decoder, ranks, count, threads, options.stall_timeout, options.max_restarts)
            if dev_set:
                tune_weights(workers, methods, *dev_set)
            leaks, is_checked = find_leaks(self._model_dir, self.training_data, test_sets if ranks.rank == 0 else ())
            stressed = {split: StressTest(workers, methods, data, split).run() for data, split in test_sets if stress}
            for method, (data, split) in itertools.product(methods, test_sets):
                of_split = SplitDecoder(workers, method, data, split, exp_dir)
                of_split.coverage.leaks += leaks.get(split, ())
                facts: Json = {} if is_checked else {"leaks_checked": False}
                if result := of_split.run(facts | ({"stress": stressed[split][method]} if stress else {})):
                    click.echo("\n".join([f"{split}, {of_split.name}: {headline(result)}", *stress_lines(result)]))
                    complaints += of_split.coverage.complaints((), result, options.allow_missing)
                    complaints += [] if options.allow_missing else stress_complaints(split, result)
            self._score_base(workers, test_sets, leaks)
        if complaints:
            raise RecipeError(" ".join(dict.fromkeys(complaints)))

    def _methods_for(self, test_sets: Sequence[Split]) -> list[str]:
        if self._options.methods or "greedy_search" not in self._methods:
            return self._methods
        texts = (text for each in test_sets for text in Coverage.of_prepared(*each).texts.values())
        beam = ["modified_beam_search"] if sum(map(len, texts)) >= _CHARACTERS_WORTH_A_BEAM else []
        return list(dict.fromkeys(self._methods + beam))

    def _score_base(self, workers: Workers, test_sets: Sequence[Split], leaks: dict[str, list[str]]) -> None:
        """This comes last, since the base takes the model's place in memory."""
        base = wind_back(self.decoder.model, self._exp_dir)
        if not all(workers.ranks.gather(bool(base))) or not base:
            return
        workers = replace(workers, decoder=Decoder(base, self._options.search))
        method, name = workers.decoder.methods(())[0], base_name(self._exp_dir)
        for data, split in test_sets:
            of_split = SplitDecoder(workers, method, data, split, self._exp_dir, name="base")
            of_split.coverage.leaks += [leak for leak in leaks.get(split, ()) if leak.startswith(INHERITED)]
            if result := of_split.run({"base": {"from": name, "method": method}}):
                click.echo(f"{split}, before fine-tuning ({method}): {headline(result)}")
