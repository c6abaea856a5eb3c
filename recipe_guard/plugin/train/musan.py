"""Training on own data without MUSAN, the noise corpus that recipes expect beside their manifests."""

import logging
from pathlib import Path
from typing import Any

import lhotse

from recipe_guard.plugin.script.patching import Script

log = logging.getLogger(__name__)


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
