"""Making inputs for tests, and reading outputs."""

import shutil
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import soundfile as sf
import torch

import recipe_guard
from recipe_guard.common.files import read_json, read_jsonl, write_jsonl

RATE = 16000
VOICE = Path(recipe_guard.__file__).parent / "corpora" / "demo_words" / "en-us-m3"
WORDS = ["GO", "STOP", "LEFT", "RIGHT", "YES"]
WORDS_MODEL = Path(__file__).parent / "formats" / "v1_words"  # its `exp` recognises any string of those


@cache
def _word(word):
    return sf.read(VOICE / f"{word.lower()}.flac")[0]


def speak(text="GO LEFT", seed=0):
    random = np.random.default_rng(seed)
    pieces = [piece for word in text.split() for piece in (np.zeros(random.integers(400, 1600)), _word(word))]
    samples = np.concatenate([*pieces, np.zeros(800)])
    return np.round((samples + random.normal(0, 0.002, len(samples))) * 32768) / 32768


def wav(path, samples=None, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    sf.write(path, speak() if samples is None else samples, rate, **options)
    return path


def kaldi_dir(folder, **files):
    """`wav_scp`, `text` and so on, each a list of lines or the file's bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        raw = content if isinstance(content, bytes) else "".join(f"{line}\n" for line in content).encode()
        (folder / name.replace("_", ".")).write_bytes(raw)
    return folder


def append(folder, **lines):
    for name, line in lines.items():
        with (folder / name.replace("_", ".")).open("a", encoding="utf-8") as file:
            print(line, file=file)


def speech_dir(folder, count):
    random = np.random.default_rng(zlib.crc32(folder.name.encode()))
    texts = {f"{folder.name}-{n:03d}": " ".join(random.choice(WORDS, random.integers(1, 4))) for n in range(count)}
    audio = {name: wav(folder / f"{name}.wav", speak(text, random.integers(1 << 30))) for name, text in texts.items()}
    return kaldi_dir(
        folder,
        wav_scp=[f"{name} {path}" for name, path in audio.items()],
        text=[f"{name} {text}" for name, text in texts.items()],
        utt2spk=[f"{name} speaker{n % 2}" for n, name in enumerate(texts)],
    )


def ledger(data, split="train"):
    rows = list(read_jsonl(data / "ledger" / f"{split}.jsonl"))
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


def verdicts(data, split="train"):
    """The code of each utterance that was not simply kept."""
    return {name: row["code"] for name, row in ledger(data, split).items() if row["status"] != "kept"}


def cuts(data, split="train"):
    from lhotse import load_manifest

    return {cut.id: cut for cut in load_manifest(data / "fbank" / f"cuts_{split}.jsonl.gz")}


def events(exp):
    return [row for path in sorted(exp.glob("guard/events*.jsonl")) for row in read_jsonl(path)]


def blamed(exp):
    pairs = [(name, event["code"]) for event in events(exp) for name in event["ids"]]
    assert len(dict(pairs)) == len(pairs), f"an utterance is reported twice: {pairs}"
    return dict(pairs)


def score(exp, method="greedy_search", split="test"):
    return read_json(exp / "decode" / split / method / "score.json")


def weights(path):
    return torch.load(path, map_location="cpu")["model"]


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def spoil(data, split, **changes):
    """Apply `change(cut, data)` to the cut `<split>-<number>`, for each `n<number>=change`."""
    path = data / "fbank" / f"cuts_{split}.jsonl.gz"
    rows = list(read_jsonl(path))
    by_id = {row["id"]: row for row in rows}
    for key, change in changes.items():
        change(by_id[f"{split}-{int(key[1:]):03d}"], data)
    write_jsonl(path, rows)


def two_supervisions(cut, _):
    cut["supervisions"].append(cut["supervisions"][0] | {"id": f"{cut['id']}-again"})


def no_supervision(cut, _):
    cut["supervisions"] = []


def features_filled_with(value):
    def change(cut, data):
        features = np.random.default_rng(0).normal(size=(cut["features"]["num_frames"], 80)).astype(np.float32)
        features[5:9] = value
        np.save(data / f"{cut['id']}.npy", features)
        cut["features"] |= {"storage_type": "numpy_files", "storage_path": str(data), "storage_key": f"{cut['id']}.npy"}

    return change


def features_gone(cut, data):
    cut["features"]["storage_path"] = str(data / "gone.lca")


def tiny_cut(cut, _):
    cut["duration"] = cut["supervisions"][0]["duration"] = 0.05


def tiny_supervision(cut, _):
    cut["supervisions"][0]["duration"] = 0.05


def too_much_text(cut, _):
    cut["supervisions"][0]["text"] = "GO STOP " * 100


def causal_words_model(exp):
    """The weights of WORDS_MODEL in a causal Conformer. Its words are so distinct that it still knows them."""
    import torch

    exp.mkdir(exist_ok=True)
    shutil.copy(WORDS_MODEL / "exp/bpe.model", exp)
    checkpoint = torch.load(WORDS_MODEL / "exp/epoch-13.pt", weights_only=False)
    checkpoint["model_settings"]["causal"] = True
    torch.save(checkpoint, exp / "epoch-13.pt")
    return exp
