"""Stage 4: write the training cuts, shuffled, into Shar shards. Those that are in the user's shards stay there."""

import errno
import io
import logging
import random
import re
import shutil
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import orjson
import soundfile as sf

from recipe_guard.common.budget import Amount, over_budget
from recipe_guard.common.console import plural, some
from recipe_guard.common.corpora import corpus_of, id_prefix, label_of
from recipe_guard.common.errors import RecipeError, first_line
from recipe_guard.common.faults import Fault
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import Json, changing, digest, file_digest
from recipe_guard.common.journal import Journal
from recipe_guard.data.audio.waveform import prepared_samples
from recipe_guard.data.commands import check_manifest
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.foreign_cuts import Origin, build_cut, require_finite
from recipe_guard.data.layout import DataDir
from recipe_guard.data.shar import Index, IndexedShard, manifest_versions
from recipe_guard.data.stages.stage import claim
from recipe_guard.runtime.activity import READING, doing
from recipe_guard.runtime.processes import Workers, run_jobs

log = logging.getLogger(__name__)

_USUAL_SHARD_SIZE = 1000  # cuts: some 100 MB of features
_OUR_FILE = re.compile(r"cuts\.\d+\.jsonl\.gz|(features|recording)\.\d+\.tar")  # a user may add fields beside them
_FEWEST_SHARDS = 16  # so that shuffling them means something


@dataclass(frozen=True)
class _ShardJob:
    lines: list[bytes]
    number: int
    folder: Path
    field: str  # "features", or "recording" for a model of waveforms

    def files(self, folder: Path) -> tuple[Path, Path]:
        return folder / f"cuts.{self.number:06d}.jsonl.gz", folder / f"{self.field}.{self.number:06d}.tar"


