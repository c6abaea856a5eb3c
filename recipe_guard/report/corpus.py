"""What preparation made of the corpus. Files are streamed, and only numbers are kept for each utterance."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from recipe_guard.common.budget import Amount
from recipe_guard.common.corpora import label_of, shares_of
from recipe_guard.common.files import read_json, read_jsonl
from recipe_guard.common.limits import THRESHOLDS, Limits, Threshold, flag_of
from recipe_guard.data.cut_table import text_of
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir
from recipe_guard.data.ledger import Row, Tally, read_ledger
from recipe_guard.data.stages.stage import STAGES
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.report import DamagedFiles

_EXAMPLES = 10


@dataclass
class Spread:
    """A positive quantity, over the training utterances."""

    kept: "array[float]" = field(default_factory=lambda: array("f"))
    rejected: "array[float]" = field(default_factory=lambda: array("f"))

    def add(self, value: float, is_rejected: bool) -> None:
        if 0 < value < 1e9:
            (self.rejected if is_rejected else self.kept).append(value)

    def __len__(self) -> int:
        return len(self.kept) + len(self.rejected)


@dataclass(frozen=True)
class Cause:
    split: str
    label: str  # with the corpus
    stage: str
    status: str
    code: str
    amount: Amount
    examples: list[Row]


class SplitSummary:
    def __init__(
        self, name: str, rows: Iterable[Row], left_out: Collection[str], excluded: Collection[str], corpus: str = ""
    ) -> None:
        """`left_out` holds the ids that the training guards named, and `excluded` those of --exclude."""
        self.label = label_of(name, corpus)
        self.name, self.tally, self.durations = name, Tally(name), Spread()
        self.rejected_ids: set[str] = set()
        self.lost_at: dict[str, Amount] = defaultdict(Amount)  # by stage, "training" being one
        self.causes: dict[tuple[str, str, str], Cause] = {}
        self.corpora: dict[str, SplitSummary] = {}  # of a train that has several
        for row in rows:
            row.requested |= row.status == "rejected" and row.id in excluded
            self._add(row, row.id in left_out)
            if row.corpus:
                if row.corpus not in self.corpora:
                    self.corpora[row.corpus] = SplitSummary(name, (), (), (), row.corpus)
                self.corpora[row.corpus]._add(row, row.id in left_out)

    def _add(self, row: Row, is_left_out: bool) -> None:
        self.tally.add(row)
        self.durations.add(row.seconds, row.status == "rejected")
        if row.status == "rejected":
            self.rejected_ids.add(row.id)
            self.lost_at[row.stage].add(row.seconds)
        elif is_left_out:
            self.lost_at["training"].add(row.seconds)
        if row.status != "kept":
            if (key := (row.stage, row.status, row.code)) not in self.causes:
                self.causes[key] = Cause(self.name, self.label, *key, self.tally.by_cause[key], [])
            if len(examples := self.causes[key].examples) < _EXAMPLES:
                examples.append(row)

    @property
    def losses(self) -> list[tuple[str, Amount]]:
        """In the order of the stages."""
        return [
            (stage, self.lost_at[stage]) for stage in dict.fromkeys([*STAGES, *self.lost_at]) if stage in self.lost_at
        ]

    @property
    def remaining(self) -> Amount:
        total, losses = self.tally.total, self.lost_at.values()
        seconds = max(total.seconds - sum(loss.seconds for loss in losses), 0.0)
        return Amount(total.utterances - sum(loss.utterances for loss in losses), seconds)


@dataclass
class Corpus:
    splits: dict[str, SplitSummary] = field(default_factory=dict)
    unfinished_stage: str | None = None
    limits: Limits | None = None
    limit_costs: list[tuple[str, Threshold, Amount]] = field(default_factory=list)  # each with its flag
    token_rates: Spread = field(default_factory=Spread)
    shares: dict[str, float] = field(default_factory=dict)  # that --train-weight gives to the corpora of train

    @property
    def parts(self) -> list[tuple[SplitSummary, float | None]]:
        """Each split, or each of its corpora, with its share of what training draws."""
        return [
            (part, self.shares.get(name))
            for split in self.splits.values()
            for name, part in (split.corpora or {"": split}).items()
        ]

    @property
    def causes(self) -> list[Cause]:
        """Rejections before repairs, and the commonest first."""
        causes = (cause for part, _ in self.parts for cause in part.causes.values())
        return sorted(causes, key=lambda cause: (cause.status != "rejected", -cause.amount.utterances))


def read_corpus(data: DataDir, left_out: Mapping[str, Collection[str]], damage: DamagedFiles) -> Corpus | None:
    """None if nothing has been imported."""
    if not data.splits_file.exists():
        return None
    outputs = {"fbank": data.cuts("train"), "bpe": data.bpe_model, "limits": data.limits}
    corpus = Corpus(unfinished_stage=next((stage for stage, path in outputs.items() if not path.exists()), None))
    if data.limits.exists():
        with damage.reading(data.limits):
            corpus.limits, stored = Limits.load(data.limits), read_json(data.limits)
            for name in THRESHOLDS.values():
                cost = Amount(int(stored[name]["utterances"]), 3600.0 * stored[name]["hours"])
                corpus.limit_costs.append((flag_of(name), getattr(corpus.limits, name), cost))
    with damage.reading(data.splits_file):
        corpus.shares = shares_of(data.corpora())
        for name in data.splits():
            excluded = corpus.limits.excluded if corpus.limits and name in FILTERED_SPLITS else ()
            with damage.reading(data.ledger(name)):
                corpus.splits[name] = SplitSummary(
                    name, read_ledger(data.ledger(name)), left_out.get(name, ()), excluded
                )
    if "train" in corpus.splits and corpus.unfinished_stage not in ("fbank", "bpe"):
        with damage.reading(data.cuts("train")):
            corpus.token_rates = _token_rates(data, corpus.splits["train"].rejected_ids)
    return corpus


def _token_rates(data: DataDir, rejected_ids: Collection[str]) -> Spread:
    tokenizer, rates = Tokenizer.load(data.bpe_model), Spread()
    for cut in read_jsonl(data.cuts("train")):
        if (text := text_of(cut)) and cut["duration"] > 0:
            (tokens,) = tokenizer.encode([text])
            rates.add(len(tokens) / cut["duration"], cut["id"] in rejected_ids)
    return rates
