"""The guards' state for a script's run. It lies beside the checkpoints, which stay as icefall wrote them."""

import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from recipe_guard.common.files import read_json, write_json
from recipe_guard.common.history import History
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.provenance import Provenance
from recipe_guard.guards.stop_rules import StopRules
from recipe_guard.plugin.train.mid_epoch import EpochPosition
from recipe_guard.plugin.trained.origin import named_tokenizer, record_origin

log = logging.getLogger(__name__)

# icefall's flags that say where and how long to run, but not what is trained.
_NOT_SHAPING = {
    *("start_epoch", "start_batch", "num_epochs", "world_size", "master_port", "num_workers", "save_every_n"),
    *(
        "keep_last_k",
        "exp_dir",
        "manifest_dir",
        "bpe_model",
        "lang_dir",
        "tensorboard",
        "inf_check",
        "print_diagnostics",
    ),
}


class RunState:
    def __init__(self, policy: Policy, script: Path) -> None:
        self._policy, self.script = policy, script
        self.params: dict[str, Any] = {}  # the script's own, which it keeps changing
        self.history: History | None = None  # on rank 0, once the rules exist
        self.provenance = Provenance()
        self.position = EpochPosition()
        self._cuts_before = 0  # where a run has no other record of its data
        self._has_saved = False

    def begin(self, args: Any) -> None:
        plain = {name: value for name, value in vars(args).items() if isinstance(value, str | int | float)}
        self.provenance.options = {name: value for name, value in plain.items() if name not in _NOT_SHAPING}

    @cached_property
    def rules(self) -> StopRules:
        """Made on first use: only then has the script joined its process group and loaded its checkpoint."""
        exp_dir, steps_done = self.exp_dir, self.params.get("batch_idx_train", 0)
        rules = StopRules(exp_dir, self._policy)
        if rules.ranks.rank == 0:
            self.history = History(exp_dir)
            self.history.started(steps_done + 1)
            if not steps_done and rules.events.folder.exists():
                _set_aside(rules.events.folder)
        rules.ranks.gather(None)  # no rank writes before that
        if (state := rules.events.folder / "state.json").exists():
            rules.totals.load_state_dict(stored := read_json(state))
            self._cuts_before = stored.get("train_cuts", 0)
        return rules

    @property
    def exp_dir(self) -> Path:
        return Path(self.params["exp_dir"])

    @property
    def tokenizer_path(self) -> Path | None:
        return path if (path := named_tokenizer(self.params)) and path.is_file() else None

    def save(self) -> None:
        if self.history:
            state = self.rules.totals.state_dict() | {"train_cuts": self.provenance.utterances}
            write_json(self.rules.events.folder / "state.json", state)
            self.provenance.save(self.exp_dir)
            if not self._has_saved:
                record_origin(self.exp_dir, self.script, self.params)
            self._has_saved = True

    def require_same_data(self) -> None:
        """A finished run trains nothing more, and must not pass for one on other data or with other flags."""
        if self.history and not self._has_saved:
            (Provenance.load(self.exp_dir) or Provenance(self._cuts_before)).require_same(self.provenance, self.exp_dir)


def _set_aside(folder: Path) -> None:
    earlier = folder.with_name(f"{folder.name}-{time.strftime('%Y-%m-%d-%H-%M-%S')}")
    log.info(f"Training starts anew, so the earlier run's {folder} is now {earlier}.")
    folder.rename(earlier)
