"""From recordings to a Kaldi directory, with every second either kept or listed with a reason."""

import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from recipe_guard.common.console import hours, plural, progress
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Unusable, rejected
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import digest, locked
from recipe_guard.common.journal import Journal
from recipe_guard.data.audio.locations import search_roots
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import printable
from recipe_guard.data.options import ImportOptions
from recipe_guard.data.sources.audio_files import files_under, found_audio, ids_of, is_audio
from recipe_guard.data.sources.kaldi_dir import read_kaldi_dir
from recipe_guard.data.sources.utterance import MODEL_LABELLED, Utterance
from recipe_guard.data.text.normalize import is_turkish
from recipe_guard.decode.options import ModelOptions
from recipe_guard.deploy.labelling.conventions import Conventions
from recipe_guard.deploy.labelling.speech import Span, find_speech
from recipe_guard.deploy.labelling.teacher import Label, Teacher, TrainedTeacher
from recipe_guard.deploy.labelling.whisper import WhisperTeacher
from recipe_guard.deploy.loading import load_model
from recipe_guard.deploy.options import LabelOptions
from recipe_guard.deploy.segmented_corpus import LEFT_OUT, SegmentedCorpus, with_audio
from recipe_guard.experiment.published import model_type, name_of
from recipe_guard.runtime.failures import describe, in_halves

log = logging.getLogger(__name__)

_STATE = ".label"
_BATCH_SAMPLES = 240 * SAMPLE_RATE
_HIGHEST_COMPRESSION = 2.4  # text that shrinks more is one phrase over and over. Whisper's authors chose the limit


def label_recordings(
    teacher_folder: Path,
    source: Path,
    out: Path,
    data: DataDir,
    options: LabelOptions,
    reading: ImportOptions,
    choice: ModelOptions,
) -> str:
    """Returns a summary. Raises, after writing the rest, if a recording or a piece of one could not be used."""
    recordings = _read_recordings(source, reading)
    teacher: Teacher
    if model_type(teacher_folder) == "whisper":
        if choice != ModelOptions():
            raise UsageError("--epoch, --avg, --bpe-model and --icefall-recipe are for an experiment, not for Whisper.")
        conventions = Conventions.choose(data, reading.normalize_case, Conventions.as_spoken("upper"))
        teacher = WhisperTeacher(teacher_folder, options.language, spells_numbers=not conventions.has_digits)
    elif options.language:
        raise UsageError(f"--language is for Whisper, and {name_of(teacher_folder)} is another kind of model.")
    else:
        conventions = Conventions.choose(data, reading.normalize_case, Conventions())
        teacher = TrainedTeacher(load_model(teacher_folder, choice))
    log.info(f"The text is written {conventions}.")

    with locked(out / _STATE):
        work = _Work(Journal(out / _STATE / "journal"), teacher, options, reading)
        work.find_speech(recordings)
        work.ask_teacher([recording for recording in recordings if not recording.is_rejected])
        corpus, left_out = _sort_out(recordings, work, conventions, options.min_confidence)
        record = {
            "teacher": printable(name_of(teacher_folder)),
            "min_confidence": options.min_confidence,
            "kept_seconds": round(corpus.seconds, 3),
            "left_out_seconds": {code: round(seconds, 3) for code, seconds in sorted(left_out.items())},
        }
        corpus.write(out, record)

    total = corpus.seconds + sum(left_out.values())
    reasons = ", ".join(f"{code} {hours(seconds)}" for code, seconds in sorted(left_out.items()))
    summary = (
        f"Kept {hours(corpus.seconds)} of {hours(total)} ({corpus.seconds / (total or 1):.0%}), in "
        f"{plural(len(corpus.texts), 'utterance')}. {out / LEFT_OUT} lists the rest{f': {reasons}' if reasons else ''}."
    )
    if corpus.failures:
        failed = f"{corpus.failures:,} of {plural(len(recordings), 'recording')}"
        raise RecipeError(f"{failed} could not be used in full. {summary}")
    if not corpus.texts:
        raise RecipeError(f"Nowhere is the teacher sure that it hears words. {summary}")
    return summary


