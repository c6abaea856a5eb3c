"""Measuring the audio of imported utterances, and fitting each one to what can be read of it."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from recipe_guard.common.console import plural
from recipe_guard.common.faults import Unusable, Verdict, rejected, repaired
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import changing, file_version
from recipe_guard.common.journal import Journal
from recipe_guard.data.audio.decoding import ESTIMATE_SECONDS, check_length
from recipe_guard.data.audio.locations import AudioSource
from recipe_guard.data.audio.tracks import Track, TrackJob, make_tracks
from recipe_guard.data.foreign_cuts import (
    command_channels,
    has_our_features,
    is_mixed_down,
    no_such_channel,
    parts,
    with_tracks,
)
from recipe_guard.data.layout import DataDir
from recipe_guard.data.options import AudioOptions, ImportOptions
from recipe_guard.data.sources.utterance import Utterance, judge_span
from recipe_guard.runtime.processes import Workers, run_jobs

log = logging.getLogger(__name__)

_MEASURING_VERSION = 2  # raise it when audio that passed is to be judged again

Outcome = Track | Unusable | None  # None: the recording lacks the channel
Outcomes = dict[tuple[AudioSource, int | None], Outcome]


def measure(data: DataDir, utterances: Sequence[Utterance], options: ImportOptions, workers: Workers) -> Outcomes:
    """Each utterance gets its span and its verdicts."""
    outcomes = _make_tracks(data, utterances, options.audio, workers)
    for utterance in utterances:
        if utterance.audio:
            _fit(utterance, utterance.audio, outcomes[utterance.audio, utterance.channel], options.max_overrun)
        elif _needs_lhotses_audio(utterance):
            _fit_cut(utterance, outcomes, options.audio)
    return outcomes


def report_mixing(utterances: Iterable[Utterance], outcomes: Outcomes) -> None:
    mixed: set[object] = {key for key, track in outcomes.items() if isinstance(track, Track) and track.is_mix}
    for utterance in utterances:
        if utterance.cut and not utterance.is_rejected and is_mixed_down(utterance.cut):
            mixed.add(str((utterance.cut.get("recording") or utterance.cut)["id"]))
    if mixed:
        log.info(
            f"Mixed {plural(len(mixed), 'recording')} of several channels down to one. --channel picks one instead."
        )


def _needs_lhotses_audio(utterance: Utterance) -> bool:
    return utterance.cut is not None and not utterance.is_rejected and not has_our_features(utterance.cut)


def _wanted(utterance: Utterance) -> Iterator[tuple[AudioSource, int | None]]:
    if utterance.audio:
        yield utterance.audio, utterance.channel
    elif utterance.cut and _needs_lhotses_audio(utterance):
        for command, channels in command_channels(utterance.cut).items():
            yield from ((utterance.commands[command], channel) for channel in channels)


def _make_tracks(data: DataDir, utterances: Iterable[Utterance], options: AudioOptions, workers: Workers) -> Outcomes:
    channels: dict[AudioSource, dict[int | None, None]] = defaultdict(dict)
    for utterance in utterances:
        for audio, channel in _wanted(utterance):
            channels[audio][channel] = None
    journal = Journal(data.state / "tracks.journal")
    data.decoded_audio.mkdir(exist_ok=True)
    folder = data.decoded_audio.resolve()
    jobs = {(job := TrackJob(audio, tuple(wanted), folder, options)).key: job for audio, wanted in channels.items()}

    remembered = {key: found for key in jobs if (found := journal.results.get(f"{key}-{_MEASURING_VERSION}"))}
    made = {key: tracks for key, found in remembered.items() if (tracks := _still_whole(found))}
    failed: dict[str, Unusable] = {}  # not remembered: the user may have installed the missing program
    with ExitStack() as stack:
        if remembered.keys() - made.keys():
            stack.enter_context(changing(data.root))
        to_do = [job for key, job in jobs.items() if key not in made]
        for job, result in run_jobs(make_tracks, to_do, workers, "Reading recordings"):
            if isinstance(result, Unusable):
                failed[job.key] = result
            else:
                made[job.key] = result
                if not (job.audio.command and any(track.cut_short for track in result if track)):  # it may do better
                    noted = [track and asdict(track) | {"version": file_version(track.path)} for track in result]
                    journal.add(f"{job.key}-{_MEASURING_VERSION}", noted)
    return {
        (job.audio, channel): failed[key] if key in failed else made[key][position]
        for key, job in jobs.items()
        for position, channel in enumerate(job.channels)
    }


def _still_whole(remembered: list[Any]) -> list[Track | None] | None:
    for track in filter(None, remembered):
        if not Path(track["path"]).exists() or track.pop("version") != list(file_version(track["path"])):
            return None
    return [track and Track(**track) for track in remembered]


def _fault_of(outcome: Outcome, audio: AudioSource, channel: int | None) -> Verdict | None:
    if isinstance(outcome, Unusable):
        return rejected(outcome.code, outcome.detail, audio.source)
    return None if outcome else no_such_channel(channel)


def _fit(utterance: Utterance, audio: AudioSource, outcome: Outcome, max_overrun: float) -> None:
    if not isinstance(outcome, Track):
        utterance.judge(_fault_of(outcome, audio, utterance.channel))
        return
    if outcome.instead_of_mix is not None:
        detail = f"has channels that cancel when they are mixed. Channel {outcome.instead_of_mix} is used."
        utterance.judge(repaired("channels_cancel", detail, audio.source))
    if outcome.divided_by != 1:
        detail = f"has floating-point samples on the scale of integers. Divided by {outcome.divided_by:,}."
        utterance.judge(repaired("audio_rescaled", detail, audio.source))
    available = outcome.samples / SAMPLE_RATE
    utterance.end = available if utterance.end is None else utterance.end
    utterance.judge(_doubt(utterance, outcome, max_overrun))
    utterance.judge(judge_span(utterance.start, utterance.end, available, max_overrun, "recording"))
    utterance.confine(available)
    if not utterance.is_rejected:
        first, last = round(utterance.start * SAMPLE_RATE), round(utterance.end * SAMPLE_RATE)
        utterance.start, utterance.end = first / SAMPLE_RATE, last / SAMPLE_RATE
        if last <= first:
            utterance.judge(rejected("bad_segment", "is shorter than one sample. Fix the segment."))


def _doubt(utterance: Utterance, track: Track, max_overrun: float) -> Verdict | None:
    """Why the audio that can be read may not be all that the transcript covers."""
    assert utterance.audio
    available, source = track.samples / SAMPLE_RATE, utterance.audio.source
    if track.has_gap:
        detail = "is in a recording that has lost a part, after which its times are wrong. Replace the file."
        return rejected("audio_truncated", detail, source)
    if track.cut_short and (utterance.end or available) >= available - max_overrun:
        detail = f"has audio that breaks off after {available:.2f} s, so it may lack some of its words."
        return rejected("audio_truncated", f"{detail} Replace the file.", source)
    if utterance.is_said_to_be_whole and utterance.seconds < available - ESTIMATE_SECONDS:
        facts = f"is said to last {utterance.seconds:.2f} s, and its audio lasts {available:.2f} s."
        return rejected("duration_differs", f"{facts} Fix the duration. If only a part is meant, give its offset too.")
    return None


def _fit_cut(utterance: Utterance, outcomes: Outcomes, options: AudioOptions) -> None:
    """Give a cut that lhotse will load our tracks in place of its commands, so that the same bounds hold for it."""
    assert utterance.cut
    tracks = {}
    for command, channels in command_channels(utterance.cut).items():
        audio = utterance.commands[command]
        for channel in channels:
            if isinstance(outcome := outcomes[audio, channel], Track):
                tracks[command, channel] = outcome.path
                if outcome.cut_short:
                    utterance.judge(rejected("audio_truncated", "has audio that breaks off. Replace the file."))
            utterance.judge(_fault_of(outcome, audio, channel))
    try:
        for part in parts(utterance.cut):
            check_length((part.get("recording") or {}).get("duration", 0.0), options)
    except Unusable as fault:
        utterance.judge(rejected(fault.code, fault.detail))
    if not utterance.is_rejected:
        utterance.cut = with_tracks(utterance.cut, tracks)
