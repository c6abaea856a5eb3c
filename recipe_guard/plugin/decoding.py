"""Attaching the guards to a decoding script, and checking its results off against its test sets."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from recipe_guard.console import plural, some
from recipe_guard.decode import scoring
from recipe_guard.decode.result_files import write_results
from recipe_guard.errors import RecipeError
from recipe_guard.files import Json
from recipe_guard.plugin import manifests
from recipe_guard.plugin.checklist import Checklist
from recipe_guard.plugin.decode_batches import DecodeBatches
from recipe_guard.plugin.held_out import HeldOut, HeldOutSets
from recipe_guard.plugin.loaders import guard_dataset, intercept_loaders, refuse_concatenation
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.recipe_model import measure_subsampling
from recipe_guard.plugin.script import Arguments, Script
from recipe_guard.plugin.topology import guard_topology

log = logging.getLogger(__name__)

_SHORTEST_IF_UNKNOWN = 16  # frames: enough for 8x subsampling
_FAILURES_SHOWN = 10

Texts = dict[str, str]  # by id
Row = Sequence[Any]  # (id, reference, hypothesis, ...), or in old scripts (reference, hypothesis)


class Decoding:
    def __init__(self, script: Script, options: ExecOptions, checklist: Checklist) -> None:
        self._allow_missing = options.allow_missing
        self._params: dict[str, Any] = {}
        self._of_loader: dict[int, HeldOut | None] = {}
        self._current: HeldOut | None = None
        self._its_name = ""  # the script's, for that set
        self._batches: DecodeBatches | None = None
        self._post_processing = script.get("post_processing")
        self._complaints: list[str] = []
        self._sets_scored = 0

        own = {"dev": options.dev_cuts, "test": (options.test_cuts,) if options.test_cuts else ()}
        self._sets = HeldOutSets(path for paths in own.values() for path in paths)
        has_cuts = manifests.intercept(script, {"train": ()} | own if any(own.values()) else {}, self._sets.read)
        manifests.allow_few_cuts()
        intercept_loaders(script, self._build_loader)
        script.around("get_params", self._keep_params)
        script.around("decode_dataset", self._decode_dataset)
        has_batches = script.around("decode_one_batch", self._decode_one_batch)
        if has_batches:  # short clips are padded, so there is no call to leave them out
            manifests.intercept_filters(
                script, lambda keep: (lambda _: True) if manifests.goes_by_length(keep) else keep
            )
        for name in ("save_results", "save_asr_output", "save_wer_results"):
            script.around(name, self._save)

        checklist.add("a check that each test id is scored exactly once")
        checklist.add("test sets as the manifests have them", has_cuts, "the script has no `*_cuts` methods")
        checklist.add("padding of short clips, and bisection", has_batches, "the script has no decode_one_batch")
        if guard_topology(script, lambda: self._params):
            checklist.add("the modified CTC topology for a large vocabulary")

    def finish(self) -> None:
        if not self._sets_scored:
            raise RecipeError("The script decoded no test set.")
        if self._complaints:
            raise RecipeError(" ".join(dict.fromkeys(self._complaints)))

    def _keep_params(self, get_params: Callable[..., Any], arguments: Arguments) -> Any:
        self._params = get_params(**arguments)
        return self._params

    def _build_loader(self, method: str, build: Callable[..., Any], arguments: Arguments) -> Any:
        refuse_concatenation(getattr(arguments["self"], "args", None))
        loader = build(**arguments)
        cuts = next((value for name, value in arguments.items() if name.startswith("cuts")), None)
        self._of_loader[id(loader)] = self._sets.behind(_sampled_from(loader) if cuts is None else cuts)
        guard_dataset(loader)
        return loader

    def _decode_dataset(self, decode_dataset: Callable[..., Any], arguments: Arguments) -> Any:
        self._its_name = ""
        if "cuts" in arguments:  # a streaming script, which needs no loader
            self._current, self._batches = self._sets.behind(arguments["cuts"]), None
        elif id(arguments.get("dl")) in self._of_loader:
            self._current = self._of_loader[id(arguments["dl"])]
            self._batches = None
            if self._current:
                self._batches = DecodeBatches(arguments["dl"], self._current, self._shortest(arguments))
            arguments = arguments | {"dl": self._batches or []}
        else:
            raise RecipeError("decode_dataset got neither cuts nor a data module's loader, so nothing can be checked.")
        if not self._current:
            return decode_dataset(**arguments)

        began = time.perf_counter()
        returned = decode_dataset(**arguments)
        seconds = time.perf_counter() - began
        if self._batches and self._batches.failed and not self._batches.has_worked:
            raise next(iter(self._batches.failed.values()))
        if self._batches and self._batches.padded:
            log.info(f"Padded {plural(len(self._batches.padded), 'short clip')}: {some(self._batches.padded)}.")
        results = returned[0] if isinstance(returned, tuple) else returned
        method = str(self._params.get("decoding_method") or self._params.get("method") or "search")
        by_method = results if isinstance(results, dict) and results else {method: results or []}
        for key, rows in by_method.items():
            self._score(self._current, method if len(by_method) == 1 else f"{method}-{key}", rows, seconds)
        for name, reason in list(self._current.why_missing.items())[:_FAILURES_SHOWN]:
            log.warning(f"{self._current.name}: {name} was not decoded: {reason}")
        self._sets_scored += 1
        return returned

    def _decode_one_batch(self, decode_one_batch: Callable[..., Any], arguments: Arguments) -> Any:
        if self._batches and "batch" in arguments:
            return self._batches.search(decode_one_batch, arguments)
        return decode_one_batch(**arguments)

    def _save(self, save: Callable[..., Any], arguments: Arguments) -> Any:
        if not self._current:
            return None
        if self._current.is_own and (name := arguments.get("test_set_name")):
            self._its_name = self._its_name or name  # later ones, if they differ, are of parts: test-zh, test-en
            arguments = arguments | {"test_set_name": name.replace(self._its_name, self._current.name, 1)}
        return save(**arguments)

    def _shortest(self, arguments: Arguments) -> int:
        model = arguments.get("model")
        measured = hasattr(model, "modules") and measure_subsampling(model, self._params.get("feature_dim", 80))  # type: ignore[arg-type]
        return measured.shortest if measured else _SHORTEST_IF_UNKNOWN

    def _score(self, held_out: HeldOut, method: str, rows: list[Row], seconds: float) -> None:
        """Also adds what is missing to `rows`, so that the script's own WER covers the whole set."""
        named = self._named(rows)
        counts = Counter(name for name, _, _ in named)
        hypotheses = {
            name: hyp for name, _, hyp in named if name in held_out.texts and name not in held_out.why_missing
        }
        references = held_out.texts | {name: ref for name, ref, _ in named if name in held_out.texts}
        for name in references.keys() - hypotheses.keys():
            held_out.lose(name, "the script returned no result for it")
        scored = scoring.align(*self._as_the_recipe_scores(references, hypotheses), held_out.speakers)
        result: Json = scoring.score(scored) | {
            "why_missing": held_out.why_missing,
            "wider_beam": [],
            "checkpoints": self._checkpoints(),
            "audio_seconds": round(sum(held_out.seconds.get(name, 0.0) for name in hypotheses), 2),
            "decode_seconds": round(seconds, 3),
        }
        write_results(Path(self._params["exp_dir"], "decode", held_out.name, method), scored, result)
        click.echo(f"{held_out.name}, {method}: {scoring.headline(result)}")

        width = len(rows[0]) if rows else 3
        if width <= 3:
            rows += [(name, references[name].split(), [])[-width:] for name in result["missing"] if name not in counts]
        if repeated := sorted(held_out.repeated | {name for name, count in counts.items() if count > 1}):
            self._complaints.append(f"{held_out.name}: more than one utterance has the id {some(repeated)}.")
        if strangers := sorted(counts.keys() - references.keys()):
            self._complaints.append(f"{held_out.name} has no {some(strangers)}, for which the script gave results.")
        if result["missing"] and not self._allow_missing:
            self._complaints.append(
                f"{held_out.name}: only {result['decoded']} of {result['expected']} were decoded. The rest count as "
                "deletions. Pass --allow-missing true to accept that."
            )

    def _as_the_recipe_scores(self, references: Texts, hypotheses: Texts) -> tuple[Texts, Texts]:
        """GigaSpeech's recipes, for one, take fillers and punctuation out of both."""
        if not self._post_processing:
            return references, hypotheses
        rows = [(name, text.split(), hypotheses.get(name, "").split()) for name, text in references.items()]
        processed = [(name, _text(ref), _text(hyp)) for name, ref, hyp in self._post_processing(rows)]
        return (
            references | {name: ref for name, ref, _ in processed},
            hypotheses | {name: hyp for name, _, hyp in processed if name in hypotheses},
        )

    def _checkpoints(self) -> list[str]:
        step, last, count = (self._params.get(name) for name in ("iter", "epoch", "avg"))
        if step or last is None:
            return [f"checkpoint-{step}.pt" if step else "the script's own model"]
        return [f"epoch-{epoch}.pt" for epoch in range(max(last - (count or 1) + 1, 0), last + 1)]

    def _named(self, rows: list[Row]) -> list[tuple[str, str, str]]:
        order = self._batches.order if self._batches else []
        if len(order) == len(rows):
            rows = [(name, *row) if len(row) == 2 else row for name, row in zip(order, rows, strict=True)]
        return [(row[0], _text(row[1]), _text(row[2])) for row in rows if len(row) > 2]


def _sampled_from(loader: Any) -> list[Any]:
    """For the data modules that pick their own cuts."""
    return [cut for cuts in loader.sampler for cut in cuts]


def _text(words: str | Sequence[Any]) -> str:
    return words if isinstance(words, str) else " ".join(map(str, words))