def _read_recordings(source: Path, reading: ImportOptions) -> list[Utterance]:
    if (source / "wav.scp").is_file():
        return read_kaldi_dir(source, search_roots(source, reading.audio_root), with_text=False)
    root, files = (source, filter(is_audio, files_under(source))) if source.is_dir() else (source.parent, [source])
    recordings: dict[str, Utterance] = {}
    for name, own in ids_of(str(path.relative_to(root)) for path in files).items():
        if own in recordings:
            raise RecipeError(f"{recordings[own].source} and {root / name} would both have the id {own}. Rename one.")
        recordings[own] = Utterance(own, printable(str(root / name)), audio=found_audio(root / name))
    if not recordings:
        raise RecipeError(f"{source} has no audio file and no wav.scp. List files with unusual suffixes in a wav.scp.")
    return list(recordings.values())


@dataclass(frozen=True)
class _Question:
    key: str
    samples: Samples


def _in_batches(questions: Iterable[_Question]) -> Iterator[list[_Question]]:
    batch, samples = list[_Question](), 0
    for question in questions:
        batch.append(question)
        if (samples := samples + len(question.samples)) >= _BATCH_SAMPLES:
            yield batch
            batch, samples = [], 0
    if batch:
        yield batch


class _Work:
    """The slow part. Its journal has what was heard, so a run that only judges otherwise needs none of it again."""

    def __init__(self, journal: Journal, teacher: Teacher, options: LabelOptions, reading: ImportOptions) -> None:
        self._journal, self._teacher, self._reading = journal, teacher, reading
        self._max_seconds = options.max_segment_duration
        self._keys: dict[str, str] = {}  # by the recording's id
        self._failures: dict[str, Unusable] = {}  # by a piece's key. Not in the journal, so the next run tries again

    def find_speech(self, recordings: Sequence[Utterance]) -> None:
        for recording in recordings:
            channel = recording.channel = self._reading.channel if recording.channel is None else recording.channel
            audio = recording.audio and (recording.audio.path, recording.audio.offset, recording.audio.command)
            versions = recording.audio and recording.audio.versions
            place = channel, recording.start, recording.end
            self._keys[recording.id] = digest(audio, versions, place, self._max_seconds)
        to_do = [recording for recording in recordings if self._keys[recording.id] not in self._journal.results]
        done = len(recordings) - len(to_do)
        for recording, waveform in progress(with_audio(to_do, self._reading), "Finding speech", len(recordings), done):
            try:
                if waveform:
                    found = {"seconds": waveform.seconds, "spans": find_speech(waveform, self._max_seconds)}
                    self._remember(self._keys[recording.id], found)
            except Unusable as error:
                recording.judge(rejected(error.code, error.detail))

    def ask_teacher(self, recordings: Sequence[Utterance]) -> None:
        total = sum(len(self._spans(recording)) for recording in recordings)
        done = total - sum(len(self._unheard(recording)) for recording in recordings)
        log.info(f"The speech makes {plural(total, 'utterance')}" + (f", of which {done:,} are done." if done else "."))
        questions = self._questions(list(filter(self._unheard, recordings)))
        for batch in _in_batches(progress(questions, "Labelling", total, done)):
            for part, outcome in in_halves(lambda own: self._teacher.label([each.samples for each in own]), batch):
                if isinstance(outcome, Exception):
                    self._failures[part[0].key] = Unusable("decode_failed", f"cannot be decoded: {describe(outcome)}.")
                else:
                    for question, label in zip(part, outcome, strict=True):
                        self._remember(question.key, astuple(label))

    def seconds(self, recording: Utterance) -> float:
        return float(self._journal.results[self._keys[recording.id]]["seconds"])

    def labels(self, recording: Utterance) -> list[tuple[Span, Label | Unusable]]:
        return [
            (span, self._failures.get(key) or Label(*self._journal.results[key]))
            for key, span in self._spans(recording).items()
        ]

    def _questions(self, recordings: Sequence[Utterance]) -> Iterator[_Question]:
        for recording, waveform in with_audio(recordings, self._reading):
            for key, span in self._unheard(recording).items():
                try:
                    if waveform:
                        part = waveform.between(*span)
                        yield _Question(key, part.read(0, part.samples))
                except Unusable as error:
                    self._failures[key] = error

    def _spans(self, recording: Utterance) -> dict[str, Span]:
        """By the keys of their labels in the journal."""
        key = self._keys[recording.id]
        spans = self._journal.results[key]["spans"]
        return {digest(key, self._teacher.fingerprint, start, end): (start, end) for start, end in spans}

    def _unheard(self, recording: Utterance) -> dict[str, Span]:
        return {key: span for key, span in self._spans(recording).items() if key not in self._journal.results}

    def _remember(self, key: str, result: object) -> None:
        self._journal.add(key, result)
        self._journal.results[key] = result


