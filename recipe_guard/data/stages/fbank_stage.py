"""Stage 1: compute features in jobs that each fill an archive, and write the cuts that training and decoding read."""

import hashlib
import itertools
import logging
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import UsageError
from recipe_guard.common.faults import Unusable, Verdict, rejected
from recipe_guard.common.features import (
    FEATURE_SETTINGS,
    FRAME_SECONDS,
    PERTURBED_SPEEDS,
    num_frames,
    speed_suffix,
    unperturbed,
)
from recipe_guard.common.files import Json, atomic, digest, file_version, numbered_lines, read_jsonl, write_jsonl
from recipe_guard.common.journal import Journal
from recipe_guard.data.audio.fbank import extractor, fbank, fbank_blocks
from recipe_guard.data.audio.samples import Samples, is_silent, other_scale
from recipe_guard.data.audio.waveform import link_to_audio, open_cut, track_of
from recipe_guard.data.cut_table import AUDIO_HASH
from recipe_guard.data.foreign_cuts import (
    Origin,
    command_channels,
    files_behind,
    has_our_features,
    is_in_a_shard,
    load_cut,
    parts,
    require_finite,
    supervisions_of,
)
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir
from recipe_guard.data.options import FbankOptions
from recipe_guard.data.overlap import AudioIndex
from recipe_guard.data.shar import Damage
from recipe_guard.data.sources.shar import is_as_in_its_shard
from recipe_guard.data.stages.stage import Stage, Tolerance
from recipe_guard.runtime.activity import READING, advanced, doing
from recipe_guard.runtime.processes import Workers, run_jobs

log = logging.getLogger(__name__)

_JOBS_PER_SPLIT = 64
_JOB_SECONDS = (60, 4096)

_SPEED_MARK = re.compile(r"(^|(?<=/))sp[0-9.]+-|_sp[0-9.]+$")  # in the id of a copy that Kaldi or lhotse made
_SILENT = rejected("audio_silent", "has a transcript, but its audio is digital silence. Fix the file or the channel.")


@dataclass(frozen=True)
class FbankJob:
    cuts: list[Json]
    speed: float
    archive: Path  # named after all that its content depends on


Computed = tuple[FbankJob, Json, Json]  # a job, one of its cuts, and the result for that cut


def run_fbank(data: DataDir, options: FbankOptions, workers: Workers, tolerance: Tolerance) -> None:
    train = data.imported_cuts("train")
    in_place = options.shar and train.exists() and any(is_in_a_shard(line) for _, line in numbered_lines(train))
    shaping = options.perturb_speed, in_place, options.allow_overlap
    stage = Stage(data, "fbank", FEATURE_SETTINGS, *shaping, str(data.root.resolve()))
    stage.run(partial(_extract, data, stage, options, in_place, workers), tolerance)


