"""Stage 1: compute and store features, and write the cuts that training and decoding read."""

import hashlib
import itertools
import logging
import math
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import soundfile as sf
import soxr

from recipe_guard.common.console import plural, some
from recipe_guard.common.faults import Unusable, Verdict, rejected
from recipe_guard.common.features import FEATURE_SETTINGS, FRAME_SECONDS, SAMPLE_RATE, num_frames
from recipe_guard.common.files import Json, atomic, digest, numbered_lines, read_jsonl, write_jsonl
from recipe_guard.common.journal import Journal
from recipe_guard.common.speeds import PERTURBED_SPEEDS, speed_suffix
from recipe_guard.data.foreign_cuts import (
    files_behind,
    has_our_features,
    is_in_a_shard,
    load_cut,
    parts,
    require_finite,
)
from recipe_guard.data.layout import DataDir
from recipe_guard.data.shar.shards import Damage
from recipe_guard.data.sources.shar import Origin, is_as_in_its_shard
from recipe_guard.data.stages.ownership import claim
from recipe_guard.data.stages.stage import Stage, Tolerance, remove_unused
from recipe_guard.runtime.processes import Workers, run_jobs

if TYPE_CHECKING:
    from lhotse import LilcomChunkyWriter

    from recipe_guard.data.audio.fbank import Array

log = logging.getLogger(__name__)

_JOBS_PER_SPLIT = 64
_JOB_SECONDS = (60, 4096)


@dataclass(frozen=True)
class _FbankJob:
    cuts: list[Json]
    speed: float
    archive: Path  # named after all that its content depends on


def run_fbank(data: DataDir, perturb_speed: bool, shar: bool, workers: Workers, tolerance: Tolerance) -> None:
    """With `shar`, training cuts that can be read from the user's shards as they are get no copy."""
    in_place = shar and _comes_from_shar(data)
    stage = Stage(data, "fbank", FEATURE_SETTINGS, perturb_speed, *["in place"] * in_place)
    if not stage.is_up_to_date():
        claim(data, [*map(data.cuts, data.splits()), data.perturbed_cuts, data.features])
        stage.begin()
        _extract(data, stage, perturb_speed, in_place, workers)
    stage.conclude(tolerance)


def _comes_from_shar(data: DataDir) -> bool:
    path = data.imported_cuts("train")
    return path.exists() and any(is_in_a_shard(line) for _, line in numbered_lines(path))


def _extract(data: DataDir, stage: Stage, perturb_speed: bool, in_place: bool, workers: Workers) -> None:
    imported = {split: list(read_jsonl(data.imported_cuts(split))) for split in data.splits()}
    staying = {cut["id"]: cut for cut in imported["train"] if in_place and is_as_in_its_shard(cut)}
    to_compute = imported | {"train": [cut for cut in imported["train"] if cut["id"] not in staying]}
    plan = {split: list(_jobs(cuts, 1.0, data)) for split, cuts in to_compute.items()}
    perturbed = []
    if perturb_speed:
        with_audio = [cut for cut in imported["train"] if _track_of(cut)]
        if without := len(imported["train"]) - len(with_audio):
            log.warning(
                f"{plural(without, 'cut')} came with features, with transforms or in shards, and keep their speed."
            )
        perturbed = [job for speed in PERTURBED_SPEEDS for job in _jobs(with_audio, speed, data)]
    every_job = [*(job for jobs in plan.values() for job in jobs), *perturbed]
    results = _run(data, every_job, workers)

    def finished(jobs: Iterable[_FbankJob]) -> Iterator[tuple[_FbankJob, Json, Json]]:
        for job in jobs:
            yield from ((job, *pair) for pair in zip(job.cuts, results[job.archive.name], strict=True))

    def write(path: Path, jobs: Iterable[_FbankJob], others: Iterable[Json] = ()) -> Path:
        computed = (_with_features(*item) for item in finished(jobs) if "key" in item[2])
        write_jsonl(path, itertools.chain(others, computed))
        return path

    outputs = [write(data.perturbed_cuts, perturbed)] if perturbed else []
    audio_hashes: dict[str, dict[str, str]] = {}
    for split, jobs in plan.items():
        faults: dict[str, Verdict] = {}
        audio_hashes[split] = {}
        for _, cut, result in finished(jobs):
            if "key" in result:
                audio_hashes[split][cut["id"]] = result["sound"]
            else:
                faults[cut["id"]] = rejected(result["code"], result["detail"])
        stage.record_verdicts(split, faults)
        outputs.append(write(data.cuts(split), jobs, staying.values() if split == "train" else ()))
    _warn_of_shared_audio(audio_hashes)
    read_from = (name for job in every_job for cut in job.cuts for name in files_behind(cut))
    archives = [data.features / job.archive.name for job in every_job]
    remove_unused(data.features, [*map(str, archives), *read_from])
    stage.finish(
        outputs, lasting=archives, retry=any(_may_work_next_time(j, results[j.archive.name]) for j in every_job)
    )


