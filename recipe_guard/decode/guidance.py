"""What guides a beam search beside the acoustic model: a language model, hotwords, or both."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import Json, read_json, read_jsonl, write_lines
from recipe_guard.data.cut_table import text_of
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import printable
from recipe_guard.data.text.model_text import suitable_normalization, trained_normalization
from recipe_guard.decode.automaton import Automaton, Fusion
from recipe_guard.decode.hotwords import Hotwords
from recipe_guard.decode.lm.language_model import LanguageModel
from recipe_guard.decode.lm.weights import USUAL_WEIGHTS, Weights
from recipe_guard.decode.options import TRAINING_TEXT, GuidanceOptions
from recipe_guard.decode.speller import Speller
from recipe_guard.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass
class Guidance:
    options: GuidanceOptions = field(default_factory=GuidanceOptions)
    lm: LanguageModel | None = None
    hotwords: Hotwords | None = None
    _weights: dict[str, tuple[Weights, str | None]] = field(default_factory=dict)  # by search, with the set tuned on
    _on_device: dict[tuple[int, torch.device], Automaton] = field(default_factory=dict)

    @classmethod
    def load(
        cls, options: GuidanceOptions, tokenizer: Tokenizer, exp_dir: Path, data: DataDir | None = None
    ) -> "Guidance":
        """`data` is what the model was trained on, if that is at hand."""
        if not options.is_wanted:
            return cls()
        case = trained_normalization(exp_dir, tokenizer.pieces) or suitable_normalization(tokenizer.pieces)
        guidance, speller = cls(options), Speller(tokenizer, case)
        if options.hotwords:
            guidance.hotwords = Hotwords.load(options.hotwords, speller, options.context_score)
        if options.lm:
            source = _training_text(exp_dir, data) if options.lm == TRAINING_TEXT else Path(options.lm)
            guidance.lm = LanguageModel.load(source, options.lm_order, speller, exp_dir)
        return guidance

    @property
    def suffix(self) -> str:
        """Of the results' folder."""
        return "-lm" * bool(self.lm) + "-hotwords" * bool(self.hotwords)

    def fusions(self, method: str, device: torch.device) -> list[Fusion]:
        of_lm = [self.lm_fusion(self.weights(method), device)] if self.lm else []
        return of_lm + ([Fusion(self._moved(self.hotwords.automaton, device))] if self.hotwords else [])

    def lm_fusion(self, weights: Weights, device: torch.device) -> Fusion:
        assert self.lm
        return Fusion(self._moved(self.lm.graph, device), *weights)

    def weights(self, method: str) -> Weights:
        """Those given, else those last tuned for this search, else the usual ones."""
        if method not in self._weights:
            self._weights[method] = self._recall_weights(method)
        return self._weights[method][0]

    def set_weights(self, method: str, weights: Weights, tuned_on: str) -> None:
        self._weights[method] = weights, tuned_on

    def tuning_file(self, method: str) -> Path:
        assert self.lm
        return self.lm.folder / f"{method}.json"

    def describe(self, method: str) -> Json:
        """All that a search's result depends on, for score.json."""
        described: Json = {}
        if self.lm:
            described["lm"] = {"source": printable(str(self.options.lm)), "graph": self.lm.folder.name}
            described["lm"] |= self.weights(method)._asdict() | {"tuned_on": self._weights[method][1]}
        if self.hotwords:
            described |= {"hotword_scores": self.hotwords.scores, "hotwords_left_out": self.hotwords.unspellable}
        return described

    def _recall_weights(self, method: str) -> tuple[Weights, str | None]:
        given = {name: value for name in Weights._fields if (value := getattr(self.options, name)) is not None}
        if len(given) == len(Weights._fields):
            return Weights(**given), None
        with suppress(OSError, RecipeError, KeyError):
            record = read_json(self.tuning_file(method))
            weights = Weights(*(record[name] for name in Weights._fields))._replace(**given)
            log.info(f"{method}: {as_flags(weights)}, after the tuning in {self.tuning_file(method)}.")
            return weights, record["tuned_on"]
        weights = USUAL_WEIGHTS._replace(**given)
        log.warning(
            f"The language model has not been tuned for {method}, and gets {as_flags(weights)}. To tune it, give the "
            "same --lm to `recipe-guard decode` with a dev set, or to `recipe-guard evaluate --dev`."
        )
        return weights, None

    def _moved(self, automaton: Automaton, device: torch.device) -> Automaton:
        if (key := (id(automaton), device)) not in self._on_device:
            self._on_device[key] = automaton.to(device)
        return self._on_device[key]


def as_flags(weights: Weights) -> str:
    return f"--ngram-lm-scale {weights.ngram_lm_scale:g} --word-bonus {weights.word_bonus:g}"


def _training_text(exp_dir: Path, data: DataDir | None) -> Path:
    """A copy stays with the model, which may be used where its data is not."""
    path = exp_dir / "lm" / "train.txt"
    if data:
        write_lines(path, _transcripts(data))
    elif not path.exists():
        raise UsageError(
            f"--lm train needs the training transcripts, and {exp_dir} has no copy of them yet. Run `recipe-guard "
            "decode --lm train` once with the model's --data-dir, or give --lm a text file."
        )
    return path


def _transcripts(data: DataDir) -> Iterator[str]:
    return (" ".join((text_of(cut) or "").split()) for cut in read_jsonl(data.prepared(data.cuts("train"))))
