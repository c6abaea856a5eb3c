"""`recipe-guard segment`: from long recordings to short utterances, with every word accounted for."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recipe_guard.common.console import hours, plural, progress, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Unusable, rejected
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.options import ImportOptions
from recipe_guard.data.sources.formats import read_source
from recipe_guard.data.sources.utterance import Utterance
from recipe_guard.data.text.alphabet import suitable_normalization, trained_normalization, unknown_characters
from recipe_guard.data.text.normalize import is_turkish, normalize
from recipe_guard.data.text.scripts import split_units
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.forced_alignment import UNALIGNED, EncodedRecording, align
from recipe_guard.deploy.options import SegmentOptions
from recipe_guard.deploy.segmented_corpus import LEFT_OUT, SegmentedCorpus, with_audio
from recipe_guard.deploy.transcript import spell_words, word_times

log = logging.getLogger(__name__)

_MOST_UNKNOWN_SHARE = 0.2  # of the tokens
_STRETCHES_SHOWN = 10
_MARGIN_SECONDS = 0.5  # the most that an utterance has before its first word and after its last
_SMOOTHING_FRAMES = 9  # so that the closure of a stop is not taken for a pause


@dataclass(frozen=True)
class Stretch:
    start: float
    end: float
    written: list[str]  # its words in the transcript, each with the space before it
    heard: str | None = None  # instead of those, if it is left out


def segment_corpus(
    model: TrainedModel, source: Path, out: Path, reading: ImportOptions, options: SegmentOptions
) -> str:
    """Returns a summary. Raises, after writing the rest, if a recording could not be used."""
    utterances = read_source(source, reading)
    _prepare_texts(utterances, reading.normalize_case, model)
    corpus = SegmentedCorpus()
    for utterance, waveform in progress(with_audio(utterances, reading), "Segmenting", len(utterances)):
        try:
            if waveform:
                _add(corpus, utterance, list(cut_up(utterance.text, EncodedRecording.of(model, waveform), options)))
        except Unusable as error:
            utterance.judge(rejected(error.code, error.detail))
        if utterance.is_rejected:
            corpus.reject(utterance)
    corpus.write(out)
    summary = _summary(corpus, out)
    if failed := corpus.failures:
        raise RecipeError(f"{failed:,} of {plural(len(utterances), 'transcript')} could not be used. {summary}")
    if not corpus.texts:
        raise RecipeError(f"Nowhere does the model hear what the transcripts say. {summary}")
    return summary


def _prepare_texts(utterances: Sequence[Utterance], case: str | None, model: TrainedModel) -> None:
    tokenizer, turkish = model.tokenizer, is_turkish(utterance.text for utterance in utterances)
    if case == "auto":  # a corpus that came normalised was trained on without the flag
        exp_dir = model.checkpoints[-1].parent
        case = trained_normalization(exp_dir, tokenizer.alphabet) or suitable_normalization(tokenizer.alphabet)
        log.info(f"The transcripts are read with --normalize-text {case or 'false'}.")
    for utterance in utterances:
        utterance.text = normalize(utterance.text, case, turkish)
    tokens = [token for utterance in utterances for token in tokenizer.encode([utterance.text])[0]]
    if (unknown := tokens.count(tokenizer.unknown_id)) > _MOST_UNKNOWN_SHARE * len(tokens):
        advice = "Is it a model of their language?" if case else "Pass --normalize-text upper, or lower."
        raise RecipeError(
            f"The model's tokenizer does not know {unknown:,} of the transcripts' {plural(len(tokens), 'token')}. "
            + advice
        )
    if unknown:
        characters = unknown_characters((utterance.text for utterance in utterances), tokenizer.alphabet)
        shown = some([repr(character) for character, _ in characters.most_common()])
        log.warning(f"The model has no token for {shown}, so words with them are likely to be left out.")


def _add(corpus: SegmentedCorpus, utterance: Utterance, stretches: Sequence[Stretch]) -> None:
    position = 0
    for stretch in stretches:
        text = "".join(stretch.written).strip()
        start, end = (utterance.start + min(time, utterance.seconds) for time in (stretch.start, stretch.end))
        if stretch.heard is None:
            corpus.keep(utterance, start, end, text)
        else:
            code = "mismatch" if text and stretch.heard else "not_spoken" if text else "not_written"
            place = {"start": round(start, 3), "end": round(end, 3), "words_before": position}
            corpus.leave_out(utterance, code, place | {"text": text, "heard": stretch.heard})
            if len(corpus.left_out) <= _STRETCHES_SHOWN:
                what = f"the transcript has '{text[:80]}', and the model hears '{stretch.heard[:80]}'"
                log.info(f"{utterance.id}, {start:.2f} s to {end:.2f} s: {what}. Left out.")
        position += len(split_units(text))


def _summary(corpus: SegmentedCorpus, out: Path) -> str:
    kept = sum(len(split_units(text)) for text in corpus.texts.values())
    lost = sum(len(split_units(row["text"])) for row in corpus.left_out)
    return (
        f"Kept {kept:,} of {plural(kept + lost, 'word')}, in {plural(len(corpus.texts), 'utterance')} of "
        f"{hours(corpus.seconds)} in all. {out / LEFT_OUT} lists {plural(len(corpus.left_out), 'stretch')} left out."
    )


@dataclass(slots=True)
class _Word:
    written: str = ""
    heard: str = ""  # in a gap
    emitted: tuple[int, int] | None = None  # the frames of its first and last token. None if it was not spoken
    start: float = 0.0  # where an utterance would start with it
    end: float = 0.0
    pause: float = 0.0  # after it

    @property
    def is_kept(self) -> bool:
        return bool(self.written and self.emitted)


def cut_up(text: str, audio: EncodedRecording, options: SegmentOptions) -> Iterator[Stretch]:
    """Every word of the text is in exactly one of the stretches."""
    words = list(_aligned_words(text, audio, options.gap_cost))
    _place_cuts([word for word in words if word.emitted], audio.loudness, audio.model.subsampling)
    runs = [list(run) for _, run in itertools.groupby(words, lambda word: word.is_kept)]
    for number, run in enumerate(runs):
        if run[0].is_kept:
            yield from _utterances(run, options.max_segment_duration)
            continue
        start = runs[number - 1][-1].end if number else 0.0
        end = runs[number + 1][0].start if number + 1 < len(runs) else len(audio.loudness) * FRAME_SECONDS
        heard = "".join(word.heard for word in run).strip()
        yield Stretch(start, end, [word.written for word in run if word.written], heard)


def _aligned_words(text: str, audio: EncodedRecording, gap_cost: float) -> Iterator[_Word]:
    """Those of the transcript, and among them those that are heard in the gaps."""
    tokenizer = audio.model.tokenizer
    tokens, surfaces = tokenizer.encode_with_surfaces(text)
    alignment = align(audio, tokens, surfaces, gap_cost)
    unwritten = np.flatnonzero(alignment.in_gap & (audio.emitted != tokenizer.blank_id))

    def heard_between(after: int, before: int) -> Iterator[_Word]:
        frames = unwritten[np.searchsorted(unwritten, after) : np.searchsorted(unwritten, before)].tolist()
        for word in spell_words(tokenizer.surfaces(audio.emitted[frames].tolist())):
            yield _Word(heard=word.text, emitted=(frames[word.tokens[0]], frames[word.tokens[-1]]))

    latest = 0
    for word in spell_words(surfaces):
        first, last = alignment.frames[[word.tokens[0], word.tokens[-1]]].tolist()
        if first == UNALIGNED:
            yield _Word(word.text)
        else:
            yield from heard_between(latest, first)
            yield _Word(word.text, emitted=(first, latest := last))
    yield from heard_between(latest, len(alignment.in_gap))


def _place_cuts(spoken: Sequence[_Word], loudness: Samples, subsampling: int) -> None:
    """At the quietest moment on either side of each word."""
    smooth = np.convolve(np.pad(loudness, _SMOOTHING_FRAMES // 2, "edge"), np.ones(_SMOOTHING_FRAMES), "valid")

    def quietest(start: float, end: float) -> float:
        first = min(round(start / FRAME_SECONDS), len(smooth) - 1)
        levels = smooth[first : max(round(end / FRAME_SECONDS), first) + 1]
        least = np.flatnonzero(levels == levels.min())
        return float(first + least[len(least) // 2]) * FRAME_SECONDS

    seconds, latest = len(loudness) * FRAME_SECONDS, 0.0
    emitted = [word.emitted for word in spoken if word.emitted]
    times = [(0.0, 0.0), *word_times(emitted, loudness, subsampling), (seconds, seconds)]
    for word, (_, before), (start, end), (after, _) in zip(spoken, times, times[1:], times[2:], strict=False):
        word.start = max(quietest(max(before, start - _MARGIN_SECONDS), start), latest)
        word.end = latest = max(quietest(end, min(after, end + _MARGIN_SECONDS)), word.start + FRAME_SECONDS)
        word.pause = after - end


def _utterances(run: Sequence[_Word], max_seconds: float) -> Iterator[Stretch]:
    """An utterance that would be too long ends at the longest pause of its last two thirds."""
    first = 0
    while first < len(run):
        start, last = run[first].start, first
        while last + 1 < len(run) and run[last].pause <= 2 * _MARGIN_SECONDS:
            if run[last + 1].end - start > max_seconds:
                last = max(range(last, first + (last - first) // 3 - 1, -1), key=lambda each: run[each].pause)
                break
            last += 1
        yield Stretch(start, run[last].end, [word.written for word in run[first : last + 1]])
        first = last + 1