def _extract(data: DataDir, stage: Stage, options: FbankOptions, in_place: bool, workers: Workers) -> None:
    """With `in_place`, training cuts that can be read from the user's shards as they are get no copy."""
    stage.begin(*map(data.cuts, data.splits()), data.perturbed_cuts, data.features)
    imported = {split: list(read_jsonl(data.imported_cuts(split))) for split in data.splits()}
    staying = {cut["id"]: cut for cut in imported["train"] if is_as_in_its_shard(cut)} if in_place else {}
    to_compute = imported | {"train": [c for c in imported["train"] if c["id"] not in staying]} if staying else imported
    plan = {split: list(_plan_jobs(cuts, 1.0, data)) for split, cuts in to_compute.items()}
    perturbed = []
    if options.perturb_speed:
        _require_perturbable(imported["train"])
        perturbed = [job for speed in PERTURBED_SPEEDS for job in _plan_jobs(imported["train"], speed, data)]
    every_job = [*(job for jobs in plan.values() for job in jobs), *perturbed]
    results = _compute(data, every_job, workers, options.allow_pipes)

    def finished(jobs: Iterable[FbankJob]) -> Iterator[Computed]:
        for job in jobs:
            yield from ((job, *pair) for pair in zip(job.cuts, results[job.archive.name], strict=True))

    def usable(jobs: Iterable[FbankJob], faults: Container[str], others: Iterable[Json] = ()) -> Iterator[Json]:
        yield from (cut for cut in others if cut["id"] not in faults)
        for job, cut, result in finished(jobs):
            if "key" in result and cut["id"] not in faults:
                yield _with_features(job, cut, result)

    outputs = list(map(data.cuts, plan))
    held_out = [split for split in plan if split != "train"]
    for split in held_out:
        stage.record_verdicts(split, faults := _faults(split, finished(plan[split])))
        write_jsonl(data.cuts(split), usable(plan[split], faults))
    if "train" in plan:
        faults = _faults("train", finished(plan["train"]))
        if held_out and not options.allow_overlap:
            faults |= _leaks(data, held_out, usable(plan["train"], faults, staying.values()), imported["train"])
        stage.record_verdicts("train", faults)
        write_jsonl(data.cuts("train"), usable(plan["train"], faults, staying.values()))
        if perturbed:
            _warn_of_lost_copies(finished(perturbed), faults)
            write_jsonl(data.perturbed_cuts, usable(perturbed, faults))
            outputs.append(data.perturbed_cuts)
    stage.finish(
        outputs,
        lasting=[data.features / job.archive.name for job in every_job],
        retry=any(_may_work_next_time(job, results[job.archive.name]) for job in every_job),
        inputs=(name for job in every_job for cut in job.cuts for name in files_behind(cut)),
    )


def _plan_jobs(cuts: Sequence[Json], speed: float, data: DataDir) -> Iterator[FbankJob]:
    def seconds(cut: Json) -> float:
        return float(cut["duration"] if "duration" in cut else sum(part["duration"] for part in parts(cut)))

    def job(group: list[Json]) -> FbankJob:
        audio = [(path, cut["start"], cut["duration"]) if (path := _track_of(cut)) else cut for cut in group]
        files = dict.fromkeys(name for cut in group for name in files_behind(cut) if os.path.exists(name))
        versions = list(map(file_version, files))
        return FbankJob(group, speed, folder / f"{digest(FEATURE_SETTINGS, speed, audio, versions)}.lca")

    folder = data.features.resolve()
    # A shard can only be read from its front, so its cuts make one job, in its order.
    in_shards = sorted(
        ((origin, cut) for cut in cuts if (origin := Origin.of(cut))), key=lambda pair: (pair[0].cuts, pair[0].index)
    )
    for _, pairs in itertools.groupby(in_shards, lambda pair: pair[0].cuts):
        yield job([cut for _, cut in pairs])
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


def _in_shard(job: FbankJob) -> Iterator[Any]:
    """For each cut of a job, the one in a shard that holds its data, a `Damage`, or None if it has no shard."""
    if not (origins := list(filter(None, map(Origin.of, job.cuts)))):
        yield from [None] * len(job.cuts)
        return
    uses = Counter(origin.index for origin in origins)  # a cut with several supervisions has become several
    origin = origins[0] if job.speed == 1 else origins[0].of_audio() or origins[0]
    for count, stored in zip(uses.values(), origin.shard.read(uses), strict=True):
        yield from [stored] * count


def _track_of(cut: Json) -> str | None:
    """The file, if the cut is one that import made from audio."""
    return None if "features" in cut else track_of(cut)


def _compute(
    data: DataDir, jobs: Sequence[FbankJob], workers: Workers, allow_pipes: bool | None
) -> dict[str, list[Json]]:
    journal = Journal(data.state / "fbank.journal")
    by_name = {job.archive.name: job for job in jobs}
    results = {name: found for name, job in by_name.items() if (found := journal.results.get(_journal_key(job)))}
    if to_do := [job for name, job in by_name.items() if name not in results]:
        extractor()  # so that torch loads once, before the workers fork
    store = partial(_store_features, allow_pipes=allow_pipes)
    for job, result in run_jobs(store, to_do, workers, "Computing features"):
        results[job.archive.name] = result
        if not _may_work_next_time(job, result):
            journal.add(_journal_key(job), result)
    return results


