"""Where things are in a data directory: the prepared one, and that of each set which `evaluate` was given."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.corpora import Corpora
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json, read_jsonl, reading, write_json

FILTERED_SPLITS = ("train", "dev")  # a test set is never filtered
DEFAULT_BUFFER_SIZE = 2000  # cuts that a reader of shards shuffles among: two usual shards, or some 200 MB
_AROUND_A_SPLIT_NAME = re.compile(
    r"^.*cuts_|^.*supervisions_|\.(jsonl?(\.gz)?|tsv|csv|stm|srt|vtt|(?i:textgrid))$|(-\d+-of-\d+.*)?\.parquet$"
)

_NO_NAMES = ("", "train", "data", "cuts", "manifest", "manifests", "metadata")  # they tell nothing of a corpus
_USUAL_SPLITS = ("train", "dev", "test")  # `decode` may yet write under these names


def split_name_of(source: Path) -> str:
    """After its folder or file. It may be empty."""
    stem = _AROUND_A_SPLIT_NAME.sub("", source.name) if source.is_file() else source.resolve().name
    return re.sub(r"[^\w.-]", "_", stem).lstrip(".")


def corpus_names(sources: Sequence[Path]) -> list[str]:
    """After their folders or files: `calls/train` is `calls`. Equal names gain the folders above, or else a number."""
    paths = [Path(os.path.abspath(source)) for source in sources]
    words = [
        [word for word in map(split_name_of, [path, *path.parents]) if word not in _NO_NAMES] or ["corpus"]
        for path in paths
    ]
    names = [own[0] for own in words]
    for depth in range(2, max(map(len, words)) + 1):
        names = [
            "-".join(reversed(own[:depth])) if names.count(name) > words.count(own) else name
            for name, own in zip(names, words, strict=True)
        ]
    while repeated := [name for name, count in Counter(names).items() if count > 1]:
        names = [f"{name}-{number}" if name in repeated else name for number, name in enumerate(names, start=1)]
    return names


@dataclass(unsafe_hash=True)
class DataDir:
    root: Path

    def __post_init__(self) -> None:
        self.state = self.root / ".stages"
        self.splits_file = self.root / "splits.json"
        self.decoded_audio = self.root / "decoded_audio"
        self.features = self.root / "fbank" / "archives"
        self.perturbed_cuts = self.root / "fbank" / "perturbed_train.jsonl.gz"
        self.lang = self.root / "lang_bpe"
        self.bpe_model = self.lang / "bpe.model"
        self.limits = self.root / "limits.json"
        self.shar = self.root / "shar"
        self.shar_shards = self.shar / "train"
        self.shar_index = self.shar / "train.json"  # not among the shards, where lhotse would take it for one
        # Of a preparation that was over its budget, and so did not replace the one before.
        self.failed_ledgers = self.root / "ledger" / "failed"

    def lang_aliases(self) -> list[Path]:
        """The links that give `lang` icefall's name, with the size of the vocabulary."""
        return [
            link for link in self.root.glob("lang_bpe_*") if link.is_symlink() and link.readlink() == Path("lang_bpe")
        ]

    def options_of(self, command: str) -> Path:
        """Those with which a command of preparation last succeeded."""
        return self.state / f"{command}-options.json"

    def imported_cuts(self, split: str) -> Path:
        return self.root / "manifests" / f"cuts_{split}.jsonl.gz"

    def cuts(self, split: str) -> Path:
        return self.root / "fbank" / f"cuts_{split}.jsonl.gz"

    def train_manifests(self) -> list[Path]:
        return [self.prepared(self.cuts("train")), *([self.perturbed_cuts] if self.perturbed_cuts.exists() else [])]

    @classmethod
    def corpora_in(cls, manifest: Path) -> Corpora:
        """Empty unless preparation wrote it, for training on several."""
        data = cls(manifest.absolute().parent.parent)
        return data.corpora() if manifest.absolute() in (data.cuts("train"), data.perturbed_cuts) else {}

    def ledger(self, split: str) -> Path:
        return self.root / "ledger" / f"{split}.jsonl"

    def references(self, split: str) -> Path:
        return self.root / "references" / f"{split}.jsonl"

    def splits(self) -> list[str]:
        if not isinstance(names := read_json(self.prepared(self.splits_file)).get("splits"), list):
            raise RecipeError(f"{self.splits_file} names no splits. Remove it, and run `recipe-guard prepare` again.")
        return names

    def corpora(self) -> Corpora:
        return dict(read_json(self.splits_file).get("corpora", {})) if self.splits_file.exists() else {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold this while reading features, so that preparation does not change them meanwhile."""
        with reading(self.root):
            self._require_in_place()
            yield

    def _require_in_place(self) -> None:
        """Manifests name their archives by absolute path, so a folder that was moved has to be prepared again."""
        archives = [path.name for path in self.features.glob("[!.]*.lca")]
        for manifest in self.cuts("train").parent.glob("cuts_*.jsonl.gz"):
            named = None
            with suppress(RecipeError, StopIteration, LookupError, TypeError):  # its reader tells of other faults
                named = Path(next(read_jsonl(manifest))["features"]["storage_path"])
            if named and named.name in archives and not all(named.with_name(name).exists() for name in archives):
                raise RecipeError(
                    f"{self.root} was moved or copied: its manifests look for their features in {named.parent}. "
                    f"Run `recipe-guard prepare --data-dir {self.root}` again, with the same sources and options."
                )

    def prepared(self, path: Path) -> Path:
        """`path`, which an earlier stage must have written."""
        if not path.exists():
            raise RecipeError(f"{path} does not exist. Run `recipe-guard prepare --data-dir {self.root}` first.")
        return path


@dataclass(frozen=True)
class EvaluationSet:
    """Its data directory is `EXP/evaluate/<name>`."""

    exp_dir: Path
    name: str

    @classmethod
    def claim(cls, exp_dir: Path, source: Path, prepared_splits: Collection[str]) -> "EvaluationSet":
        """A source keeps its name from run to run, and never takes that of other results."""
        location = os.fsencode(source.resolve()).decode(errors="backslashreplace")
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
