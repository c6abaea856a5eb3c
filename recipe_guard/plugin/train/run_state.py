"""The guards' state for a script's run. It lies beside the checkpoints, which stay as icefall wrote them."""

import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.common.history import History
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.stop_rules import StopRules

log = logging.getLogger(__name__)


class RunState:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.params: dict[str, Any] = {}  # the script's own, which it keeps changing
        self.history: History | None = None  # on rank 0, once the rules exist
        self.train_cuts = 0  # that the script's sampler is given
        self._trained_on: int | None = None  # the same, at the last checkpoint

    @cached_property
    def rules(self) -> StopRules:
        """Made on first use: only then has the script joined its process group and loaded its checkpoint."""
        exp_dir, steps_done = Path(self.params["exp_dir"]), self.params.get("batch_idx_train", 0)
        rules = StopRules(exp_dir, self._policy)
        if rules.ranks.rank == 0:
            self.history = History(exp_dir)
            self.history.started(steps_done + 1)
            if not steps_done and rules.events.folder.exists():
                _set_aside(rules.events.folder)
        rules.ranks.gather(None)  # no rank writes before that
        if (state := rules.events.folder / "state.json").exists():
            rules.totals.load_state_dict(stored := read_json(state))
            self._trained_on = stored.get("train_cuts")
        return rules

    def save(self) -> None:
        if self.history:
            self._trained_on = self.train_cuts
            state = self.rules.totals.state_dict() | {"train_cuts": self.train_cuts}
            write_json(self.rules.events.folder / "state.json", state)

    def require_same_data(self) -> None:
        """A finished run trains nothing more, and must not pass for one on the new data."""
        if self.history and self._trained_on not in (None, self.train_cuts):
            raise RecipeError(
                f"{self.params['exp_dir']} has finished training on {self._trained_on:,} utterances, and the data now "
                f"has {self.train_cuts:,}. To train on those, use a new --exp-dir or raise --num-epochs."
            )


def _set_aside(folder: Path) -> None:
    earlier = folder.with_name(f"{folder.name}-{time.strftime('%Y-%m-%d-%H-%M-%S')}")
    log.info(f"Training starts anew, so the earlier run's {folder} is now {earlier}.")
    folder.rename(earlier)