def _journal_key(job: FbankJob) -> str:
    """What was noted of an archive holds only for as long as nothing has touched it."""
    return digest(job.archive.name, job.archive.exists() and file_version(job.archive))


def _may_work_next_time(job: FbankJob, results: list[Json]) -> bool:
    """Whether a cut was lost to this run's circumstances, such as a missing decoder. Our own tracks change visibly."""
    return any(
        code in ("crashed", "stalled", "pipe_refused") or (code.endswith("unreadable") and not _track_of(cut))
        for cut, code in zip(job.cuts, (result.get("code", "") for result in results), strict=True)
    )


def _store_features(job: FbankJob, allow_pipes: bool | None) -> list[Json]:
    import torch
    from lhotse import LilcomChunkyWriter

    torch.set_num_threads(1)
    results: list[Json] = []
    with atomic(job.archive) as scratch, LilcomChunkyWriter(scratch) as writer:
        for cut, stored in zip(job.cuts, _in_shard(job), strict=True):
            try:
                with doing(READING, [cut["id"]], next(iter(files_behind(cut)), None)):
                    results.append(_store(writer, _feature_blocks(cut, job.speed, stored, allow_pipes)))
            except Unusable as fault:
                results.append({"code": fault.code, "detail": fault.detail})
    return results


def _store(writer: Any, blocks: Iterable[Samples]) -> Json:
    """Blocks written back to back read as one matrix: a key is an offset, then the size of each chunk."""
    key: list[str] = []
    frames, highest, audio_hash = 0, -math.inf, hashlib.blake2b(digest_size=8)
    for block in blocks:
        advanced()
        require_finite(block)
        key += writer.write("", block).split(",")[bool(key) :]
        frames, highest = frames + len(block), max(highest, float(block.max()))
        audio_hash.update(np.ascontiguousarray(block).data)
    return {"key": ",".join(key), "frames": frames, "sound": audio_hash.hexdigest(), "silent": is_silent(highest)}


def _feature_blocks(cut: Json, speed: float, stored: Any, allow_pipes: bool | None) -> Iterator[Samples]:
    if isinstance(stored, Damage):
        raise Unusable(stored.code, stored.detail)
    if speed == 1 and has_our_features(cut):
        features, _ = load_cut(cut, True, stored, allow_pipes)
        if mismatch := other_scale(features):  # import has seen only some cuts of each archive
            raise Unusable("bad_features", f"has stored features that {mismatch}. Compute them again.")
        yield features
        return
    with open_cut(cut, stored, allow_pipes) as waveform:
        if speed == 1:
            yield from fbank_blocks(waveform.read, waveform.samples)
        else:
            yield fbank(waveform.at_speed(speed))


def _faults(split: str, computed: Iterable[Computed]) -> dict[str, Verdict]:
    faults, silent = {}, []
    for _, cut, result in computed:
        if "key" not in result:
            faults[cut["id"]] = rejected(result["code"], result["detail"])
        elif result["silent"] and supervisions_of(cut)[0]["text"]:
            silent.append(cut["id"])
    if split in FILTERED_SPLITS:
        return faults | dict.fromkeys(silent, _SILENT)
    if silent:
        log.warning(
            f"{split} has {plural(len(silent), 'utterance')} with a transcript but only digital silence: "
            f"{some(silent)}. A test set is never filtered, so their words will count as errors."
        )
    return faults