def _jobs(cuts: Sequence[Json], speed: float, data: DataDir) -> Iterator[_FbankJob]:
    def seconds(cut: Json) -> float:
        return float(cut["duration"] if "duration" in cut else sum(part["duration"] for part in parts(cut)))

    def job(group: list[Json]) -> _FbankJob:
        audio = [(path, cut["start"], cut["duration"]) if (path := _track_of(cut)) else cut for cut in group]
        files = dict.fromkeys(name for cut in group for name in files_behind(cut) if os.path.exists(name))
        versions = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
        return _FbankJob(group, speed, folder / f"{digest(FEATURE_SETTINGS, speed, audio, versions)}.lca")

    folder = data.features.resolve()
    yield from map(job, _by_shard(cuts))
    cuts = [cut for cut in cuts if not Origin.of(cut)]
    # Jobs end at ids chosen by their hash, so a small change to the corpus leaves most jobs as they were.
    share = max(sum(map(seconds, cuts)) / _JOBS_PER_SPLIT, _JOB_SECONDS[0])
    target = min(2 ** math.ceil(math.log2(share)), _JOB_SECONDS[1])
    group: list[Json] = []
    filled = 0.0
    for cut in cuts:
        group.append(cut)
        filled += seconds(cut)
        if filled >= 2 * target or zlib.crc32(cut["id"].encode()) / 2**32 < seconds(cut) / target:
            yield job(group)
            group, filled = [], 0.0
    if group:
        yield job(group)


def _by_shard(cuts: Iterable[Json]) -> Iterator[list[Json]]:
    """A shard can only be read from its front, so its cuts make one job, in its order."""
    groups = defaultdict(list)
    for cut in cuts:
        if origin := Origin.of(cut):
            groups[origin.cuts].append((origin.index, cut))
    return ([cut for _, cut in sorted(group, key=lambda pair: pair[0])] for group in groups.values())


def _in_shard(cuts: Sequence[Json]) -> Iterator[Any]:
    """For each cut of a job, the one in a shard that holds its data, a `Damage`, or None if it has no shard."""
    if not (origins := list(filter(None, map(Origin.of, cuts)))):
        yield from [None] * len(cuts)
        return
    uses = Counter(origin.index for origin in origins)  # a cut with several supervisions has become several
    for count, stored in zip(uses.values(), origins[0].shard.read(uses), strict=True):
        yield from [stored] * count


def _track_of(cut: Json) -> str | None:
    """The file, if the cut is one that import made from audio."""
    recording = cut.get("recording")
    if not recording or "features" in cut or recording.get("transforms") or len(recording["sources"]) > 1:
        return None
    (source,) = recording["sources"]
    is_track = (source["type"], source["channels"], recording["sampling_rate"]) == ("file", [0], SAMPLE_RATE)
    return str(source["source"]) if is_track else None


def _run(data: DataDir, jobs: Sequence[_FbankJob], workers: Workers) -> dict[str, list[Json]]:
    journal = Journal(data.state / "fbank.journal")
    by_name = {job.archive.name: job for job in jobs}
    results = {n: journal.results[n] for n, job in by_name.items() if n in journal.results and job.archive.exists()}
    if to_do := [job for name, job in by_name.items() if name not in results]:
        import recipe_guard.data.audio.fbank  # noqa: F401  (torch loads once, before the workers fork)
    for job, result in run_jobs(_store_features, to_do, workers, "Computing features"):
        results[job.archive.name] = result
        if not _may_work_next_time(job, result):
            journal.add(job.archive.name, result)
    return results


def _may_work_next_time(job: _FbankJob, results: list[Json]) -> bool:
    """Whether lhotse failed to load a cut, as it does while a decoder is missing. Our own tracks change visibly."""
    codes = (result.get("code", "") for cut, result in zip(job.cuts, results, strict=True) if not _track_of(cut))
    return any(code.endswith("unreadable") for code in codes)


