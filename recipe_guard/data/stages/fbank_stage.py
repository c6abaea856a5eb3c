"""Stage 1: compute and store features, and write the cuts that training and decoding read."""

import itertools
import logging
import math
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import UsageError
from recipe_guard.common.faults import Verdict, rejected
from recipe_guard.common.features import FEATURE_SETTINGS, FRAME_SECONDS, num_frames
from recipe_guard.common.files import Json, numbered_lines, read_jsonl, write_jsonl
from recipe_guard.common.speeds import PERTURBED_SPEEDS, speed_suffix, unperturbed
from recipe_guard.data.cut_table import AUDIO_HASH
from recipe_guard.data.foreign_cuts import command_channels, files_behind, has_our_features, is_in_a_shard, parts
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir
from recipe_guard.data.sources.shar import Origin, is_as_in_its_shard
from recipe_guard.data.stages.fbank_jobs import FbankJob, compute, may_work_next_time, plan_jobs
from recipe_guard.data.stages.last_good import restored_on_failure
from recipe_guard.data.stages.ownership import claim
from recipe_guard.data.stages.stage import Stage, Tolerance
from recipe_guard.runtime.processes import Workers

log = logging.getLogger(__name__)

Computed = tuple[FbankJob, Json, Json]  # a job, one of its cuts, and the result for that cut

_SILENT = rejected("audio_silent", "has a transcript, but its audio is digital silence. Fix the file or the channel.")


def run_fbank(data: DataDir, perturb_speed: bool, shar: bool, workers: Workers, tolerance: Tolerance) -> None:
    """With `shar`, training cuts that can be read from the user's shards as they are get no copy."""
    in_place = shar and _comes_from_shar(data)
    stage = Stage(data, "fbank", FEATURE_SETTINGS, perturb_speed, in_place, str(data.root.resolve()))
    if not stage.is_up_to_date():
        with restored_on_failure(data):
            claim(data, [*map(data.cuts, data.splits()), data.perturbed_cuts, data.features])
            stage.begin()
            _extract(data, stage, perturb_speed, in_place, workers)
    stage.conclude(tolerance)


def _comes_from_shar(data: DataDir) -> bool:
    path = data.imported_cuts("train")
    return path.exists() and any(is_in_a_shard(line) for _, line in numbered_lines(path))


def _extract(data: DataDir, stage: Stage, perturb_speed: bool, in_place: bool, workers: Workers) -> None:
    imported = {split: list(read_jsonl(data.imported_cuts(split))) for split in data.splits()}
    staying = {cut["id"]: cut for cut in imported["train"] if is_as_in_its_shard(cut)} if in_place else {}
    to_compute = imported | {"train": [c for c in imported["train"] if c["id"] not in staying]} if staying else imported
    plan = {split: list(plan_jobs(cuts, 1.0, data)) for split, cuts in to_compute.items()}
    perturbed = []
    if perturb_speed:
        _require_perturbable(imported["train"])
        perturbed = [job for speed in PERTURBED_SPEEDS for job in plan_jobs(imported["train"], speed, data)]
    every_job = [*(job for jobs in plan.values() for job in jobs), *perturbed]
    results = compute(data, every_job, workers)

    def finished(jobs: Iterable[FbankJob]) -> Iterator[Computed]:
        for job in jobs:
            yield from ((job, *pair) for pair in zip(job.cuts, results[job.archive.name], strict=True))

    def write(path: Path, jobs: Iterable[FbankJob], faults: Container[str], others: Iterable[Json] = ()) -> Path:
        usable = (item for item in finished(jobs) if "key" in item[2] and item[1]["id"] not in faults)
        write_jsonl(path, itertools.chain(others, itertools.starmap(_with_features, usable)))
        return path

    outputs, audio_hashes = [], {}
    for split, jobs in plan.items():
        faults = _faults(split, finished(jobs))
        audio_hashes[split] = {
            cut["id"]: result["sound"] for _, cut, result in finished(jobs) if "key" in result and not result["silent"]
        }
        stage.record_verdicts(split, faults)
        outputs.append(write(data.cuts(split), jobs, faults, staying.values() if split == "train" else ()))
        if split == "train" and perturbed:
            _warn_of_lost_copies(finished(perturbed), faults)
            outputs.append(write(data.perturbed_cuts, perturbed, faults))
    _warn_of_shared_audio(audio_hashes)
    stage.finish(
        outputs,
        lasting=[data.features / job.archive.name for job in every_job],
        retry=any(may_work_next_time(job, results[job.archive.name]) for job in every_job),
        inputs=(name for job in every_job for cut in job.cuts for name in files_behind(cut)),
    )


def _supervision(cut: Json) -> Json:
    return next(dict(own) for part in parts(cut) for own in part.get("supervisions", []))


def _faults(split: str, computed: Iterable[Computed]) -> dict[str, Verdict]:
    faults, silent = {}, []
    for _, cut, result in computed:
        if "key" not in result:
            faults[cut["id"]] = rejected(result["code"], result["detail"])
        elif result["silent"] and _supervision(cut)["text"]:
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
    supervision = _supervision(cut)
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
    audio = {"recording": cut["recording"]} if keeps_audio else {}
    return span | {"supervisions": supervisions, "features": features} | audio | {"type": "MonoCut"}


def _warn_of_shared_audio(audio_hashes: dict[str, dict[str, str]]) -> None:
    trained_on = {audio_hash: name for name, audio_hash in audio_hashes.get("train", {}).items()}
    for split, by_id in audio_hashes.items():
        pairs = [f"{name} = {trained_on[audio_hash]}" for name, audio_hash in by_id.items() if audio_hash in trained_on]
        if split != "train" and pairs:
            log.warning(
                f"{split} has {plural(len(pairs), 'utterance')} with identical audio in train: {some(pairs)}. "
                "Its WER will flatter the model."
            )
