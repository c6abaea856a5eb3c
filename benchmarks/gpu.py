"""A training step of icefall's unmodified Zipformer: stock, guarded, and accelerated. Needs ICEFALL_ROOT.

Each runs train.py in a process of its own, on the same made-up data, with its schedules past their warm-up. Only its
loader is wrapped, to time the steps between batches. Without a GPU, a tiny model tries out the benchmark itself.
"""

import itertools
import json
import os
import random
import string
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import sentencepiece
import torch
from lhotse import CutSet, Features, LilcomChunkyWriter, MonoCut, SupervisionSegment

from benchmarks.measure import call
from recipe_guard.cli import main
from recipe_guard.common.batch import Batch
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.plugin.script.patching import Arguments, Script


class Scale(NamedTuple):
    utterances: int
    longest_seconds: float
    timed_steps: int
    flags: str


_FULL = Scale(11_000, 16.5, 16, "--use-fp16 1 --max-duration 1000")
_TINY = Scale(
    utterances=60,
    longest_seconds=2.0,
    timed_steps=3,
    flags="""--max-duration 5 --num-buckets 2 --num-workers 0 --num-encoder-layers 1,1 --downsampling-factor 1,2
        --feedforward-dim 64,64 --num-heads 2,2 --encoder-dim 32,32 --encoder-unmasked-dim 32,32
        --cnn-module-kernel 7,7 --decoder-dim 32 --joiner-dim 32""",
)
_RUNS = {"stock": [], "guarded": ["exec", "--accelerate", "false"], "accelerated": ["exec", "--accelerate", "true"]}
_WARM_UP_STEPS, _PROFILED_STEPS = 4, 2
_PAST_WARM_UP = 100_000  # batches
_WORDS_PER_SECOND = 2.5


def zipformer(folder: Path) -> Iterator[str]:
    if "ICEFALL_ROOT" not in os.environ:
        yield "needs ICEFALL_ROOT, a checkout of icefall"
        return
    scale = _scale()
    _make_corpus(folder, scale)
    hardware = torch.cuda.get_device_name() if scale is _FULL else "No GPU, so a tiny model on a CPU"
    yield f"{hardware}, torch {torch.__version__}, means of {scale.timed_steps} steps"
    results = {}
    for name in _RUNS:
        call(train, folder, name)
        result = results[name] = json.loads((folder / f"{name}.json").read_text())
        yield f"{name}: the first step after {result['start']:.0f} s, with {result['k2']}"
        for phase in ("new", "repeated"):
            seconds, speed = result[phase], _speed(result, phase)
            line = f"{name}, {phase} batches: {1000 * seconds:,.0f} ms a step, {speed:,.0f} s of audio a second"
            if name != "stock":
                new, repeated = (speed / _speed(results["stock"], each) for each in ("new", "repeated"))
                line += f", {new:.2f} times stock on new batches and {repeated:.2f} times on repeated ones"
            yield f"{line}, GPU busy {result['busy'] / seconds:.0%}" if "busy" in result else line
        if "busy" in result:
            yield (
                f"{name}: the GPU works {1000 * result['busy']:.0f} ms a step, in {result['kernels']:,.0f} kernels and "
                f"copies, with at most {result['peak_gib']:.1f} GiB"
            )


def _scale() -> Scale:
    return _FULL if torch.cuda.is_available() else _TINY


def _speed(result: dict[str, Any], phase: str) -> float:
    return result["audio"] / result[phase]


