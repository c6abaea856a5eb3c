"""The test sets that `evaluate` was given. Each has a data directory of its own, `EXP/evaluate/<name>`."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.layout import DataDir, split_name_of
from recipe_guard.data.ledger import printable

_USUAL_SPLITS = ("train", "dev", "test")  # `decode` may yet write under these names


@dataclass(frozen=True)
class EvaluationSet:
    exp_dir: Path
    name: str

    @classmethod
    def claim(cls, exp_dir: Path, source: Path, prepared_splits: Collection[str]) -> "EvaluationSet":
        """A source keeps its name from run to run, and never takes that of other results."""
        location = printable(str(source.resolve()))
        free = (cls(exp_dir, name) for name in _names_for(source) if name not in (*_USUAL_SPLITS, *prepared_splits))
        chosen = next(each for each in free if each._is_open_to(location))
        write_json(chosen._source_file, {"source": location})
        return chosen

    @property
    def data(self) -> DataDir:
        return DataDir(self.exp_dir / "evaluate" / self.name)

    @property
    def _source_file(self) -> Path:
        return self.data.root / "source.json"

    def _is_open_to(self, location: str) -> bool:
        if self._source_file.exists():
            return bool(read_json(self._source_file).get("source") == location)
        return not (self.exp_dir / "decode" / self.name).exists()


def data_of(split: str, exp_dir: Path, prepared: DataDir) -> DataDir:
    """The data directory behind the results of `split`."""
    own = EvaluationSet(exp_dir, split).data
    return own if own.root.exists() and not prepared.references(split).exists() else prepared


def _names_for(source: Path) -> Iterator[str]:
    """`calls/test` is `test`, then `calls-test`, then `calls-test2`."""
    name, parent = split_name_of(source), split_name_of(source.absolute().parent)
    longer = "-".join(filter(None, [parent, name])) or "set"
    yield from filter(None, [name, longer])
    yield from (f"{longer}{number}" for number in itertools.count(2))
