"""All that can be read of a run from its two folders, either of which may be absent, half written or damaged."""

import re
from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.files import numbered
from recipe_guard.common.history import HISTORY_FILE, Past, read_history
from recipe_guard.data.layout import DataDir
from recipe_guard.report.comparisons import MethodComparison, compare_methods
from recipe_guard.report.corpus import Corpus, read_corpus
from recipe_guard.report.damage import DamagedFiles
from recipe_guard.report.events import Events, read_events
from recipe_guard.report.exports import Export, read_exports
from recipe_guard.report.scores import Score, read_scores, unfinished_decodings
from recipe_guard.suspects.listing import RANKING_FILE, Ranking, read_ranking


@dataclass
class Facts:
    data: DataDir
    exp_dir: Path
    failed_stage: str | None  # of run.sh, which alone knows
    corpus: Corpus | None
    history: Past
    events: Events
    last_epoch: int | None
    scores: list[Score]
    comparisons: list[MethodComparison]
    unfinished_decodings: list[str]
    ranking: Ranking | None
    exports: list[Export]
    has_other_tokenizer: bool
    damage: DamagedFiles

    @property
    def has_trained(self) -> bool:
        """Or has tried to."""
        history = self.history
        recorded = history.first_steps or history.has_ended or self.events.kinds
        return bool(recorded or self.last_epoch is not None or any(self.exp_dir.glob("checkpoint-*.pt")))

    @property
    def is_empty(self) -> bool:
        return not (self.corpus or self.has_trained or self.scores or self.unfinished_decodings or self.damage)

    @property
    def left_out_in_training(self) -> int:
        """Utterances that preparation had not already rejected."""
        splits = self.corpus.splits if self.corpus else {}
        left_out = self.events.left_out.items()
        return sum(len(ids - splits[name].rejected_ids if name in splits else ids) for name, ids in left_out)

    @property
    def ranking_is_stale(self) -> bool:
        limited_at = self.data.limits.stat().st_mtime if self.data.limits.exists() else 0
        return (self.exp_dir / RANKING_FILE).stat().st_mtime < max(self.history.trained_until, limited_at)

    @property
    def current_scores(self) -> list[Score]:
        return [score for score in self.scores if not score.why_stale]


def gather(data: DataDir, exp_dir: Path, failed_stage: str | None = None) -> Facts:
    damage, history, ranking, has_other_tokenizer = DamagedFiles(), Past(), None, False
    events = read_events(exp_dir, damage)
    corpus, scores = read_corpus(data, events.left_out, damage), read_scores(exp_dir, data, damage)
    with damage.reading(exp_dir / HISTORY_FILE):
        history = read_history(exp_dir)
    with damage.reading(exp_dir / RANKING_FILE):
        ranking = read_ranking(exp_dir)
    if data.bpe_model.exists() and (own := exp_dir / "bpe.model").exists():
        with damage.reading(own):
            has_other_tokenizer = own.read_bytes() != data.bpe_model.read_bytes()
    for score in scores:
        score.why_stale = _why_stale(score, history, failed_stage)
    return Facts(
        data,
        exp_dir,
        failed_stage,
        corpus,
        history,
        events,
        max(numbered(exp_dir, "epoch"), default=None),
        scores,
        compare_methods(scores),
        unfinished_decodings(exp_dir),
        ranking,
        read_exports(exp_dir, history.trained_until, damage),
        has_other_tokenizer,
        damage,
    )


def epoch_of(checkpoint_name: str) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"epoch-([0-9]+)\.pt", checkpoint_name)) else None


def _why_stale(score: Score, history: Past, failed_stage: str | None) -> str:
    if failed_stage in ("prepare", "train"):
        return "It is from an earlier run: this one stopped before decoding."
    # Not by the checkpoints' times, which a copy of the folder would shuffle.
    if score.written_at < history.trained_until:
        return "The model has been trained further, or afresh, since it was written."
    return score.why_stale
