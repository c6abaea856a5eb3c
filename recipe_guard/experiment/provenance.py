"""The one record of what an experiment's weights were made from, so that no old result passes for a new one."""

import hashlib
import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from recipe_guard.common.files import Json, digest
from recipe_guard.common.options import flag_of


@dataclass
class Provenance:
    """What an older folder does not tell is 0, None or absent here, and is not compared."""

    utterances: int = 0
    fingerprint: int | None = None  # of their ids, lengths and transcripts, in any order
    audio: int = 0  # a fingerprint of their features
    longest_seconds: float = 0.0
    options: Json = field(default_factory=dict)  # as given, but for the harmless ones. None stands for auto
    chosen: Json = field(default_factory=dict)  # what auto came to
    files: Json = field(default_factory=dict)  # a fingerprint of dev, and of each file that an option names
    base: Json | None = None  # the model that was fine-tuned: `from`, a fingerprint of its `weights`, `new_tokenizer`
    changes: list[Json] = field(default_factory=list)  # for each resumption with other options or data
    data_dir: str | None = None  # from the experiment's folder. It is never compared

    def add(self, cut_id: str, seconds: float, text: str | None, audio_hash: str = "") -> None:
        audio = _hashed(f"{cut_id}\t{audio_hash}") if audio_hash else 0
        self.merge(Provenance(1, _hashed(f"{cut_id}\t{seconds:.3f}\t{text}"), audio, seconds))

    def merge(self, other: "Provenance") -> None:
        self.utterances += other.utterances
        self.fingerprint = ((self.fingerprint or 0) + (other.fingerprint or 0)) % 2**48
        self.audio = (self.audio + other.audio) % 2**48
        self.longest_seconds = max(self.longest_seconds, other.longest_seconds)

    def cuts_digest(self) -> str:
        return digest(self.utterances, self.fingerprint, self.audio)

    def differences(self, now: "Provenance") -> list[str]:
        """Each completes "It was trained ..."."""
        found = []
        if self.utterances not in (0, now.utterances):
            found.append(f"on {self.utterances:,} utterances, and the data now has {now.utterances:,}")
        elif self.fingerprint not in (None, now.fingerprint):
            found.append("on other transcripts or recordings than the data now has")
        elif now.audio and self.audio not in (0, now.audio):
            found.append("on other audio or features than the data now has")
        if self.base and self.base.get("is_named", True) and not now.base:
            found.append(f"from {self.base.get('hub_id', self.base['from'])}, and now there is no --finetune-from")
        found += [f"with another {flag_of(name)}" for name, each in self.files.items() if now.files.get(name) != each]
        return found + self.other_options(now.options)

    def other_options(self, now: Json) -> list[str]:
        """To spell out what auto came to is no change."""
        found = []
        for name, value in now.items():
            before = self.options.get(name, value)
            if value is not None and self.options.get(name) is None:
                before = self.chosen.get(name, before)
            if before != value:
                found.append(f"with {flag_of(name)} {_shown(before)}, not {_shown(value)}")
        return found

    def started_from(self, base: Json) -> bool:
        before = self.base or {}
        return all(
            before.get(key) == base[key] for key in ("weights" if "weights" in before else "from", "new_tokenizer")
        )


def counted_options(options: Any) -> Json:
    """The fields of an options class that are not declared harmless, named as their flags are."""
    counted: Json = {}
    for each in (each for each in fields(options) if not each.metadata.get("harmless")):
        if is_dataclass(value := getattr(options, each.name)):
            counted |= counted_options(value)
        else:
            name = each.metadata["click"].get("flag", each.name)
            counted[name.removeprefix("--").replace("-", "_")] = recorded(value)
    return counted


def recorded(value: Any) -> Any:
    """As it comes back from JSON."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value).encode(errors="backslashreplace").decode()


def _shown(value: Any) -> str:
    return "auto" if value is None else str(value).lower() if isinstance(value, bool) else str(value) or "none"


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=6).digest())
