"""Where things are in a data directory, and the features that it holds."""

from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json

FILTERED_SPLITS = ("train", "dev")  # a test set is never filtered
DEFAULT_BUFFER_SIZE = 2000  # cuts that a reader of shards shuffles among: two usual shards, or some 200 MB


@dataclass(frozen=True)
class DataDir:
    root: Path

    @property
    def state(self) -> Path:
        return self.root / ".stages"

    @property
    def splits_file(self) -> Path:
        return self.root / "splits.json"

    @property
    def decoded_audio(self) -> Path:
        return self.root / "decoded_audio"

    @property
    def features(self) -> Path:
        return self.root / "fbank" / "archives"

    @property
    def perturbed_cuts(self) -> Path:
        return self.root / "fbank" / "perturbed_train.jsonl.gz"

    @property
    def lang(self) -> Path:
        return self.root / "lang_bpe"

    @property
    def bpe_model(self) -> Path:
        return self.lang / "bpe.model"

    @property
    def limits(self) -> Path:
        return self.root / "limits.json"

    @property
    def shar(self) -> Path:
        return self.root / "shar"

    @property
    def shar_shards(self) -> Path:
        return self.shar / "train"

    @property
    def shar_index(self) -> Path:
        return self.shar / "train.json"  # beside the shards, since lhotse takes every file among them for one

    def imported_cuts(self, split: str) -> Path:
        return self.root / "manifests" / f"cuts_{split}.jsonl.gz"

    def cuts(self, split: str) -> Path:
        return self.root / "fbank" / f"cuts_{split}.jsonl.gz"

    def train_manifests(self) -> list[Path]:
        return [self.prepared(self.cuts("train")), *([self.perturbed_cuts] if self.perturbed_cuts.exists() else [])]

    def ledger(self, split: str) -> Path:
        return self.root / "ledger" / f"{split}.jsonl"

    def references(self, split: str) -> Path:
        return self.root / "references" / f"{split}.jsonl"

    def splits(self) -> list[str]:
        if not isinstance(names := read_json(self.prepared(self.splits_file)).get("splits"), list):
            raise RecipeError(f"{self.splits_file} names no splits. Remove it, and run `recipe-guard prepare` again.")
        return names

    def prepared(self, path: Path) -> Path:
        """`path`, which an earlier stage must have written."""
        if not path.exists():
            raise RecipeError(f"{path} does not exist. Run `recipe-guard prepare --data-dir {self.root}` first.")
        return path
