"""What guides a beam search beside the acoustic model: a language model, hotwords, or both."""

import importlib
import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from recipe_guard.common.console import plural
from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import Json, file_digest, read_jsonl, write_bytes
from recipe_guard.data.cut_table import text_of
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import printable
from recipe_guard.data.overlap import shared_audio
from recipe_guard.data.text.alphabet import suitable_normalization, trained_normalization
from recipe_guard.decode.automaton import Fusion
from recipe_guard.decode.hotwords import Hotwords
from recipe_guard.decode.lm.language_model import LanguageModel
from recipe_guard.decode.options import TRAINING_TEXT, USUAL_WEIGHTS, GuidanceOptions, Weights
from recipe_guard.decode.speller import Speller
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.published import folder_of, results_folder
from recipe_guard.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

EXPORTED_TUNINGS = "lm_weights.json"  # in an export: those of its experiment, by graph and by search


@dataclass
class Guidance:
    options: GuidanceOptions = field(default_factory=GuidanceOptions)
    lm: LanguageModel | None = None
    hotwords: Hotwords | None = None
    tunings: dict[str, Json] = field(default_factory=dict)  # by search: the weights, and the set that chose them
    exported_tunings: dict[str, Json] = field(default_factory=dict)  # those that came with an export

    @classmethod
    def load(
        cls, options: GuidanceOptions, tokenizer: Tokenizer, exp_dir: Path, data: DataDir | None = None
    ) -> "Guidance":
        """`data` is what the model was trained on, if that is at hand."""
        if not options.is_wanted:
            return cls()
        importlib.import_module("recipe_guard.decode.guided_search")  # once, and not in each worker
        case = trained_normalization(folder_of(exp_dir), tokenizer.alphabet)
        case = case or suitable_normalization(tokenizer.alphabet)
        guidance, speller = cls(options), Speller(tokenizer, case)
        if options.hotwords:
            guidance.hotwords = Hotwords.load(options.hotwords, speller, options.context_score)
        if options.lm:
            exported = Experiment(folder_of(exp_dir)).read(EXPORTED_TUNINGS)
            source = _training_text(exp_dir, data) if options.lm == TRAINING_TEXT else Path(options.lm)
            guidance.lm = LanguageModel.load(source, options.lm_order, speller, results_folder(exp_dir))
            guidance.exported_tunings = exported.get(guidance.lm.folder.name, {})
        return guidance

    @property
    def suffix(self) -> str:
        """Of the results' folder."""
        return "-lm" * bool(self.lm) + "-hotwords" * bool(self.hotwords)

    def fusions(self, method: str) -> list[Fusion]:
        of_lm = [Fusion(self.lm.graph, *self.weights(method))] if self.lm else []
        return of_lm + ([self.hotwords.fusion] if self.hotwords else [])

    def weights(self, method: str) -> Weights:
        """Those given, else those last tuned for this search, else the usual ones."""
        if method not in self.tunings:
            self.tunings[method] = self._recall_tuning(method)
        return Weights.of(self.tunings[method])

    def describe(self, method: str) -> Json:
        """All that a search's result depends on, for score.json."""
        described: Json = {}
        if self.lm:
            described["lm"] = {"source": printable(str(self.options.lm)), "graph": self.lm.folder.name}
            described["lm"] |= self.weights(method)._asdict() | {"tuned_on": self.tunings[method].get("tuned_on")}
        if self.hotwords:
            described |= {"hotword_scores": self.hotwords.scores, "hotwords_left_out": self.hotwords.unspellable}
        return described

    def examine(self, method: str, data: DataDir, split: str, references: Collection[str]) -> tuple[Json, list[str]]:
        """For a score: what the language model lacks of a set, and how the set leaked into it or into its weights."""
        assert self.lm
        found, leaks = self.lm.examine(references)
        log.info(f"{split}: the language model lacks {plural(found['oov_words'], 'word')} ({found['oov']:.2f}%).")
        if tuned_on := self.tunings[method].get("tuned_on"):
            tuned_in = Path(self.tunings[method].get("data_dir", data.root))
            if (tuned_in.resolve(), tuned_on) == (data.root.resolve(), split):
                leaks.append("the language model's weights were tuned on it")
            elif shared := shared_audio(data, split, DataDir(tuned_in), tuned_on):
                leaks.append(f"the language model's weights were tuned on {len(shared):,} of its utterances")
        return found, leaks

    def _recall_tuning(self, method: str) -> Json:
        assert self.lm
        if not self.options.needs_tuning:
            return self.options.given_weights
        own = self.lm.last_tuning(method)
        tuning = USUAL_WEIGHTS._asdict() | (own or self.exported_tunings.get(method, {})) | self.options.given_weights
        weights = Weights.of(tuning)
        if "tuned_on" in tuning:
            log.info(
                f"{method}: {weights}, after the tuning in {self.lm.tuning_file(method) if own else EXPORTED_TUNINGS}."
            )
        else:
            log.warning(
                f"The language model has not been tuned for {method}, and gets {weights}. To tune it, give the "
                "same --lm to `recipe-guard decode` with a dev set, or to `recipe-guard evaluate --dev`."
            )
        return tuning


def _training_text(exp_dir: Path, data: DataDir | None) -> Path:
    """A copy stays with the model, which may be used where its data is not."""
    path = results_folder(exp_dir) / "lm" / "train.txt"
    if data:
        cuts = read_jsonl(data.prepared(data.cuts("train")))
        text = "".join(" ".join((text_of(cut) or "").split()) + "\n" for cut in cuts).encode()
        if path.exists() and (earlier := path.read_bytes()) != text:  # every rank does this, so no lock will do
            write_bytes(path.with_name(f"train-{file_digest(path)}.txt"), earlier)
        write_bytes(path, text)
    elif not path.exists() and Experiment(folder_of(exp_dir)).is_export():
        raise UsageError(
            f"--lm train needs the training transcripts, and {exp_dir} is an export, which holds none. Give --lm a "
            "text file. lm/train.txt of its experiment gets the weights that were tuned there."
        )
    elif not path.exists():
        raise UsageError(
            f"--lm train needs the training transcripts, and {exp_dir} has no copy of them yet. Run `recipe-guard "
            "decode --lm train` once with the model's --data-dir, or give --lm a text file."
        )
    return path
