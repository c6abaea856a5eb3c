"""What the stages of preparation share: skipping, resuming, and keeping the ledger.

Each stage stores its own verdicts, and the ledger is those laid over one another. So a stage that runs
again with other options takes back what it said before.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Verdict
from recipe_guard.common.files import (
    FORMAT_VERSION,
    changing,
    digest,
    file_digest,
    file_version,
    read_json,
    read_jsonl,
    write_json,
    write_jsonl,
)
from recipe_guard.common.outputs import keep_aside
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir
from recipe_guard.data.ledger import Row, Tally, excluded_ids, printable, read_ledger, write_ledger

log = logging.getLogger(__name__)


STAGES = ("import", "fbank", "bpe", "limits")
_BULKY = ("fbank/archives/", "decoded_audio/")
# In those folders: a track, an archive or unpacked audio, named by a digest; or what a killed worker left of one.
_OUR_BULKY_NAME = re.compile(
    r"(\.partial-\d+-)?([0-9a-f]{20}(-(mix|\d+)\.(flac|wav)|\.lca)|[0-9a-f]{32}\.\w+)|\.[0-9a-f]{20}\.\d+\.\w+"
)


@dataclass
class _Stamp:
    fingerprint: str
    retry: bool  # the next run is not to be skipped
    perishable: list[str]  # removed when this stage or an earlier one runs again
    outputs: list[str]
    # A stamp of the first release has none of the rest.
    states: dict[str, Any] | None = None  # of each output but the ledgers, which later stages rewrite
    ledgers: dict[str, Any] = field(default_factory=dict)
    borrowed: list[str] = field(default_factory=list)  # inputs that lie among our audio and archives
    totals: list[str] = field(default_factory=list)
    within_budget: bool = True


@dataclass(frozen=True)
class Tolerance:
    max_rejected: float
    excluded: frozenset[str] = frozenset()  # whatever is wrong with these in train or dev is outside the budget


class Stage:
    def __init__(self, data: DataDir, name: str, *inputs: Any) -> None:
        """`inputs` is all that the result depends on, beyond the stage before."""
        self.data, self.name = data, name
        position = STAGES.index(name)
        self._earlier, self._later = STAGES[:position], STAGES[position + 1 :]
        self._stamps, self._locks, self._last_good = _stamps(data), ExitStack(), _LastGood(data)
        self._stamp_file = data.state / f"{name}.json"
        for number, earlier in reversed(list(enumerate(self._earlier))):
            if reason := self._why_not_to_build_on(earlier):
                raise RecipeError(f"Stage {number} ({earlier}) {reason}. Run `recipe-guard prepare` from that stage.")
        upstream = [self._stamps[earlier].fingerprint for earlier in self._earlier]
        self._fingerprint = digest(FORMAT_VERSION, upstream, *inputs)

    def _why_not_to_build_on(self, name: str) -> str | None:
        data, stamp = self.data, self._stamps.get(name)
        if not stamp or self._last_good.was_undone(name):
            return f"has not finished in {data.root}"
        # A copy of the folder has other times on its audio and archives, and the user may have edited the final cuts.
        read = {file: state for file, state in (stamp.states or {}).items() if not file.startswith(("fbank/", *_BULKY))}
        damaged = _changed_files(data, read)
        return f"wrote {some(damaged)} in {data.root}, now damaged or gone" if damaged else None

    def run(self, work: Callable[[], None], tolerance: Tolerance) -> None:
        """`work` calls `begin` and `finish`, and is skipped if the stage is up to date."""
        with self._locks:
            try:
                if not self._is_up_to_date():
                    work()
                self._conclude(tolerance)
            except Exception:  # an interrupted run has not failed: the next one carries on from it
                if self._last_good.exists():
                    with suppress(RecipeError, OSError), changing(self.data.root):  # the first error is the one to tell
                        self._last_good.restore()
                raise

    @property
    def last_ran_on_these_inputs(self) -> bool:
        return self.name in self._stamps and self._stamps[self.name].fingerprint == self._fingerprint

    def _is_up_to_date(self) -> bool:
        if not self.last_ran_on_these_inputs or (stamp := self._stamps[self.name]).states is None or stamp.retry:
            return False
        *_, latest = self._stamps.values()
        if damaged := _changed_files(self.data, stamp.states | latest.ledgers):
            log.warning(f"{self.name}: making again what is damaged, changed or gone: {some(damaged)}.")
        else:
            log.info(f"{self.name}: inputs and options are unchanged, so there is nothing to do.")
        return not damaged

    def begin(self, *outputs: Path) -> None:
        """Set aside what this stage and the later ones wrote, so that nothing stale looks finished."""
        claim(self.data, outputs)
        self._locks.enter_context(changing(self.data.root))
        self._last_good.keep(self.name)
        self._keep_edits_aside()
        for name in (*reversed(self._later), self.name):
            (self.data.state / f"{name}.json").unlink(missing_ok=True)
            if stamp := self._stamps.pop(name, None):
                for output in stamp.perishable:
                    (self.data.root / output).unlink(missing_ok=True)

    def _keep_edits_aside(self) -> None:
        """A text or a manifest that is not as it was written may have been edited, rather than damaged."""
        replaced = [stamp for name, stamp in self._stamps.items() if name not in self._earlier]
        states = {file: state for stamp in replaced for file, state in (stamp.states or {}).items()}
        states |= list(self._stamps.values())[-1].ledgers if self._stamps else {}
        for file in _changed_files(self.data, states):
            if (self.data.root / file).exists() and not file.startswith((".", *_BULKY)):
                keep_aside(self.data.root / file)

    def record_rows(self, split: str, rows: Iterable[Row]) -> None:
        write_ledger(self._verdicts(self.name, split), rows)

    def record_verdicts(self, split: str, verdicts: Mapping[str, Verdict]) -> None:
        rows = ({"id": key, "verdict": replace(v, detail=printable(v.detail))} for key, v in verdicts.items())
        write_jsonl(self._verdicts(self.name, split), rows)

    def finish(
        self, outputs: Iterable[Path], lasting: Iterable[Path] = (), retry: bool = False, inputs: Iterable[str] = ()
    ) -> None:
        """`lasting` outputs stay until they are replaced. With `retry`, the next run is not skipped.

        `inputs` are files that the results refer to, and that may lie among those that an earlier run made.
        """
        data, splits = self.data, self.data.splits()

        def names(paths: Iterable[Path]) -> list[str]:
            return [str(path.relative_to(data.root)) for path in paths]

        for split in splits:
            write_ledger(data.ledger(split), self._merged_rows(split))
        perishable = names([*outputs, *(self._verdicts(self.name, split) for split in splits)])
        made, ledgers = [*perishable, *names(lasting)], _states_of(data, names(map(data.ledger, splits)))
        states = _states_of(data, (name for name in made if name not in ledgers))
        ours = (data.features.name, data.decoded_audio.name)
        borrowed = sorted({path.name for path in map(Path, set(inputs)) if path.parent.name in ours})
        stamp = _Stamp(self._fingerprint, retry, perishable, made, states, ledgers, borrowed, within_budget=False)
        self._stamps[self.name] = stamp
        write_json(self._stamp_file, vars(stamp))

    def _conclude(self, tolerance: Tolerance) -> None:
        """Show this stage's faults and the totals that are new, and stop if too much has been rejected so far."""
        excluded = excluded_ids(self.data, tolerance.excluded)
        by_split = (Tally(split, self._excusing(split, excluded)) for split in self.data.splits())
        tallies = [tally for whole in by_split for tally in whole.by_corpus()]
        reasons = [reason for tally in tallies if (reason := tally.reason_to_stop(tolerance.max_rejected))]
        for tally in tallies:
            for cause in tally.causes(self.name, count_others=bool(reasons)):
                log.warning(cause)
        totals = [tally.totals() for tally in tallies]
        already_said = self._stamps[self._earlier[-1]].totals if self._earlier and not reasons else []
        for line in totals:
            if line not in already_said:
                log.info(line)
        if reasons:
            raise RecipeError("\n".join([*reasons, f"Every utterance is listed in {self._lasting_ledgers()}."]))
        stamp = self._stamps[self.name]
        if (passed := replace(stamp, totals=totals, within_budget=True)) != stamp:
            write_json(self._stamp_file, vars(passed))
        self._last_good.release(self.name)
        if not self._last_good.exists():
            self._remove_unused()

    def _lasting_ledgers(self) -> Path:
        """The folder with this run's ledgers, which going back to the last good preparation leaves alone."""
        if not self._last_good.exists():
            return self.data.ledger("train").parent
        for split in self.data.splits():
            write_ledger(self.data.failed_ledgers / self.data.ledger(split).name, self._merged_rows(split))
        return self.data.failed_ledgers

    def _remove_unused(self) -> None:
        """Clear our folders of the audio and the archives that earlier runs left there."""
        for name, folder in (("import", self.data.decoded_audio), ("fbank", self.data.features)):
            stamp = self._stamps.get(name)
            if stamp and stamp.states is not None:
                used = {*(output.rpartition("/")[2] for output in stamp.outputs), *stamp.borrowed}
                ours = (path for path in folder.glob("*") if _OUR_BULKY_NAME.fullmatch(path.name) and path.is_file())
                if unused := [path for path in ours if path.name not in used]:
                    with suppress(RecipeError), changing(self.data.root):  # beside a reader, they wait
                        for path in unused:
                            path.unlink()

    def _excusing(self, split: str, excluded: frozenset[str]) -> Iterable[Row]:
        for row in self._merged_rows(split):
            row.requested |= row.status == "rejected" and split in FILTERED_SPLITS and row.id in excluded
            yield row

    def _merged_rows(self, split: str) -> Iterable[Row]:
        first, *rest = (*self._earlier, self.name)
        layers = {
            name: {row["id"]: Verdict(**row["verdict"]) for row in read_jsonl(self._verdicts(name, split))}
            for name in rest
        }
        for row in read_ledger(self._verdicts(first, split)):
            for name, verdicts in layers.items():
                if row.id in verdicts:
                    row.record(name, verdicts[row.id])
            yield row

    def _verdicts(self, name: str, split: str) -> Path:
        return self.data.state / name / f"{split}.jsonl"


