"""Training without MUSAN, the noise corpus that recipes expect beside their manifests, or with a damaged one."""

import logging
from pathlib import Path
from typing import Any

import lhotse

from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import RecipeError
from recipe_guard.guards.event_log import EventLog
from recipe_guard.plugin.script.patching import Script

log = logging.getLogger(__name__)

_FEWEST_FAILURES_THAT_STOP = 20


def do_without_musan(script: Script, args: Any) -> None:
    manifest = Path(getattr(args, "manifest_dir", ""), "musan_cuts.jsonl.gz")
    if manifest.exists() or not hasattr(args, "enable_musan"):
        return
    if args.enable_musan:
        log.info(f"MUSAN is off, because there is no {manifest}.")
    args.enable_musan = False

    def load_manifest(path: str | Path, *rest: Any) -> Any:
        """Many data modules read MUSAN before they look at the flag."""
        return lhotse.CutSet() if Path(path) == manifest else lhotse.load_manifest(path, *rest)

    script.replace(lhotse.load_manifest, load_manifest)


class NoiseFailures:
    """Counts the batches that went without noise because some of it did not load."""

    def __init__(self) -> None:
        self._batches = self._failures = 0

    def note(self, batch: Batch, events: EventLog) -> None:
        self._batches += 1
        if reason := batch.get("noise_failure"):
            self._failures += 1
            detail = f"The noise for a batch cannot be loaded ({reason})."
            events.write("unreadable_noise", "retried", f"{detail} The batch goes without noise.")
            if self._failures >= max(_FEWEST_FAILURES_THAT_STOP, self._batches / 2):
                raise RecipeError(f"{detail} So it is with most batches. Fix MUSAN, or pass --enable-musan 0.")
