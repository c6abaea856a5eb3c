"""Stage 0: read the sources, measure their audio, and write lhotse cuts, references and the ledger."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

from recipe_guard.common.console import plural, some
from recipe_guard.common.corpora import Corpora, corpus_of, id_prefix, label_of, own_id
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Unusable, rejected
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import Json, digest, file_version, write_json, write_jsonl
from recipe_guard.data.audio.locations import search_roots
from recipe_guard.data.audio.tracks import Track
from recipe_guard.data.commands import check_command, check_manifest
from recipe_guard.data.foreign_cuts import (
    choose_channel,
    command_channels,
    files_behind,
    has_our_features,
    parts,
    supervisions_of,
)
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir, corpus_names, split_name_of
from recipe_guard.data.ledger import printable
from recipe_guard.data.options import ImportOptions
from recipe_guard.data.references import Reference, write_references
from recipe_guard.data.sources.formats import read_source
from recipe_guard.data.sources.lhotse_cuts import adopt_cut
from recipe_guard.data.sources.stored_features import drop_other_features
from recipe_guard.data.sources.utterance import Utterance, refuse_models_label
from recipe_guard.data.stages.measuring import Outcome, measure, report_mixing
from recipe_guard.data.stages.stage import Stage, Tolerance, claim, refuse_as_inputs, refuse_theirs
from recipe_guard.data.text.advice import warn_of_unlike_corpora
from recipe_guard.data.text.normalize import is_turkish, normalize
from recipe_guard.runtime.processes import Workers

log = logging.getLogger(__name__)


_FEWEST_TO_HOLD_OUT_FROM = 50
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 1000


def name_splits(trains: Sequence[Path], dev: Path | None, tests: Sequence[Path]) -> dict[str, Path]:
    """The first test set is `test`; further ones are named after their folders or files.

    Each of several training corpora is `train/NAME`.
    """
    if len({source.resolve() for source in trains}) < len(trains):
        raise UsageError("--train names one source twice. To draw it more often, use --train-weight.")
    names = [f"train/{name}" for name in corpus_names(trains)] if len(trains) > 1 else ["train"]
    sources = dict(zip(names, trains, strict=True)) | ({"dev": dev} if dev else {})
    for number, source in enumerate(tests):
        name = base = split_name_of(source) if number else "test"
        copy = 1
        while not name or name in sources or name in FILTERED_SPLITS:
            copy += 1
            name = f"{base}{copy}"
        sources[name] = source
    return sources


def run_import(
    data: DataDir,
    sources: dict[str, Path],
    options: ImportOptions,
    workers: Workers,
    tolerance: Tolerance,
    role: str | None = None,
    weights: Sequence[float] = (),
) -> None:
    """`role` is the split to take from a source that has several, if not the one that it is imported as."""
    corpora = _weigh_corpora(sources, weights)
    _claim_outputs(data, sources)
    splits: dict[str, list[Utterance]] = {}
    for name, source in sources.items():
        split, _, corpus = name.partition("/")
        splits.setdefault(split, []).extend(_read(source, role or split, corpus, options, data))
    for utterances in splits.values():
        utterances.sort(key=lambda utterance: utterance.id)  # the order of lines or corpora must not change the model
    everything = [utterance for utterances in splits.values() for utterance in utterances]
    outcomes = measure(data, everything, options, workers)
    if "train" in splits and "dev" not in splits:
        splits = _hold_out_dev(splits, corpora)

    def cut_of(utterance: Utterance) -> Json:
        return _cut(utterance, outcomes[utterance.audio, utterance.channel] if utterance.audio else None)

    # Measuring is remembered recording by recording, so here only the result has to be compared.
    content = hashlib.sha256()
    for utterance in everything:
        foreign_files = filter(os.path.exists, files_behind(utterance.cut or {}))
        content.update(digest(utterance, list(map(file_version, foreign_files))).encode())
    tracks = [outcome.path for outcome in outcomes.values() if isinstance(outcome, Track)]
    layout = {split: len(utterances) for split, utterances in splits.items()}
    several = {"corpora": corpora} if corpora else {}
    stage = Stage(data, "import", content.hexdigest(), layout | several, tracks, str(data.root.resolve()))

    def work() -> None:
        report_mixing(everything, outcomes)
        if corpora:
            usable = _usable_by_corpus(splits["train"], corpora)
            warn_of_unlike_corpora({corpus: [each.text for each in own] for corpus, own in usable.items()})
        stage.begin()
        outputs = [data.splits_file]
        for split, utterances in splits.items():
            write_jsonl(data.imported_cuts(split), (cut_of(u) for u in utterances if not u.is_rejected))
            rows = (utterance.row("import") for utterance in utterances)
            if corpora and split == "train":
                rows = (replace(row, corpus=corpus_of(row.id, corpora)) for row in rows)
            stage.record_rows(split, rows)
            outputs += [data.imported_cuts(split), data.ledger(split)]
            if split != "train":
                references = (Reference(one.id, one.text, one.speaker or one.id, one.choices) for one in utterances)
                write_references(data.references(split), references)
                outputs.append(data.references(split))
        write_json(data.splits_file, {"splits": list(splits)} | several)
        folder = data.decoded_audio.resolve()
        decoded = [data.decoded_audio / path.name for path in map(Path, tracks) if path.parent == folder]
        read_from = [name for u in everything if u.cut for name in files_behind(u.cut)]
        stage.finish(outputs, lasting=decoded, inputs=[*read_from, *(audio.path for audio, _ in outcomes)])

    stage.run(work, tolerance)


def _weigh_corpora(sources: dict[str, Path], weights: Sequence[float]) -> Corpora:
    trains = {name.partition("/")[2]: source for name, source in sources.items() if name.partition("/")[0] == "train"}
    if len(weights) not in (0, len(trains)):
        raise UsageError(
            f"There are {len(trains)} of --train and {len(weights)} of --train-weight. "
            "Give a weight for each corpus, in the same order, or none."
        )
    if len(trains) < 2:
        return {}
    corpora: dict[str, float | None] = dict(zip_longest(trains, weights))
    for name, weight in corpora.items():
        weighed = f" Its weight is {weight:g}." if weight else ""
        log.info(f"{label_of('train', name)} is {trains[name]}. Its ids start with {id_prefix(name)} here.{weighed}")
    return dict(sorted(corpora.items()))


def _claim_outputs(data: DataDir, sources: dict[str, Path]) -> None:
    refuse_as_inputs(data, sources.values())
    splits = list(dict.fromkeys(name.partition("/")[0] for name in [*sources, "dev"]))
    refuse_theirs(data, [*map(data.cuts, splits), data.features, data.lang, data.limits])  # before the long work
    by_split = [path(split) for split in splits for path in (data.imported_cuts, data.ledger, data.references)]
    claim(data, [*by_split, data.splits_file, data.decoded_audio, data.failed_ledgers])


def _read(source: Path, split: str, corpus: str, options: ImportOptions, data: DataDir) -> list[Utterance]:
    utterances = read_source(source, options, unpack_to=data.decoded_audio.resolve(), split=split)
    for utterance in utterances:
        if split != "train":
            refuse_models_label(utterance.id, utterance.source)
        _judge_commands(utterance, options.audio.allow_pipes)
    roots = search_roots(source if source.is_dir() else source.parent, options.audio_root)
    drop_other_features(source, utterances, options.audio, partial(adopt_cut, roots=roots))
    turkish = bool(options.normalize_case) and is_turkish(utterance.text for utterance in utterances)
    for utterance in utterances:
        if utterance.cut and options.channel is not None:
            utterance.judge(choose_channel(utterance.cut, options.channel))
        elif utterance.channel is None:
            utterance.channel = options.channel
        utterance.rewrite(partial(normalize, case=options.normalize_case, turkish=turkish))
        if not utterance.text and split in FILTERED_SPLITS and not options.allow_empty_text:
            detail = "has an empty transcript. Write one, or pass --allow-empty-text true."
            utterance.judge(rejected("empty_transcript", detail))
    if split not in FILTERED_SPLITS and (empty := [u.id for u in utterances if not u.text and not u.is_rejected]):
        log.warning(
            f"{split} has {plural(len(empty), 'utterance')} with an empty transcript: {some(empty)}. "
            "Any word that is recognised there counts as an error."
        )
    if corpus:
        if not utterances:
            raise RecipeError(f"{source} holds no utterance. Leave it out of --train.")
        for utterance in utterances:
            _prefix_names(utterance, id_prefix(corpus))
    return utterances


def _prefix_names(utterance: Utterance, prefix: str) -> None:
    names = utterance.id, utterance.speaker, utterance.recording_id
    utterance.id, utterance.speaker, utterance.recording_id = (name and prefix + name for name in names)
    if utterance.cut and not utterance.is_rejected:
        for supervision in supervisions_of(utterance.cut):
            supervision["id"] = utterance.id


def _judge_commands(utterance: Utterance, allow_pipes: bool | None) -> None:
    """Under auto, a command that is not allowed stops the run. With `false`, the user expects to lose such audio."""
    cut, audio = utterance.cut, utterance.audio
    if cut and allow_pipes is False and has_our_features(cut) and command_channels(cut):
        for part in parts(cut):
            part.pop("recording", None)  # its features do
    try:
        check_manifest(cut, allow_pipes)
        if audio and audio.command:
            check_command(audio.command, allow_pipes)
    except Unusable as refusal:
        source = (audio and audio.source) or utterance.source
        if allow_pipes is None:
            raise RecipeError(f"{source}: {utterance.id} {refusal.detail}") from None
        utterance.judge(rejected(refusal.code, refusal.detail, source))
        utterance.audio = None


def _usable_by_corpus(train: Iterable[Utterance], corpora: Corpora) -> dict[str, list[Utterance]]:
    usable = defaultdict(list)
    for utterance in train:
        if not utterance.is_rejected:
            usable[corpus_of(utterance.id, corpora)].append(utterance)
    return usable


def _hold_out_dev(splits: dict[str, list[Utterance]], corpora: Corpora) -> dict[str, list[Utterance]]:
    """A corpus gives the utterances that it would give alone, so a model that was trained on it has not seen them."""
    train, chosen = splits["train"], set[str]()
    transcribed = [utterance for utterance in train if not utterance.is_model_labelled]
    if train and not transcribed:
        raise UsageError("Train has only a model's labels, so no dev set can be held out. Name a transcribed --dev.")
    for usable in _usable_by_corpus(transcribed, corpora).values():
        ids = sorted((utterance.id for utterance in usable), key=lambda name: digest(own_id(name, corpora)))
        chosen.update(ids[: min(round(len(ids) * _HELD_OUT_SHARE), _MOST_HELD_OUT)])
    if len(train) < _FEWEST_TO_HOLD_OUT_FROM or not chosen:
        count = sum(not utterance.is_rejected for utterance in transcribed)
        log.warning(f"There is no --dev, and {plural(count, 'usable utterance')} are too few to hold any out.")
        return splits
    log.info(f"There is no --dev, so {plural(len(chosen), 'utterance')} of train become dev.")
    moved = {"train": [u for u in train if u.id not in chosen], "dev": [u for u in train if u.id in chosen]}
    return moved | {split: utterances for split, utterances in splits.items() if split != "train"}


def _cut(utterance: Utterance, track: Outcome) -> Json:
    seconds = round(utterance.seconds, 8)
    labels = {"text": utterance.text, "speaker": utterance.speaker}
    custom = {"source": printable(utterance.source)}
    if not isinstance(track, Track):
        assert utterance.cut
        for own in (own for part in parts(utterance.cut) for own in part.get("supervisions", [])):
            own |= labels | {"custom": (own.get("custom") or {}) | custom}
        return utterance.cut | {"id": utterance.id}
    name = utterance.recording_id + ("" if utterance.channel is None else f"-channel{utterance.channel}")
    span = {"id": utterance.id, "start": 0.0, "duration": seconds, "channel": 0}
    recording = {
        "id": name,
        "sources": [{"type": "file", "channels": [0], "source": track.path}],
        "sampling_rate": SAMPLE_RATE,
        "num_samples": track.samples,
        "duration": track.samples / SAMPLE_RATE,
        "channel_ids": [0],
    }
    supervision = span | labels | {"recording_id": name, "custom": custom}
    return span | {"start": utterance.start, "supervisions": [supervision], "recording": recording, "type": "MonoCut"}
