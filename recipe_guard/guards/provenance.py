"""What a run was trained on and with, so that a finished one cannot pass for a run on something else."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, read_json, write_json
from recipe_guard.common.options import flag_of

_FILE = "made_from.json"


@dataclass
class Provenance:
    utterances: int = 0
    fingerprint: int | None = None  # of their ids, lengths and transcripts, in any order. None if it is not known
    options: Json = field(default_factory=dict)  # those that shape the weights. None stands for auto
    longest_seconds: float = 0.0  # of an utterance. 0 if it is not known
    audio: int = 0  # a fingerprint of their features. 0 if it is not known

    def add(self, cut_id: str, seconds: float, text: str | None, audio_hash: str = "") -> None:
        audio = _hashed(f"{cut_id}\t{audio_hash}") if audio_hash else 0
        self.merge(Provenance(1, _hashed(f"{cut_id}\t{seconds:.3f}\t{text}"), {}, seconds, audio))

    def merge(self, other: "Provenance") -> None:
        self.utterances += other.utterances
        self.fingerprint = ((self.fingerprint or 0) + (other.fingerprint or 0)) % 2**48
        self.audio = (self.audio + other.audio) % 2**48
        self.longest_seconds = max(self.longest_seconds, other.longest_seconds)

    def save(self, exp_dir: Path) -> None:
        """With each checkpoint."""
        write_json(exp_dir / _FILE, asdict(self))

    @classmethod
    def load(cls, exp_dir: Path) -> "Provenance | None":
        if not (exp_dir / _FILE).exists():
            return None
        stored = read_json(exp_dir / _FILE)
        return cls(
            stored.get("utterances", 0),
            stored.get("fingerprint"),
            stored.get("options", {}),
            stored.get("longest_seconds", 0.0),
            stored.get("audio", 0),
        )

    def changed_options(self, now: Json) -> list[str]:
        return [
            f"with {flag_of(name)} {'auto' if before is None else before}, not {now[name]}"
            for name, before in self.options.items()
            if now.get(name) not in (None, before)
        ]

    def require_same(self, now: "Provenance", exp_dir: Path) -> None:
        """For a run that has nothing left to train."""
        changes = self.changed_options(now.options)
        if self.utterances not in (0, now.utterances):
            changes.insert(0, f"on {self.utterances:,} utterances, and the data now has {now.utterances:,}")
        elif self.fingerprint not in (None, now.fingerprint):
            changes.insert(0, "on other transcripts or recordings than the data now has")
        elif now.audio and self.audio not in (0, now.audio):
            changes.insert(0, "on other audio or features than the data now has")
        if changes:
            raise RecipeError(
                f"{exp_dir} has finished training {'; '.join(changes)}. To train as now asked, use a new --exp-dir "
                "or raise --num-epochs. To decode the model as it is, pass --stage 2."
            )


def require_no_more_epochs(exp_dir: Path, trained: int, asked: int | None) -> None:
    """Decoding would take the last epoch for the result of a shorter run."""
    if asked and trained > asked:
        raise RecipeError(
            f"{exp_dir} has trained {trained} epochs, which is more than --num-epochs {asked}. Leave that flag out, "
            f"or to decode the earlier model pass --stage 2 --epoch {asked}."
        )


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=6).digest())
