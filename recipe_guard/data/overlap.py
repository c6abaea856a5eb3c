"""Finding the audio that two splits share, whatever it is called in each."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recipe_guard.common.corpora import Corpora, own_id
from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import num_frames
from recipe_guard.common.files import Json, file_digest, read_jsonl
from recipe_guard.data.audio.fbank import fbank_of_audio
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import track_of
from recipe_guard.data.cut_table import audio_hash_of, text_of
from recipe_guard.data.foreign_cuts import has_our_features, load_cut
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger

_SHARED_SECONDS = 1.0  # or half of the shorter one. Neighbouring segments often share their margins
_MOST_LOOKALIKES = 3  # a transcript and a length that more utterances have tell nothing
_MOST_SHIFT_FRAMES = 10  # codecs add silence at the start and the end
# Between features, as natural logarithms of energy:
_SAME_SAMPLES = 0.1  # in the mean. Storing them changes them by 0.01
_SAME_SOUND, _AUDIBLE_RANGE = 0.5, 8.0  # likewise, in the loud parts that a lossy codec keeps


class Twin(NamedTuple):
    split: str
    id: str
    cut: Json


def shared_audio(scored: DataDir, split: str, prepared: DataDir, other: str = "train") -> dict[str, str]:
    """The ids of `split` whose audio the split `other` of `prepared` has too, each with its id there."""
    if not (scored.cuts(split).exists() and prepared.cuts(other).exists()):
        return {}
    rows = read_ledger(prepared.ledger(other)) if prepared.ledger(other).exists() else ()
    unused, index = (
        {row.id for row in rows if row.status == "rejected"},
        AudioIndex(scored, [split], prepared.corpora()),
    )
    used = (cut for cut in read_jsonl(prepared.cuts(other)) if cut["id"] not in unused)
    return {twin.id: cut["id"] for cut in used for twin in index.twins_of(cut)}


class AudioIndex:
    """The cuts of some prepared splits, to be found by their audio."""

    def __init__(self, data: DataDir, splits: Iterable[str], corpora: Corpora) -> None:
        """`corpora` are those of the cuts that will be looked for."""
        self._corpora = corpora
        self._by_hash: dict[str, list[Twin]] = defaultdict(list)
        self._by_id: dict[str, list[Twin]] = defaultdict(list)
        self._by_look: dict[object, list[Twin]] = defaultdict(list)
        # By the recording's length and whether the cut is all of it, then by file.
        self._by_recording: dict[tuple[int, bool], dict[str, list[Twin]]] = defaultdict(lambda: defaultdict(list))
        self._content = cache(_content_of)
        for split in splits:
            for cut in filter(text_of, read_jsonl(data.cuts(split))):  # silence is the same everywhere
                twin = Twin(split, cut["id"], cut)
                self._by_hash[audio_hash_of(cut) or cut["id"]].append(twin)
                for name in {cut["id"], own_id(cut["id"], corpora)}:
                    self._by_id[name].append(twin)
                self._by_look[_look(cut)].append(twin)
                if path := track_of(cut):
                    self._by_recording[cut["recording"]["num_samples"], _is_whole(cut)][path].append(twin)

    def twins_of(self, cut: Json) -> list[Twin]:
        identical = self._by_hash.get(audio_hash_of(cut), [])
        return [*identical, *self._overlapping(cut), *([] if identical else self._stored_otherwise(cut))]

    def _overlapping(self, cut: Json) -> Iterator[Twin]:
        """In the same recording, or in a copy of it. Two whole recordings are left to their hashes."""
        if not (path := track_of(cut)):
            return
        for is_whole in {False, not _is_whole(cut)}:
            for other, twins in self._by_recording.get((cut["recording"]["num_samples"], is_whole), {}).items():
                near = [twin for twin in twins if _share_time(cut, twin.cut)]
                if near and (path == other or self._content(path) == self._content(other)):
                    yield from near

    def _stored_otherwise(self, cut: Json) -> Iterator[Twin]:
        """As features, in a shard or at another level; and under the same id and transcript, through any codec."""
        lookalikes = self._by_look.get(_look(cut), [])
        lookalikes = lookalikes if len(lookalikes) <= _MOST_LOOKALIKES else []
        namesakes = self._by_id.get(own_id(cut["id"], self._corpora), [])
        namesakes = [twin for twin in namesakes if _look(twin.cut)[0] == _look(cut)[0]]
        if lookalikes or namesakes:
            with suppress(Unusable):  # whoever needs its features tells of that
                features = _features(cut)
                yield from (twin for twin in lookalikes if _are_equal(features, _features(twin.cut)))
                yield from (twin for twin in namesakes if _sound_alike(features, _features(twin.cut)))


def _look(cut: Json) -> tuple[str, int]:
    return (text_of(cut) or "").casefold(), num_frames(cut.get("duration", 0.0))


def _is_whole(cut: Json) -> bool:
    return bool(cut["duration"] >= cut["recording"]["duration"] - 0.01)


def _share_time(one: Json, other: Json) -> bool:
    shared = min(cut["start"] + cut["duration"] for cut in (one, other)) - max(one["start"], other["start"])
    return bool(shared > min(_SHARED_SECONDS, one["duration"] / 2, other["duration"] / 2))


def _content_of(path: str) -> str:
    return file_digest(Path(path)) if os.path.isfile(path) else path


def _features(cut: Json) -> Samples:
    if has_our_features(cut):
        return load_cut(cut, features=True, allow_pipes=False)[0]
    return fbank_of_audio(*load_cut(cut, features=False, allow_pipes=False))


def _are_equal(one: Samples, other: Samples) -> bool:
    difference = one[: len(other)] - other[: len(one)]
    return bool(np.abs(difference - np.median(difference)).mean() < _SAME_SAMPLES)


def _sound_alike(one: Samples, other: Samples) -> bool:
    shorter, longer = sorted((each - each.max() for each in (one, other)), key=len)
    if (surplus := len(longer) - len(shorter)) > 2 * _MOST_SHIFT_FRAMES:
        return False
    is_loud = shorter > -_AUDIBLE_RANGE
    shifted = (longer[shift : shift + len(shorter)] for shift in range(surplus + 1))
    return any(np.abs(each - shorter)[is_loud].mean() < _SAME_SOUND for each in shifted)
