"""The records of a guarded training run, which lie beside the script's checkpoints."""

import logging
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from recipe_guard.common.budget import Amount
from recipe_guard.common.errors import TrainingStopped
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import read_json, write_json
from recipe_guard.common.history import History
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.record import Record
from recipe_guard.runtime.ranks import Ranks

log = logging.getLogger(__name__)


class Books:
    """Opened on first use: only then has the script joined its process group and loaded its checkpoint."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.params: dict[str, Any] = {}  # the script's own, which it keeps changing
        self.history: History | None = None  # on rank 0
        self.train_cuts = 0  # that the script's sampler is given
        self.trained_on: int | None = None  # the same, at the last checkpoint

    @property
    def is_open(self) -> bool:
        return "record" in vars(self)

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks()

    @cached_property
    def record(self) -> Record:
        exp_dir, steps_done = Path(self.params["exp_dir"]), self.params.get("batch_idx_train", 0)
        record = Record(exp_dir / "guard", self.ranks.rank, int(self.policy.max_saved_mb * 1e6))
        if self.ranks.rank == 0:
            self.history = History(exp_dir)
            self.history.started(steps_done + 1)
            if not steps_done and record.folder.exists():
                _set_aside(record.folder)
        self.ranks.gather(None)  # no rank writes before that
        if (state := record.folder / "state.json").exists():
            record.load_state_dict(stored := read_json(state))
            self.trained_on = stored.get("train_cuts")
        return record

    def leave_out(self, split: str, total: Amount, faults: Sequence[Fault]) -> None:
        """Every rank gives the same faults. Stops the run if they break the budget."""
        has_news = self.record.expect(split, total, faults)
        if has_news and (reason := self.record.reason_to_stop(split, self.policy.max_rejected)):
            if self.ranks.rank == 0:
                self.record.event("budget", "stopped", reason)
            raise TrainingStopped(reason)
        if self.policy.on_bad_batch == "raise" and (fault := next((f for f in faults if not f.requested), None)):
            raise TrainingStopped(f"{fault} Stopping, as --on-bad-batch is raise.")

    def save(self) -> None:
        """icefall's checkpoints stay as they are, so what has been reported is kept apart from them."""
        if self.is_open and self.ranks.rank == 0:
            self.trained_on = self.train_cuts
            write_json(self.record.folder / "state.json", self.record.state_dict() | {"train_cuts": self.train_cuts})


def _set_aside(folder: Path) -> None:
    earlier = folder.with_name(f"{folder.name}-{time.strftime('%Y-%m-%d-%H-%M-%S')}")
    log.info(f"Training starts anew, so the earlier run's {folder} is now {earlier}.")
    folder.rename(earlier)
