"""Getting between a script and its manifests, which all come from methods named `*_cuts`."""

import functools
import inspect
import itertools
import os
import re
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from lhotse import AudioSource, CutSet, MonoCut, serialization
from lhotse.cut.set import deserialize_cut
from lhotse.dataset.sampling import dynamic_bucketing
from lhotse.lazy import LazyIteratorChain, LazyJsonlIterator

from recipe_guard.common.errors import RecipeError, UsageError, first_line
from recipe_guard.common.faults import Unusable
from recipe_guard.common.files import numbered_lines
from recipe_guard.data.commands import check_manifest, require_allowed
from recipe_guard.data.layout import DataDir
from recipe_guard.data.sources.cut_audit import MALFORMED
from recipe_guard.plugin.script.patching import Script

Reading = Callable[[Iterable[Any]], Iterator[Any]]  # one pass over a manifest, as the script is to see it
Predicate = Callable[[Any], bool]

_DEV = re.compile(r"(^|_)(dev|val|valid)(_|$)")
_TEST = re.compile(r"(^|_)(test|eval\d*)(_|$)")
_SMALLEST_BUFFER = 2000  # cuts. lhotse shuffles a manifest that fits its buffer whole

_allow_pipes: bool | None = None  # a process has one script


def gate_commands(allow_pipes: bool | None) -> None:
    """Hold every manifest that lhotse reads in this process to `--allow-pipes`, whichever way the script opens it."""
    global _allow_pipes
    _allow_pipes = allow_pipes
    read_lazily, read_lines = LazyJsonlIterator.__iter__, serialization.load_jsonl
    open_audio = AudioSource._prepare_for_reading

    def each_allowed(rows: Iterable[Any], path: object) -> Iterator[Any]:
        return (allowed(row, f"{path}:{number}") for number, row in enumerate(rows, start=1))

    def open_allowed_audio(source: AudioSource, *args: Any, **kwargs: Any) -> Any:
        try:
            check_manifest(source, allow_pipes)
        except Unusable as refusal:
            raise RecipeError(f"A recording {refusal.detail}") from None
        return open_audio(source, *args, **kwargs)

    def read_whole(load: Callable[[Any], Any], path: object) -> Any:
        return allowed(load(path), path)

    LazyJsonlIterator.__iter__ = lambda lines: each_allowed(read_lazily(lines), lines.path)
    serialization.load_jsonl = lambda path: each_allowed(read_lines(path), path)
    AudioSource._prepare_for_reading = open_allowed_audio
    for name in ("load_json", "load_yaml"):
        setattr(serialization, name, functools.partial(read_whole, getattr(serialization, name)))


def allowed(manifest: Any, where: object) -> Any:
    """The recording of a cut with stored features is seldom read, so it is checked only if it is."""
    has_features = isinstance(manifest, dict) and manifest.get("features")
    require_allowed(manifest | {"recording": None} if has_features else manifest, _allow_pipes, where)
    return manifest


def split_of(method: str) -> str:
    return "test" if _TEST.search(method) else "dev" if _DEV.search(method) else "train"


class Manifest:
    """A lazy CutSet's data. Each cut knows its file and line, as `cut.source`."""

    def __init__(self, cuts: CutSet, reading: Reading) -> None:
        self.iterator, self._reading = cuts, reading

    def __iter__(self) -> Iterator[Any]:
        return self._reading(self._numbered())

    def __len__(self) -> int:
        return len(self.iterator)

    def __add__(self, other: Any) -> Any:
        return LazyIteratorChain(self, other)

    def _numbered(self) -> Iterator[Any]:
        if not (path := getattr(self.iterator.data, "path", None)):
            yield from self.iterator
            return
        position, line_number = 0, getattr(self.iterator.data, "line_number", lambda position: position + 1)
        try:
            for cut in self.iterator:
                if not hasattr(cut, "supervisions"):
                    raise ValueError(f"it is a {type(cut).__name__}")
                if isinstance(cut, MonoCut) and not cut.has_custom("source"):
                    cut.source = f"{path}:{line_number(position)}"
                yield cut
                position += 1
        except (*MALFORMED, EOFError, OSError) as error:
            raise RecipeError(
                f"{path}:{line_number(position)} is not a valid cut ({first_line(error)}). "
                "`recipe-guard check --fix` writes the valid cuts to a new file."
            ) from None


def source_of(cut: Any) -> str:
    source = (getattr(cut, "custom", None) or {}).get("source")
    return source if isinstance(source, str) else ""


