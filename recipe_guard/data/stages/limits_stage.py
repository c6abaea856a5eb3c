"""Stage 3: derive the limits, and enter what they reject in the ledger. The cuts stay as they are."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from recipe_guard.common.budget import Amount
from recipe_guard.common.console import plural, some
from recipe_guard.common.faults import Verdict
from recipe_guard.common.feasibility import usual_output_frames, wav2vec2_output_frames
from recipe_guard.common.files import write_json
from recipe_guard.common.limits import THRESHOLDS, Limits, flag_of
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir
from recipe_guard.data.ledger import excluded_ids, read_ledger
from recipe_guard.data.stages.stage import Stage, Tolerance
from recipe_guard.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def run_limits(
    data: DataDir,
    heads: Collection[str],
    is_wav2vec2: bool,
    requested: Mapping[str, float | None],
    tolerance: Tolerance,
) -> None:
    heads, output_frames = (("ctc",), wav2vec2_output_frames) if is_wav2vec2 else (heads, usual_output_frames)
    excluded, model = sorted(excluded_ids(data, tolerance.excluded)), ["wav2vec2"] if is_wav2vec2 else []
    stage = Stage(data, "limits", heads, sorted(requested.items()), excluded, *model)

    def work() -> None:
        stage.begin(data.limits)
        tokenizer = Tokenizer.load(data.prepared(data.bpe_model))
        tables = {split: CutTable.read(data.cuts(split)) for split in data.splits() if split in FILTERED_SPLITS}
        by_corpus = {
            corpus: Limits.derive(table.seconds, list(map(len, table.tokens(tokenizer))), requested, excluded)
            for corpus, table in tables["train"].by_corpus(data.corpora()).items()
        }
        limits = Limits.widest(by_corpus)
        costs: dict[str, Amount] = defaultdict(Amount)
        for split in data.splits():
            verdicts = _judge(tables[split], limits, tokenizer, heads, output_frames, costs) if split in tables else {}
            stage.record_verdicts(split, verdicts)
        if excluded:
            _warn_of_unmatched(data, tables, excluded)
        for code, name in THRESHOLDS.items():
            threshold = getattr(limits, name)
            log.info(f"{flag_of(name)} {threshold.value:g}: {threshold.derived}. Costs {costs[code]}.")
        log.info(f"Enough frames for the tokens, under {' and '.join(heads)}. Costs {costs['infeasible']}.")
        write_json(data.limits, {"heads": list(heads), **limits.to_json(costs)})
        stage.finish([data.limits])

    stage.run(work, tolerance)


def _judge(
    table: CutTable,
    limits: Limits,
    tokenizer: Tokenizer,
    heads: Collection[str],
    output_frames: Callable[[int], int],
    costs: dict[str, Amount],
) -> dict[str, Verdict]:
    verdicts = {}
    for row, tokens in enumerate(table.tokens(tokenizer)):
        name, seconds = table.ids[row], table.seconds[row]
        if verdict := limits.judge(name, seconds, output_frames(table.frames(row)), tokens, heads):
            verdicts[name] = verdict
            costs[verdict.code].add(seconds)
    return verdicts


def _warn_of_unmatched(data: DataDir, splits: Collection[str], excluded: Collection[str]) -> None:
    known = {row.id for split in splits for row in read_ledger(data.ledger(split))}
    if unmatched := [name for name in excluded if name not in known]:
        log.warning(
            f"--exclude lists {plural(len(unmatched), 'id')} that train and dev do not have: {some(unmatched)}. "
            "A test set is never filtered."
        )
