"""What `auto` chose for a run of an icefall recipe. It is kept, so that a resumed run carries on as it began."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.plugin.schedule import Workload
from recipe_guard.plugin.script.flags import Flags, value_in
from recipe_guard.plugin.zipformer_shapes import SHAPING, SIZES

log = logging.getLogger(__name__)

_FILE = "plan.json"


@dataclass
class Plan:
    size: str | None = None
    script_flags: Flags = field(default_factory=dict)
    exec_flags: Flags = field(default_factory=dict)

    @classmethod
    def of_size(cls, size: str | None, work: Workload, defaults: Flags, flags: Sequence[str]) -> "Plan":
        """A user who shapes the model by the recipe's own flags gets its defaults for the rest."""
        is_zipformer, given = defaults.keys() >= SHAPING, {flag: value_in(flags, flag) for flag in SHAPING}
        if not is_zipformer or (
            any(given.values()) and not (size and _has_as_many_stacks(given, defaults | SIZES[size]))
        ):
            if size:
                log.warning(f"--size {size} does not apply: the model is shaped by the recipe's own flags, after --.")
            return cls()
        return cls(size or work.size, dict(SIZES[size or work.size]))

    @classmethod
    def resumed(cls, exp_dir: Path, size: str | None) -> "Plan":
        """A run that began under `exec`, or an earlier release, has the recipe's own settings."""
        if not (exp_dir / _FILE).exists():
            return cls()
        stored = read_json(exp_dir / _FILE)
        if size and stored["size"] not in (None, size):
            raise UsageError(f"{exp_dir} was not begun with --size {size}. Use a new --exp-dir, or leave that out.")
        return cls(stored["size"], stored["script_flags"], stored["exec_flags"])

    def save(self, exp_dir: Path) -> None:
        write_json(exp_dir / _FILE, asdict(self))

    def announce(self, work: Workload, given: Sequence[str]) -> None:
        chosen = {
            flag: each for flag, each in (self.exec_flags | self.script_flags).items() if not value_in(given, flag)
        }
        if self.size:
            chosen = {"--size": self.size} | {flag: each for flag, each in chosen.items() if flag not in SHAPING}
        settings = " ".join(f"{flag} {each}" for flag, each in chosen.items()) or "the recipe's own settings"
        log.info(f"For {work.hours:.2f} h on {work.world_size} x {work.device_type}: {settings}.")


def _has_as_many_stacks(given: Mapping[str, str | None], others: Flags) -> bool:
    return all(value.count(",") in (0, str(others[flag]).count(",")) for flag, value in given.items() if value)