def _sort_out(
    recordings: Sequence[Utterance], work: _Work, conventions: Conventions, min_confidence: float
) -> tuple[SegmentedCorpus, dict[str, float]]:
    """Also returns the seconds that were left out for each reason."""
    corpus, left_out = SegmentedCorpus(), defaultdict[str, float](float)
    labels = {recording.id: work.labels(recording) for recording in recordings if not recording.is_rejected}
    every = [label for own in labels.values() for _, label in own if isinstance(label, Label)]
    language, turkish = _commonest_language(every), is_turkish(label.text for label in every)

    def leave_out(recording: Utterance, code: str, start: float, end: float, **facts: object) -> None:
        place = {"start": round(recording.start + start, 3), "end": round(recording.start + end, 3)}
        if place["end"] > place["start"]:
            corpus.leave_out(recording, code, place | facts)
            left_out[code] += end - start

    for recording in recordings:
        if recording.is_rejected:
            corpus.reject(recording)
            continue
        corpus.failures += any(isinstance(label, Unusable) for _, label in labels[recording.id])
        latest = 0.0
        for (start, end), label in labels[recording.id]:
            leave_out(recording, "no_speech", latest, start)
            latest = end
            if isinstance(label, Unusable):
                log.error(f"{recording.source}: {recording.id} at {recording.start + start:.2f} s {label.detail}")
                leave_out(recording, label.code, start, end, detail=label.detail)
                continue
            text = conventions.apply(label.text, label.language, turkish)
            if code := _doubt(label, text, language, conventions, min_confidence):
                leave_out(recording, code, start, end, heard=text, confidence=label.confidence)
            else:
                corpus.keep(recording, recording.start + start, recording.start + end, text, MODEL_LABELLED)
        leave_out(recording, "no_speech", latest, work.seconds(recording))
    return corpus, left_out


def _commonest_language(labels: Sequence[Label]) -> str:
    characters = Counter[str]()
    for label in labels:
        characters[label.language] += round(label.confidence * len(label.text))
    if language := max(characters, key=characters.__getitem__, default=""):
        log.info(f"The language is {language}. If it is not, name it with --language.")
    return language


def _doubt(label: Label, text: str, language: str, conventions: Conventions, min_confidence: float) -> str | None:
    """Why it is not kept."""
    doubts = {
        "no_words": not text,
        "other_language": label.language != language,
        "repeats": len(text.encode()) > _HIGHEST_COMPRESSION * len(zlib.compress(text.encode())),
        "words_missing": label.lacks_words,
        "unsure": label.confidence < min_confidence,
        "digits": conventions.forbid_digits_in(text),
    }
    return next(filter(doubts.get, doubts), None)