def intercept(script: Script, own: Mapping[str, Sequence[Path]], read: Callable[[str, CutSet], CutSet]) -> bool:
    """Have each `*_cuts` method return `read(a name, its cuts)`. Returns whether there are any.

    `own` has the user's manifests for some splits. The first method of a split to be called gets them, and any other
    gets no cuts, so that they are used once where the script expects two sets.
    """
    takers: dict[tuple[bool, Sequence[Path]], str] = {}
    open_once = functools.cache(_open)

    def substitute(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def cuts_method(*args: Any, **kwargs: Any) -> Any:
            paths, is_train = own.get(split_of(name)), split_of(name) == "train"
            is_taker = paths is not None and takers.setdefault((is_train, paths), name) == name
            if paths is None or (is_train and not is_taker and _mixes_corpora(args[0])):
                return _each(_own_cuts(method, *args, **kwargs), name.removesuffix("_cuts"), read)
            opened = [open_once(path, is_train) for path in paths if is_taker]
            parts = [read(name, cuts) for cuts in opened]
            if "dict" in str(inspect.signature(method).return_annotation).lower():
                return {f"set-{number}": part for number, part in enumerate(parts, start=1)}
            if is_train and len(parts) > 1 and sum(sizes := [max(len(cuts), 1) for cuts in opened]) > _SMALLEST_BUFFER:
                return CutSet.mux(*parts, weights=sizes, seed=0)  # end to end, one would follow the other
            return parts[0] if len(parts) == 1 else CutSet(LazyIteratorChain(*(part.data for part in parts)))

        return cuts_method

    methods = [(owner, name) for owner, name in script.methods("_cuts") if _gives_speech(vars(owner)[name])]
    for owner, name in methods:
        setattr(owner, name, substitute(name, vars(owner)[name]))
    if not methods and any(own.values()):
        raise UsageError(f"{script.path} takes its data from no `*_cuts` method, so other cuts cannot be put in.")
    return bool(methods)


def intercept_filters(script: Script, substitute: Callable[[Predicate], Predicate]) -> None:
    """The recipe's predicates are nested functions, which can be reached only as they are handed to lhotse."""
    original = CutSet.filter

    @functools.wraps(original)
    def filter_cuts(cuts: CutSet, predicate: Predicate) -> CutSet:
        is_the_recipes = hasattr(predicate, "__code__") and script.owns(predicate.__code__.co_filename)
        return original(cuts, substitute(predicate) if is_the_recipes else predicate)

    CutSet.filter = filter_cuts


def goes_by_length(predicate: Predicate) -> bool:
    return not {"duration", "num_frames"}.isdisjoint(predicate.__code__.co_names)


def keep_all(cut: Any) -> bool:
    return True


def allow_few_cuts() -> None:
    """lhotse asserts when a set has fewer cuts than buckets, and no script has a flag for those of dev or test."""
    estimate = dynamic_bucketing.estimate_duration_buckets

    def bounds(cuts: Iterable[Any], num_buckets: int, **options: Any) -> list[float]:
        cuts = list(cuts)
        num_buckets = min(num_buckets, len(cuts))
        return list(estimate(cuts, num_buckets, **options)) if num_buckets > 1 else []

    dynamic_bucketing.estimate_duration_buckets = bounds


def _gives_speech(method: Callable[..., Any]) -> bool:
    """As `remove_short_cuts(self, cut)` and `musan_cuts(self)` do not."""
    return "musan" not in method.__name__ and {"c", "cut"}.isdisjoint(inspect.signature(method).parameters)


def _mixes_corpora(data_module: Any) -> bool:
    """finetune.py's `--use-mux` mixes the base model's corpus in, and ends an epoch with whichever ends first."""
    return bool(getattr(getattr(data_module, "args", None), "use_mux", False))


def _own_cuts(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except FileNotFoundError as error:
        alternative = "give `exec` your own with --train-cuts, --dev-cuts or --test-cuts"
        alternative += ", with --use-mux 0 to train on those alone" if _mixes_corpora(args[0]) else ""
        raise RecipeError(
            f"The script reads {error.filename}, which does not exist. Point it at its data with --manifest-dir, or "
            f"{alternative}."
        ) from None


def _open(path: Path, is_train: bool) -> CutSet:
    if not path.name.endswith((".jsonl", ".jsonl.gz")):
        raise UsageError(f"{path} is not a cuts manifest in JSON lines (.jsonl or .jsonl.gz).")
    # icefall's samplers shuffle only a buffer, and a manifest is often sorted, or one corpus after another.
    is_long = is_train and next(itertools.islice(numbered_lines(path), _SMALLEST_BUFFER, None), None)
    is_mixed = is_train and DataDir.corpora_in(path)
    return CutSet(ShuffledLines(path)) if is_long or is_mixed else CutSet.from_jsonl_lazy(path)


def _each(found: Any, name: str, read: Callable[[str, CutSet], CutSet]) -> Any:
    if isinstance(found, dict):
        return {key: _each(value, str(key), read) for key, value in found.items()}
    if isinstance(found, list | tuple):
        return type(found)(_each(value, f"{name}-{number}", read) for number, value in enumerate(found, start=1))
    return read(name, found) if isinstance(found, CutSet) else found


class ShuffledLines:
    """A lazy CutSet's data, in any `order`. The lines lie in a temporary file, and only their places in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as the run
        self._ends, self._numbers = array("q", [0]), array("q")
        for number, line in numbered_lines(path):
            self._ends.append(self._ends[-1] + self._file.write(line))
            self._numbers.append(number)
        self._file.flush()
        self.order = np.random.RandomState(0).permutation(len(self._numbers))  # the same on every rank and version

    def line_number(self, position: int) -> int:
        return self._numbers[self.order[position]]

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Any]:
        for row in self.order:
            yield deserialize_cut(allowed(self.parsed(row), f"{self.path}:{self._numbers[row]}"))

    def parsed(self, row: int) -> Any:
        start, end = self._ends[row], self._ends[row + 1]
        return orjson.loads(os.pread(self._file.fileno(), end - start, start))