def run_shar(data: DataDir, shard_size: int | None, workers: Workers, max_rejected: float, of_audio: bool) -> None:
    table, versions = CutTable.read(*data.train_manifests()), manifest_versions(data)
    field = "recording" if of_audio else "features"
    claim(data, [data.shar_shards, data.shar_index])
    corpora, staying = table.by_corpus(data.corpora()), list[tuple[str, Origin]]()
    shards, sizes = [], []
    for corpus, part in corpora.items():  # a shard holds one corpus, so that each can be read at its own pace
        origins = [Origin.of(part.cut(row)) for row in range(len(part))]
        staying += [(corpus, _with_audio(origin) if of_audio else origin) for origin in origins if origin]
        lines = [line for line, origin in zip(part.lines, origins, strict=True) if not origin]
        random.Random(0).shuffle(lines)
        sizes.append(size := shard_size or min(len(lines) // _FEWEST_SHARDS + 1, _USUAL_SHARD_SIZE))
        shards += [lines[start : start + size] for start in range(0, len(lines), size)]
    own, unwritten = _write_shards(data, shards, digest(versions, *sizes), workers, field)
    theirs = list(_entries_in_place(staying))
    if own:
        count = len(table) - len(staying) - len(unwritten)
        log.info(f"train: {plural(count, 'cut')} in {plural(len(own), 'shard')} under {data.shar_shards}.")
    if theirs:
        log.info(f"train: {plural(len(staying), 'cut')} stay in your {plural(len(theirs), 'shard')}.")
    if unwritten:
        _account_for(unwritten, corpora, max_rejected)
    index = Index(versions, sum(table.seconds), own + theirs, unwritten)
    with suppress(RecipeError):  # it is absent, damaged or stale
        if Index.load(data) == index:
            log.info("shar: inputs and options are unchanged, so there is nothing to do.")
            return
    with changing(data.root):
        index.save(data)


def _account_for(unwritten: Sequence[Fault], corpora: Mapping[str, CutTable], max_rejected: float) -> None:
    for corpus, table in corpora.items():
        if faults := [fault for fault in unwritten if corpus_of(fault.id, corpora) == corpus]:
            label, lost = label_of("train", corpus), Amount(len(faults), sum(fault.seconds for fault in faults))
            log.warning(f"{label}: left out {lost}: {some([fault.id for fault in faults])}.\n    {faults[0]}")
            if reason := over_budget(label, lost, Amount(len(table), sum(table.seconds)), max_rejected):
                raise RecipeError(reason)


def _write_shards(
    data: DataDir, shards: Sequence[list[bytes]], version: str, workers: Workers, field: str
) -> tuple[list[IndexedShard], list[Fault]]:
    """The folder gets its name when it is complete. Shards that an earlier run finished are kept, if still whole."""
    journal, final = Journal(data.state / "shar.journal"), data.shar_shards
    scratch = (data.shar / ".partial-train").resolve()
    jobs = [_ShardJob(lines, number, scratch, field) for number, lines in enumerate(shards)]
    results = {job.number: journal.results.get(f"{version}-{job.number}") for job in jobs}

    folder = final if final.exists() else scratch
    to_do = [job for job in jobs if not _is_finished(job, folder, results[job.number])]
    expected = {path.name for job in jobs for path in job.files(folder)}
    strays = [path.name for path in folder.glob("*") if _OUR_FILE.fullmatch(path.name) and path.name not in expected]
    if to_do or strays or (jobs and folder != final):
        import lhotse  # noqa: F401  (it loads once, before the workers fork)

        with changing(data.root):
            data.shar_index.unlink(missing_ok=True)
            if folder == final:
                shutil.rmtree(scratch, ignore_errors=True)
                final.rename(scratch)
            scratch.mkdir(parents=True, exist_ok=True)
            for name in strays:
                (scratch / name).unlink()
            for job, result in run_jobs(_write_shard, to_do, workers, "Writing shards"):
                results[job.number] = result
                journal.add(f"{version}-{job.number}", result)
            if any(scratch.iterdir()):
                scratch.rename(final)
            else:
                scratch.rmdir()

    entries, unwritten = [], []
    for job in jobs:
        result, (cuts, tar) = results[job.number] or {}, job.files(Path(final.name))
        entries.append(IndexedShard(str(cuts), field, str(tar), result["version"], len(job.lines), []))
        unwritten += [Fault(**fault) for fault in result["unwritten"]]
    return entries, unwritten


def _is_finished(job: _ShardJob, folder: Path, result: Json | None) -> bool:
    with suppress(FileNotFoundError):
        return result is not None and not result["unwritten"] and _state(job, folder).items() <= result.items()
    return False


def _state(job: _ShardJob, folder: Path) -> Json:
    cuts, tar = job.files(folder)
    status = tar.stat()
    return {"version": file_digest(cuts), "bytes": status.st_size, "modified": status.st_mtime_ns}


def _write_shard(job: _ShardJob) -> Json:
    from lhotse import CutSet
    from lhotse.shar import SharWriter

    unwritten = []
    fields = {job.field: "lilcom" if job.field == "features" else "flac"}
    with SharWriter(job.folder, fields, shard_size=None, shard_suffix=f".{job.number:06d}") as writer:
        for cut in map(orjson.loads, job.lines):
            name, seconds = cut["id"], cut["duration"]
            try:
                with doing(READING, [name], cut["features"]["storage_path"]):
                    writer.write(_with_only(job.field, cut | {"id": _fit_for_tar(name)}))
            except Exception as error:  # each of lhotse's storage backends has errors of its own
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                what = "features" if job.field == "features" else "audio"
                detail = f"has {what} that cannot be stored ({first_line(error)}). Run stage 1 again."
                unwritten.append(vars(Fault(name, "unreadable", detail, seconds)))
    if len(unwritten) == len(job.lines):  # lhotse then makes no files, which would leave a gap
        cuts, tar = job.files(job.folder)
        CutSet([]).to_file(cuts)
        tarfile.open(tar, "w").close()
    return _state(job, job.folder) | {"unwritten": unwritten}


def _with_only(field: str, cut: Json) -> Any:
    """lhotse's cut. A whole recording would no longer line up, since Shar moves each cut to 0 s."""
    from lhotse import Recording

    bare = {key: value for key, value in cut.items() if key not in ("recording", "custom")}
    if field == "features":
        check_manifest(bare, allow_pipes=False)
        return build_cut(bare)
    wav, samples = io.BytesIO(), prepared_samples(cut)
    require_finite(samples)
    lacking = max(round(cut["duration"] * SAMPLE_RATE) - len(samples), 0)  # a copy's duration is rounded
    sf.write(wav, np.pad(samples, (0, lacking)), SAMPLE_RATE, "FLOAT", format="WAV")
    built = build_cut(bare | {"start": 0.0, "channel": 0})
    built.features, built.recording = None, Recording.from_bytes(wav.getvalue(), built.supervisions[0].recording_id)
    return built


def _with_audio(origin: Origin) -> Origin:
    if not (audio := origin.of_audio()):
        raise RecipeError(f"{origin.tar} has no recordings beside it, and the model of --finetune-from needs audio.")
    return audio


def _fit_for_tar(name: str) -> str:
    """lhotse reads an id back as a path, and so cannot match one like `./a` or `a//b`. The supervision keeps it."""
    path = Path(f"{name}.llc")
    return name if str(path.parent / path.stem) == name else quote(name, safe="")


def _entries_in_place(staying: Sequence[tuple[str, Origin]]) -> Iterator[IndexedShard]:
    """Each origin comes with its corpus."""
    used = defaultdict(set)
    for corpus, origin in staying:
        used[corpus, (origin.cuts, origin.field, origin.tar, origin.version)].add(origin.index)
    for (corpus, files), indices in sorted(used.items()):
        count = max(indices) + 1
        yield IndexedShard(*files, count, [index for index in range(count) if index not in indices], id_prefix(corpus))
