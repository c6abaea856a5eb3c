"""All that can be read of a run from its two folders, either of which may be absent, half written or damaged."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import (
    Json,
    appended_rows,
    file_digest,
)
from recipe_guard.common.history import HISTORY_FILE, TrainingRecord, read_history
from recipe_guard.data.layout import DataDir
from recipe_guard.data.text.word_counts import WordCounts
from recipe_guard.deploy.export.record import CHECK_FILE, RECORD_FILE, USUAL_FOLDER, ExportRecord, failed_folders
from recipe_guard.experiment.folder import Experiment
from recipe_guard.report import DamagedFiles
from recipe_guard.report.corpus import Corpus, read_corpus
from recipe_guard.report.scores import (
    MethodComparison,
    Score,
    compare_methods,
    compare_with_bases,
    read_scores,
    unfinished_decodings,
)
from recipe_guard.suspects.listing import RANKING_FILE, Ranking, read_ranking

_EXAMPLES = 10
_TRAINED_SINCE = "The model has been trained further, or afresh, since it was written."


@dataclass
class Kind:
    """The events that share a code and an action."""

    code: str
    action: str
    ids: dict[str, None] = field(default_factory=dict)  # a set, in order
    examples: dict[str, int] = field(default_factory=dict)  # the step of each detail
    steps: set[int] = field(default_factory=set)
    times: int = 0
    last_detail: str = ""

    @property
    def leaves_out(self) -> bool:
        return self.action in ("filtered", "rejected")


@dataclass
class Events:
    kinds: dict[tuple[str, str], Kind] = field(default_factory=dict)
    left_out: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # ids, by split
    by_batch: dict[str, Json] = field(default_factory=dict)  # the `step` and `split` of each saved file
    last_stop: str = ""  # the reason, if a rank's log ends in a stop
    stopped_at: float = 0.0  # when that log was last written

    def add(self, row: Json) -> None:
        code, action, detail = str(row["code"]), str(row["action"]), str(row["detail"])
        ids, step, split = list(map(str, row["ids"])), int(row["step"]), str(row.get("split") or "train")
        kind = self.kinds.get((code, action)) or self.kinds.setdefault((code, action), Kind(code, action))
        kind.ids |= dict.fromkeys(ids)
        kind.steps.add(step)
        kind.times, kind.last_detail = kind.times + 1, detail
        if len(kind.examples) < _EXAMPLES:
            kind.examples.setdefault(detail, step)
        if kind.leaves_out:
            self.left_out[split].update(ids)
        if row.get("batch"):
            self.by_batch[Path(row["batch"]).name] = {"step": step, "split": split}


def read_events(exp_dir: Path, damage: DamagedFiles) -> Events:
    events = Events()
    for path in sorted(exp_dir.glob("guard/events*.jsonl")):
        with damage.reading(path):
            stop = ""
            for row in appended_rows(path):
                events.add(row)
                stop = str(row["detail"]) if row["action"] == "stopped" else ""
            if stop:
                events.last_stop, events.stopped_at = stop, path.stat().st_mtime
    return events


@dataclass(frozen=True)
class Export:
    folder: Path
    record: ExportRecord
    headlines: list[str]
    why_stale: str

    @property
    def cautions(self) -> list[str]:
        if self.record.status == "failed":
            return [] if self.why_stale else [f"The last export failed. {self.record.problems[0]}"]
        return [f"The export is out of date. {self.why_stale}"] if self.why_stale else list(self.record.cautions())


def read_exports(exp_dir: Path, trained_until: float, damage: DamagedFiles) -> list[Export]:
    """The later one first."""
    exports = []
    for folder in (*failed_folders(exp_dir / USUAL_FOLDER), exp_dir / USUAL_FOLDER):
        if (folder / RECORD_FILE).exists():
            with damage.reading(folder / RECORD_FILE):
                record = ExportRecord.read(folder)
                with suppress(OSError, RecipeError):
                    in_full = ExportRecord.read(exp_dir, CHECK_FILE)
                    record = in_full if in_full.without_utterances() == record else record
                headlines = [comparison.headline for comparison in record.comparisons]
                exports.append(Export(folder, record, headlines, _why_stale(folder, record, trained_until)))
    return exports


def _why_stale(folder: Path, record: ExportRecord, trained_until: float) -> str:
    if (folder / RECORD_FILE).stat().st_mtime < trained_until:
        return _TRAINED_SINCE
    for name, described in record.files.items():
        if not (folder / name).exists() or file_digest(folder / name) != described["digest"]:
            return f"{name} has been changed or removed since it was compared."
    return ""


@dataclass
class Facts:
    data: DataDir
    experiment: Experiment
    failed_stage: str | None  # of run.sh, which alone knows
    corpus: Corpus | None
    word_counts: WordCounts | None
    is_finetuned: bool
    history: TrainingRecord
    events: Events
    last_epoch: int | None
    scores: list[Score]  # of the run's own model
    comparisons: list[MethodComparison]
    base_comparisons: list[MethodComparison]  # with the model that fine-tuning started from
    unfinished_decodings: list[str]
    ranking: Ranking | None
    exports: list[Export]
    has_other_tokenizer: bool
    damage: DamagedFiles

    @property
    def exp_dir(self) -> Path:
        return self.experiment.root

    @property
    def has_trained(self) -> bool:
        """Or has tried to."""
        history = self.history
        recorded = history.first_steps or history.has_ended or self.events.kinds
        return bool(recorded or self.last_epoch is not None or self.experiment.steps())

    @property
    def is_empty(self) -> bool:
        return not (self.corpus or self.has_trained or self.scores or self.unfinished_decodings or self.damage)

    @property
    def train_hours(self) -> float | None:
        train = self.corpus.splits.get("train") if self.corpus else None
        return train.remaining.seconds / 3600 if train else None

    @property
    def left_out_in_training(self) -> int:
        """Utterances that preparation had not already rejected."""
        return sum(len(ids - self.rejected_ids(split)) for split, ids in self.events.left_out.items())

    def rejected_ids(self, split: str) -> set[str]:
        """By preparation."""
        return self.corpus.splits[split].rejected_ids if self.corpus and split in self.corpus.splits else set()

    @property
    def ranking_is_stale(self) -> bool:
        limited_at = self.data.limits.stat().st_mtime if self.data.limits.exists() else 0
        return (self.exp_dir / RANKING_FILE).stat().st_mtime < max(self.history.trained_until, limited_at)

    @property
    def current_scores(self) -> list[Score]:
        return [score for score in self.scores if not score.why_stale]

    @property
    def stressed_scores(self) -> list[Score]:
        return [score for score in self.current_scores if score.stress]


def gather(data: DataDir, exp_dir: Path, failed_stage: str | None = None) -> Facts:
    damage, history, ranking, has_other_tokenizer = DamagedFiles(), TrainingRecord(), None, False
    experiment, events = Experiment(exp_dir), read_events(exp_dir, damage)
    corpus, results = read_corpus(data, events.left_out, damage), read_scores(exp_dir, data, damage)
    scores, bases = [each for each in results if not each.is_of_base], [each for each in results if each.is_of_base]
    word_counts, is_finetuned = None, bool(bases)
    if corpus and corpus.token_rates:  # which shows that train's cuts can be read
        word_counts = WordCounts.of_train(data)
    if scores and not bases:
        with damage.reading(exp_dir):
            is_finetuned = bool(experiment.provenance().base)
    with damage.reading(exp_dir / HISTORY_FILE):
        history = read_history(exp_dir)
    with damage.reading(exp_dir / RANKING_FILE):
        ranking = read_ranking(exp_dir)
    if data.bpe_model.exists() and (own := experiment.bpe_model).exists():
        with damage.reading(own):
            has_other_tokenizer = own.read_bytes() != data.bpe_model.read_bytes()
    for score in scores:
        if failed_stage in ("prepare", "train"):
            score.why_stale = "It is from an earlier run: this one stopped before decoding."
        elif score.written_at < history.trained_until:  # not by the checkpoints' times, which a copy would shuffle
            score.why_stale = _TRAINED_SINCE
    scores.sort(key=lambda score: bool(score.why_stale))
    return Facts(
        data,
        experiment,
        failed_stage,
        corpus,
        word_counts,
        is_finetuned,
        history,
        events,
        max(experiment.epochs(), default=None),
        scores,
        compare_methods(scores),
        compare_with_bases(bases, scores),
        unfinished_decodings(exp_dir),
        ranking,
        read_exports(exp_dir, history.trained_until, damage),
        has_other_tokenizer,
        damage,
    )