def _make_corpus(folder: Path, scale: Scale) -> None:
    """Noise and made-up words, with LibriSpeech's lengths, file names and vocabulary size."""
    random.seed(0)
    words = ["".join(random.choices(string.ascii_uppercase, k=random.randint(2, 4))) for _ in range(600)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_prefix=str(folder / "bpe"),
        model_type="bpe",
        vocab_size=500,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    frames, noise = round(scale.longest_seconds / FRAME_SECONDS), np.random.default_rng(0)
    with LilcomChunkyWriter(folder / "features") as writer:
        keys = [writer.write(str(n), noise.normal(-7, 3, (frames, 80)).astype(np.float32)) for n in range(50)]
    stored = "fbank", frames, 80, FRAME_SECONDS, 16_000, 0, scale.longest_seconds, writer.name, writer.storage_path

    def cut(name: str) -> MonoCut:
        share = random.uniform(0.73, 1) if random.random() < 0.8 else random.uniform(0.12, 0.73)
        seconds = round(max(share * scale.longest_seconds, 1), 2)
        text = " ".join(random.choices(words, k=round(seconds * _WORDS_PER_SECOND)))
        supervision = SupervisionSegment(name, name, 0, seconds, text=text)
        features = Features(*stored, random.choice(keys), recording_id=name, channels=0)
        return MonoCut(name, 0, seconds, 0, [supervision], features)

    for split, count in {"train-clean-100": scale.utterances, "dev-clean": 6, "dev-other": 6}.items():
        cuts = CutSet.from_cuts(cut(f"{split}-{number}") for number in range(count))
        cuts.to_file(folder / f"librispeech_cuts_{split}.jsonl.gz")


def train(folder: str, name: str) -> None:
    """One run, in a process of its own. It ends once its results are in FOLDER/NAME.json."""
    path = Path(os.environ["ICEFALL_ROOT"], "egs/librispeech/ASR/zipformer/train.py")
    flags = f"--full-libri 0 --enable-musan 0 --tensorboard 0 {_scale().flags}".split()
    flags += ["--manifest-dir", folder, "--bpe-model", f"{folder}/bpe.model", "--exp-dir", f"{folder}/{name}"]
    began, result, load_script = time.perf_counter(), {}, Script.__init__

    def timed_epoch(train_one_epoch: Callable[..., Any], arguments: Arguments) -> None:
        arguments["params"].batch_idx_train = _PAST_WARM_UP
        result["start"] = time.perf_counter() - began
        train_one_epoch(**arguments | {"train_dl": _TimedLoader(arguments["train_dl"], result)})
        Path(folder, f"{name}.json").write_text(json.dumps(result))
        sys.exit(0)

    def load_with_timing(script: Script, *arguments: Any, **options: Any) -> None:
        load_script(script, *arguments, **options)
        script.around("train_one_epoch", timed_epoch)
        result["k2"] = script.k2

    with mock.patch.object(Script, "__init__", load_with_timing):
        if command := _RUNS[name]:
            sys.argv = ["recipe-guard", *command, str(path), *flags]
            main()
        else:
            sys.argv = [str(path), *flags]
            Script(path, "auto").module.main()


class _TimedLoader:
    """Batches to warm up, new ones, the same again, and a few of them under the profiler. Figures are for one step."""

    def __init__(self, loader: Any, result: dict[str, Any]) -> None:
        self._loader, self._result, self.sampler = loader, result, loader.sampler

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._loader)
        yield from itertools.islice(batches, _WARM_UP_STEPS)
        new, again = itertools.tee(itertools.islice(batches, _scale().timed_steps))
        yield from self._timed("new", new)
        seen = list(again)
        yield from self._timed("repeated", seen)
        self._result["audio"] = _audio_seconds(seen) / len(seen)
        if torch.cuda.is_available():
            yield from self._profiled(seen[:_PROFILED_STEPS])

    def _timed(self, phase: str, batches: Iterable[Batch]) -> Iterator[Batch]:
        began = _now()
        yield from batches
        self._result[phase] = (_now() - began) / _scale().timed_steps

    def _profiled(self, batches: list[Batch]) -> Iterator[Batch]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield from batches
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        work = [event.time_range.elapsed_us() for event in events if not getattr(event, "is_user_annotation", False)]
        self._result["busy"] = sum(work) / 1e6 * self._result["audio"] / _audio_seconds(batches)
        self._result["kernels"] = len(work) / len(batches)
        self._result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30


def _audio_seconds(batches: list[Batch]) -> float:
    return sum(int(batch["supervisions"]["num_frames"].sum()) for batch in batches) * FRAME_SECONDS


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
