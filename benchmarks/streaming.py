"""An hour as one stream, beside sherpa-onnx: its speed, its memory, its errors, and how soon its words appear.

DEPLOY_EXP names a causal experiment. It, DEPLOY_SET and DEPLOY_MINUTES are as in benchmarks/deploy.py.
"""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.deploy import RATE, Clip, model_and_clips, repeated
from benchmarks.measure import command

_PIECE = RATE // 10
_TURN_SECONDS = 10  # each contestant in turn, so that all meet the same load
_SILENT_DB = 30  # below a clip's loudest 10 ms


class _Ours:
    """Like its peer, it reads the utterance under way after every piece."""

    def __init__(self, folder: Path, method: str) -> None:
        import recipe_guard

        recognizer = recipe_guard.Recognizer(folder, decoding_method=method, device="cpu")
        recognizer.stream().accept(np.zeros(RATE))  # loading is not timed, and ours ends with the first chunk
        self._stream = recognizer.stream()
        self._pieces, self._ended_words, self.appeared = 0, 0, list[float]()  # when there first were so many words

    def accept(self, piece: np.ndarray) -> None:
        so_far, self._pieces = self._stream.accept(piece), self._pieces + 1
        for utterance in so_far.ended:
            self._ended_words += len(utterance.words)
        if (new := self._ended_words + len(so_far.current.words) - len(self.appeared)) > 0:
            self.appeared += [self._pieces * _PIECE / RATE] * new

    def finish(self) -> list[str]:
        return [word.word for word in self._stream.finish().words]


class _Sherpa:
    def __init__(self, export: Path, method: str) -> None:
        from sherpa_onnx import OnlineRecognizer

        common = {"tokens": f"{export}/tokens.txt", "num_threads": 1, "enable_endpoint_detection": True}
        if method == "greedy_search":
            files = {name: f"{export}/{name}.onnx" for name in ("encoder", "decoder", "joiner")}
            self._recognizer = OnlineRecognizer.from_transducer(**files, **common)
        else:
            self._recognizer = OnlineRecognizer.from_zipformer2_ctc(model=f"{export}/ctc.onnx", **common)
        self._stream, self._ended, self._current = self._recognizer.create_stream(), [], ""

    def accept(self, piece: np.ndarray) -> None:
        self._stream.accept_waveform(RATE, piece)
        while self._recognizer.is_ready(self._stream):
            self._recognizer.decode_stream(self._stream)
        self._current = self._recognizer.get_result(self._stream)
        if self._recognizer.is_endpoint(self._stream):
            self._ended, self._current = self._ended + self._current.split(), ""
            self._recognizer.reset(self._stream)

    def finish(self) -> list[str]:
        self.accept(np.zeros(RATE, np.float32))
        return self._ended + self._current.split()


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _end_of_sound(clip: Clip) -> float:
    frames = clip.samples[: len(clip.samples) // 160 * 160].reshape(-1, 160)
    energies = np.square(frames).mean(1)
    return (np.flatnonzero(energies > energies.max() * 10 ** (-_SILENT_DB / 10))[-1] + 1) / 100


def _delays(ours: _Ours, clips: list[Clip], pairs: list[tuple[str, str]]) -> np.ndarray:
    """Of each clip's last word, the only one whose end is known without a model. A missed word is left out."""
    starts = np.cumsum([0, *(len(clip.samples) for clip in clips)]) / RATE
    lasts = itertools.accumulate(len(clip.words) for clip in clips)
    ends = {last: start + _end_of_sound(clip) for last, start, clip in zip(lasts, starts, clips, strict=False)}
    spoken, heard = (np.cumsum([bool(word) for word in side]) for side in zip(*pairs, strict=True))
    rows = zip(pairs, spoken, heard, strict=True)
    found = [(said, got) for pair, said, got in rows if all(pair) and said in ends and got <= len(ours.appeared)]
    return np.array([ours.appeared[got - 1] - ends[said] for said, got in found])


def an_hour(folder: Path) -> Iterator[str]:
    import torch
    from kaldialign import align

    torch.set_num_threads(1)
    exp, clips = model_and_clips(folder, "--causal", "true")
    if not (export := exp / "export").exists():
        command("export", "--exp-dir", exp, "--out-dir", export := folder / "export")
    clips = repeated(clips, 60 * float(os.environ.get("DEPLOY_MINUTES", 60)))
    samples, spoken = np.concatenate([clip.samples for clip in clips]), [word for clip in clips for word in clip.words]
    turns = range(0, len(samples), _TURN_SECONDS * RATE)
    tenth = max(len(turns) // 10, 1)
    for method, graph in (("greedy_search", "encoder.onnx"), ("ctc-greedy-search", "ctc.onnx")):
        if not (export / graph).exists():
            continue
        streams = {"experiment": _Ours(exp, method), "export": _Ours(export, method)}
        streams["sherpa-onnx"] = _Sherpa(export, method)
        seconds, megabytes = ({name: [] for name in streams} for _ in range(2))
        for first, (name, stream) in itertools.product(turns, streams.items()):
            resident, began = _resident_mb(), time.process_time()
            for at in range(first, min(first + turns.step, len(samples)), _PIECE):
                stream.accept(samples[at : at + _PIECE])
            seconds[name].append(time.process_time() - began)
            megabytes[name].append(_resident_mb() - resident)
        for name, stream in streams.items():
            pairs, own = align(spoken, stream.finish(), ""), seconds[name]
            errors = sum(said != heard for said, heard in pairs)
            yield (
                f"{method}, {name}: {len(samples) / RATE / sum(own):.0f} times real time; the first tenth took "
                f"{sum(own[:tenth]):.2f} s of CPU and the last {sum(own[-tenth:]):.2f} s; after the first, memory grew "
                f"by {sum(megabytes[name][tenth:]):.1f} MB; %WER {100 * errors / len(spoken):.2f}"
            )
            if name == "experiment":
                delays = _delays(stream, clips, pairs)
                yield (
                    f"{method}: of {len(delays):,} words, {np.mean(delays <= 1):.1%} appear within 1 s of their end, "
                    f"half within {np.median(delays):.2f} s and nine in ten within {np.quantile(delays, 0.9):.2f} s"
                )
