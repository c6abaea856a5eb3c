"""What a user can ask of a model's starting point. Imports no torch."""

import os
from dataclasses import dataclass
from pathlib import Path

import click

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import numbered, read_json, write_json
from recipe_guard.common.options import EXISTING, option, switch

_RECORD = "finetune.json"


@dataclass(frozen=True)
class Finetuning:
    finetune_from: Path | None = option(
        None, EXISTING, "Start from the weights of this experiment or checkpoint.", metavar="EXP|CHECKPOINT"
    )
    new_tokenizer: bool = switch(False, "Keep only its encoder, under a tokenizer and heads made for the new data.")

    def __post_init__(self) -> None:
        if self.new_tokenizer and not self.finetune_from:
            raise click.UsageError("--new-tokenizer true needs --finetune-from.")

    def __bool__(self) -> bool:
        return self.finetune_from is not None

    @property
    def checkpoint(self) -> Path:
        """The file that was named, or the experiment's last."""
        assert self.finetune_from
        if self.finetune_from.is_file():
            return self.finetune_from
        if not (epochs := numbered(self.finetune_from, "epoch")):
            raise UsageError(f"{self.finetune_from} has no epoch-N.pt. Name a checkpoint with --finetune-from.")
        return epochs[max(epochs)]

    @property
    def bpe_model(self) -> Path:
        """Where an experiment keeps its tokenizer. A downloaded checkpoint may have none there."""
        return self.checkpoint.with_name("bpe.model")

    @property
    def other_tokenizer_remedy(self) -> str:
        return "Prepare the data with the same --finetune-from, or keep only the encoder with --new-tokenizer true."

    def record(self, exp_dir: Path) -> None:
        """When training begins."""
        if self.finetune_from:
            write_json(exp_dir / _RECORD, self._described(exp_dir))
        else:
            (exp_dir / _RECORD).unlink(missing_ok=True)

    def require_recorded(self, exp_dir: Path) -> None:
        """When training resumes, and so takes no weights from elsewhere."""
        recorded = read_json(exp_dir / _RECORD) if (exp_dir / _RECORD).exists() else {}
        if self.finetune_from and not self._described(exp_dir).items() <= recorded.items():
            raise UsageError(
                f"{exp_dir} already holds a run, which did not start from {self.finetune_from} as is now asked. "
                "Use a new --exp-dir."
            )

    def _described(self, exp_dir: Path) -> dict[str, object]:
        """By a relative path, so that a project may be moved."""
        assert self.finetune_from
        return {"from": os.path.relpath(self.finetune_from, exp_dir), "new_tokenizer": self.new_tokenizer}