def _require_perturbable(cuts: Sequence[Json]) -> None:
    def has_audio(cut: Json) -> bool:
        if origin := Origin.of(cut):
            return origin.of_audio() is not None
        recordings = [part.get("recording") for part in parts(cut) if "feat_value" not in part]
        sources = [source for recording in recordings if recording for source in recording["sources"]]
        files = [source["source"] for source in sources if source["type"] == "file"]
        # Import runs no command of a cut whose stored features it keeps.
        return all(recordings) and all(map(os.path.exists, files)) and not command_channels(cut)

    if copies := [cut["id"] for cut in cuts if unperturbed(cut["id"]) != cut["id"]]:
        raise UsageError(f"train has copies at other speeds already: {some(copies)}. Leave out --perturb-speed.")
    if without := [cut["id"] for cut in cuts if has_our_features(cut) and not has_audio(cut)]:
        raise UsageError(
            f"--perturb-speed needs audio, but train has {plural(len(without), 'cut')} with stored features and no "
            f"audio file: {some(without)}. Give the cuts with their recordings and without features, or leave it out."
        )


def _warn_of_lost_copies(computed: Iterable[Computed], faults: Container[str]) -> None:
    lost = {cut["id"]: result for _, cut, result in computed if "key" not in result and cut["id"] not in faults}
    if lost:
        name, result = next(iter(lost.items()))
        log.warning(
            f"train: --perturb-speed made no copies of {plural(len(lost), 'cut')}.\n    {name} {result['detail']}"
        )


def _at_speed(recording: Json, speed: float, least_seconds: float) -> Json:
    """As lhotse's `perturb_speed` writes it, so that a recipe can also compute features on the fly."""
    rate = recording["sampling_rate"]
    samples = max(round(recording["num_samples"] / speed), math.ceil(least_seconds * rate))
    return recording | {
        "id": recording["id"] + speed_suffix(speed),
        "num_samples": samples,
        "duration": samples / rate,
        "transforms": [*(recording.get("transforms") or []), {"name": "Speed", "kwargs": {"factor": speed}}],
    }


def _with_features(job: FbankJob, cut: Json, result: Json) -> Json:
    supervision = supervisions_of(cut)[0]
    suffix = speed_suffix(job.speed)
    keeps_audio = cut["type"] == "MonoCut" and "recording" in cut and not Origin.of(cut)
    seconds = cut.get("duration", 0.0)
    if job.speed != 1 or num_frames(seconds) != result["frames"]:
        seconds = round(result["frames"] * FRAME_SECONDS, 2)
    start, channel = (cut["start"], cut["channel"]) if keeps_audio else (0.0, 0)
    if keeps_audio and job.speed != 1:
        rate = cut["recording"]["sampling_rate"]
        start = round(start * rate / job.speed) / rate
        cut = cut | {"recording": _at_speed(cut["recording"], job.speed, start + seconds)}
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
    custom = (supervision.get("custom") or {}) | {AUDIO_HASH: result["sound"]}
    supervisions = [supervision | span | {"start": 0.0, "recording_id": name, "custom": custom}]
    audio = {"recording": cut["recording"]} if keeps_audio else link_to_audio(cut, job.speed)
    return span | {"supervisions": supervisions, "features": features} | audio | {"type": "MonoCut"}


def _leaks(data: DataDir, held_out: Sequence[str], train: Iterable[Json], listed: Sequence[Json]) -> dict[str, Verdict]:
    """Outside the budget: the user asked for it by naming that audio as dev or test, and it is no sign of bad data."""
    index, twins = AudioIndex(data, held_out, data.corpora()), {}
    for cut in train:
        if found := index.twins_of(cut):
            twins[cut["id"]] = found[0]
    copies = ((cut["id"], _SPEED_MARK.sub("", cut["id"])) for cut in listed if twins)
    twins = {name: twins[original] for name, original in copies if original in twins} | twins
    remedy = "Left out, so that the score is fair. --allow-overlap true keeps it."
    return {
        name: rejected("audio_in_test", f"has the audio of {twin.id} of {twin.split}. {remedy}", requested=True)
        for name, twin in twins.items()
    }