def _stamps(data: DataDir) -> dict[str, _Stamp]:
    """Of the stages that have finished, unless the stamp is damaged."""
    found = {}
    for stage in STAGES:
        with suppress(FileNotFoundError, RecipeError, TypeError):
            found[stage] = _Stamp(**read_json(data.state / f"{stage}.json"))
    return found


def _states_of(data: DataDir, names: Iterable[str]) -> dict[str, Any]:
    """By name under the root: size and time for audio and archives, a digest for the rest, or None if it is gone."""

    def state(name: str) -> Any:
        try:
            return list(file_version(data.root / name)) if name.startswith(_BULKY) else file_digest(data.root / name)
        except FileNotFoundError:
            return None

    return {name: state(name) for name in names}


def _changed_files(data: DataDir, states: dict[str, Any]) -> list[str]:
    return [name for name, state in _states_of(data, states).items() if state != states[name]]


def _claimed(data: DataDir) -> set[str]:
    record = data.state / "claimed.json"
    return set(read_json(record)["paths"]) if record.exists() else set()


def refuse_theirs(data: DataDir, paths: Iterable[Path]) -> None:
    ours = _claimed(data)
    if theirs := [str(path) for path in paths if path.exists() and str(path.relative_to(data.root)) not in ours]:
        raise UsageError(f"Preparation would write over {some(theirs)}, which it did not make. Use another --data-dir.")