def _store_features(job: _FbankJob) -> list[Json]:
    import torch
    from lhotse import LilcomChunkyWriter

    torch.set_num_threads(1)
    results: list[Json] = []
    with atomic(job.archive) as scratch, LilcomChunkyWriter(scratch) as writer:
        for cut, stored in zip(job.cuts, _in_shard(job.cuts), strict=True):
            try:
                results.append(_store(writer, _feature_blocks(cut, job.speed, stored)))
            except Unusable as fault:
                results.append({"code": fault.code, "detail": fault.detail})
    return results


def _store(writer: "LilcomChunkyWriter", blocks: Iterable["Array"]) -> Json:
    """Blocks written back to back read as one matrix: a key is an offset, then the size of each chunk."""
    key: list[str] = []
    frames, audio_hash = 0, hashlib.blake2b(digest_size=8)
    for block in blocks:
        require_finite(block)
        key += writer.write("", block).split(",")[bool(key) :]
        frames += len(block)
        audio_hash.update(np.ascontiguousarray(block).data)
    return {"key": ",".join(key), "frames": frames, "sound": audio_hash.hexdigest()}


def _feature_blocks(cut: Json, speed: float, stored: Any) -> Iterator["Array"]:
    from recipe_guard.data.audio.fbank import fbank, fbank_blocks, fbank_of_audio

    if isinstance(stored, Damage):
        raise Unusable(stored.code, stored.detail)
    path = _track_of(cut)
    if path is None:
        values, rate = load_cut(cut, has_features := has_our_features(cut), stored)
        yield values if has_features else fbank_of_audio(values, rate)
        return
    start, length = round(cut["start"] * SAMPLE_RATE), round(cut["duration"] * SAMPLE_RATE)
    try:
        with sf.SoundFile(path) as file:

            def read(first: int, last: int) -> "Array":
                file.seek(start + first)
                samples: Array = file.read(last - first, dtype="float32")
                if len(samples) < last - first:
                    raise sf.SoundFileError("it ends too soon")
                return samples

            if speed == 1:
                yield from fbank_blocks(read, length)
            else:
                yield fbank(soxr.resample(read(0, length), SAMPLE_RATE * speed, SAMPLE_RATE))
    except sf.SoundFileError as error:
        raise Unusable("audio_unreadable", f"is in a damaged part of {path} ({error}). Replace the file.") from None


def _with_features(job: _FbankJob, cut: Json, result: Json) -> Json:
    supervision = next(own for part in parts(cut) for own in part.get("supervisions", []))
    suffix = speed_suffix(job.speed)
    keeps_audio = job.speed == 1 and cut["type"] == "MonoCut" and "recording" in cut and not Origin.of(cut)
    seconds = cut.get("duration", 0.0)
    if job.speed != 1 or num_frames(seconds) != result["frames"]:
        seconds = round(result["frames"] * FRAME_SECONDS, 2)
    start, channel = (cut["start"], cut["channel"]) if keeps_audio else (0.0, 0)
    name = supervision["recording_id"] + suffix
    span = {"id": cut["id"] + suffix, "start": start, "duration": seconds, "channel": channel}
    features = FEATURE_SETTINGS | {
        "num_frames": result["frames"],
        "start": start,
        "duration": seconds,
        "storage_type": "lilcom_chunky",
        "storage_path": str(job.archive),
        "storage_key": result["key"],
        "recording_id": name,
        "channels": channel,
    }
    supervisions = [supervision | span | {"start": 0.0, "recording_id": name}]
    audio = {"recording": cut["recording"]} if keeps_audio else {}
    return span | {"supervisions": supervisions, "features": features} | audio | {"type": "MonoCut"}


def _warn_of_shared_audio(audio_hashes: dict[str, dict[str, str]]) -> None:
    trained_on = {audio_hash: name for name, audio_hash in audio_hashes["train"].items()}
    for split, by_id in audio_hashes.items():
        pairs = [f"{name} = {trained_on[audio_hash]}" for name, audio_hash in by_id.items() if audio_hash in trained_on]
        if split != "train" and pairs:
            log.warning(
                f"{split} has {plural(len(pairs), 'utterance')} with identical audio in train: {some(pairs)}. "
                "Its WER will flatter the model."
            )
