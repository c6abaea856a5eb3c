"""Giving a decoding script the modified CTC topology where the standard one would be too large."""

import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from recipe_guard.decode.ctc_topology import choose_topology
from recipe_guard.plugin.script.patching import Arguments, Script

log = logging.getLogger(__name__)


def guard_topology(script: Script, params: Callable[[], Mapping[str, Any]]) -> bool:
    """Returns whether the script decodes through a topology and k2 can build one."""
    k2, is_modified = sys.modules.get("k2"), False
    if not hasattr(k2, "ctc_topo") or not script.get("one_best_decoding"):
        return False
    build = vars(k2)["ctc_topo"]

    def ctc_topo(max_token: int, modified: bool = False, device: Any = None) -> Any:
        nonlocal is_modified
        # Other methods compose the topology with a lexicon, or draw n-best lists from its output labels.
        if "ctc-decoding" not in (params().get("decoding_method"), params().get("method")):
            return build(max_token, modified=modified, device=device)
        is_large, why = choose_topology("auto", max_token + 1)
        if is_large and not modified:
            log.info(f"CTC topology: {why}.")
        is_modified = modified or is_large
        return build(max_token, modified=is_modified, device=device)

    def best_paths(one_best_decoding: Callable[..., Any], arguments: Arguments) -> Any:
        paths = one_best_decoding(**arguments)
        if is_modified:
            for each in paths.values() if isinstance(paths, dict) else [paths]:
                _spell_held_tokens_once(each)
        return paths

    vars(k2)["ctc_topo"] = ctc_topo
    return script.around("one_best_decoding", best_paths)


def _spell_held_tokens_once(paths: Any) -> None:
    """Two frames of `a` also spell `a a` in the modified topology, at the same score. So go by the frames' labels."""
    labels = paths.labels.contiguous()  # each path ends in -1
    is_held = (labels == labels.roll(1)) & (labels > 0)
    paths.aux_labels = torch.where(is_held, torch.zeros_like(labels), labels)