def claim(data: DataDir, paths: Collection[Path]) -> None:
    """Call this before writing to the files or folders."""
    refuse_theirs(data, paths)
    if new := {str(path.relative_to(data.root)) for path in paths} - (ours := _claimed(data)):
        write_json(data.state / "claimed.json", {"paths": sorted(ours | new)})


def refuse_as_inputs(data: DataDir, sources: Iterable[Path]) -> None:
    ours = {(data.root / name).resolve() for name in _claimed(data)}
    for source in sources:
        if not ours.isdisjoint([source.resolve(), *source.resolve().parents]):
            raise UsageError(f"{source} is an input, and preparation would write over it. Use another --data-dir.")


class _LastGood:
    """The last good preparation. It is kept until a new one has got as far, and put back if the new one fails.

    Every file is replaced and never rewritten, so a hard link keeps its old content at no cost.
    """

    def __init__(self, data: DataDir) -> None:
        self._data, self._kept = data, DataDir(data.state / "last_good")
        self._record = self._kept.root / "stages.json"  # the first stage of the new one, and the last of the kept one
        self._undone = data.state / "undone.json"

    def exists(self) -> bool:
        return self._record.exists()

    def was_undone(self, stage: str) -> bool:
        """Whether it has to run again first. Later stages would take the kept results for the new ones."""
        return self._undone.exists() and read_json(self._undone)["stage"] == stage

    def keep(self, stage: str) -> None:
        """Call this before `stage` replaces anything."""
        data, passed = self._data, [name for name, stamp in _stamps(self._data).items() if stamp.within_budget]
        if self.exists():
            record = read_json(self._record)
            write_json(self._record, record | {"first": min(record["first"], stage, key=STAGES.index)})
        elif stage in passed:
            shutil.rmtree(self._kept.root, ignore_errors=True)
            for name in _files(data):
                (copy := self._kept.root / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(data.root / name, copy, follow_symlinks=False)
                except OSError:  # a file system without hard links. Archives are too large to copy, and seldom replaced
                    if not name.startswith(_BULKY):
                        shutil.copy2(data.root / name, copy, follow_symlinks=False)
            write_json(self._record, {"first": stage, "last": passed[-1]})

    def release(self, stage: str) -> None:
        """Call this when `stage` has succeeded."""
        if self.was_undone(stage):
            self._undone.unlink()
            shutil.rmtree(self._data.failed_ledgers, ignore_errors=True)
        if self.exists() and STAGES.index(stage) >= STAGES.index(read_json(self._record)["last"]):
            self._record.unlink()
            shutil.rmtree(self._kept.root)

    def restore(self) -> None:
        root, first, wanted = self._data.root, read_json(self._record)["first"], _files(self._kept)
        for name in _files(self._data) - wanted:
            if not name.startswith(_BULKY):
                (root / name).unlink()
        for name in wanted:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (self._kept.root / name).replace(root / name)
        shutil.rmtree(self._kept.root)
        write_json(self._undone, {"stage": first})
        log.warning(
            f"This preparation failed, so {root} holds the one before it again. "
            f"Once the cause is mended, prepare from stage {STAGES.index(first)} ({first}) on."
        )


def _files(data: DataDir) -> set[str]:
    """All that the finished stages made, but for decoded audio, whose name changes with its content."""
    names = {name for stage, stamp in _stamps(data).items() for name in (*stamp.outputs, f".stages/{stage}.json")}
    names |= {link.name for link in data.lang_aliases()}
    return {name for name in names if os.path.lexists(data.root / name) and not name.startswith("decoded_audio/")}
