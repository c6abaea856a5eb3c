"""A trained model in real noises and measured rooms, quieter, and through a telephone's band.

    python -m benchmarks.robustness EXP DATA SPLIT ESC_10 ROOMS

It shares no code with training's augmentation. dev gets two of ESC-10's five folds and a third of the rooms, for
tuning. Any other split gets the rest.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import kaldialign
import lhotse
import numpy as np
import soundfile as sf
import soxr
from scipy import signal

from recipe_guard import Recognizer

_RATE = 16_000
_DRAWS = 3  # of a noise or a room, for each utterance
_SEARCHES = ("greedy_search", "ctc-greedy-search")
_TELEPHONE = signal.butter(8, (300, 3400), "bandpass", fs=_RATE, output="sos")


def _read(path: Path) -> np.ndarray:
    samples, rate = sf.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples[:, 0], rate, _RATE)


def _at_level(samples: np.ndarray, level: float) -> np.ndarray:
    return samples * level / max(samples.std(), 1e-9)


def _as_saved(samples: np.ndarray) -> np.ndarray:
    return np.round(samples / max(np.abs(samples).max(), 1) * 32767).astype(np.int16)


def table(exp_dir: Path, data_dir: Path, split: str, esc_10: Path, rooms_dir: Path) -> Iterator[str]:
    is_dev, rng = split == "dev", np.random.default_rng(0)
    noises = [_read(path) for path in sorted(esc_10.rglob("*.ogg")) if (path.name[0] in "12") == is_dev]
    rooms = [_read(path) for n, path in enumerate(sorted(rooms_dir.rglob("*.wav"))) if (n % 3 == 0) == is_dev]
    cuts = list(lhotse.load_manifest(data_dir / f"manifests/cuts_{split}.jsonl.gz"))
    speech, texts = [cut.load_audio()[0] for cut in cuts], [cut.supervisions[0].text.split() for cut in cuts]

    def in_noise(samples: np.ndarray) -> np.ndarray:
        noise = np.resize(np.trim_zeros(noises[rng.integers(len(noises))]), len(samples))
        return samples + _at_level(noise, samples.std() / 10**0.5)

    def in_a_room(samples: np.ndarray) -> np.ndarray:
        response = rooms[rng.integers(len(rooms))]
        heard = signal.fftconvolve(samples, response)[np.abs(response).argmax() :][: len(samples)]
        return _at_level(heard, samples.std())

    conditions: dict[str, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
        "clean": (lambda samples: samples, 1),
        "30 dB quieter": (lambda samples: samples / 10**1.5, 1),
        "ESC-10 at 10 dB": (in_noise, _DRAWS),
        "measured rooms": (in_a_room, _DRAWS),
        "300 to 3,400 Hz": (lambda samples: signal.sosfilt(_TELEPHONE, samples), 1),
    }
    recognizers = [Recognizer(exp_dir, decoding_method=search) for search in _SEARCHES]
    yield f"| {split} | {' | '.join(_SEARCHES)} |"
    for name, (change, draws) in conditions.items():
        audio, references, cells = [_as_saved(change(samples)) for samples in speech * draws], texts * draws, []
        for recognizer in recognizers:
            pairs = zip(references, recognizer.transcribe(audio), strict=True)
            errors = sum(kaldialign.edit_distance(words, heard.text.split())["total"] for words, heard in pairs)
            cells.append(f"{100 * errors / sum(map(len, references)):.1f}%")
        yield f"| {name} | {' | '.join(cells)} |"
    counts = [sum(bool(heard.text) for heard in each.transcribe(list(map(_as_saved, noises)))) for each in recognizers]
    yield f"| clips of noise alone that give a word, of {len(noises)} | {' | '.join(map(str, counts))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robustness")
    for name in ("exp_dir", "data_dir", "split", "esc_10", "rooms_dir"):
        parser.add_argument(name, type=str if name == "split" else Path)
    print("\n".join(table(**vars(parser.parse_args()))))
