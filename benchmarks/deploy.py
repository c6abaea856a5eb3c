"""`transcribe` beside sherpa-onnx, the times and confidence of its words, and `segment`.

DEPLOY_EXP names a trained experiment, and DEPLOY_SET a source of short utterances for it, such as a Kaldi directory.
Without them, the demo is trained and its test set is used. DEPLOY_MINUTES is the size of the folder of files.
"""

import itertools
import os
import random
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile as sf

from benchmarks.measure import Cost, call, command

RATE = 16_000
_SHERPA_BATCH = 16
_AMBIGUOUS_SECONDS = 2  # beside words that are the same as its own, a fault fits more than one place
_SEARCHES = ("greedy_search", "ctc-greedy-search", "modified_beam_search")


class Clip(NamedTuple):
    speaker: str
    words: list[str]
    samples: np.ndarray


def model_and_clips(folder: Path, *train_flags: str) -> tuple[Path, list[Clip]]:
    if "DEPLOY_EXP" in os.environ:
        return Path(os.environ["DEPLOY_EXP"]), _read_clips(Path(os.environ["DEPLOY_SET"]))
    from recipe_guard.corpora import demo

    demo.prepare(corpus := folder / "demo")
    data = "--data-dir", folder / "data"
    command("import", "--train", corpus / "train", "--dev", corpus / "dev", "--test", corpus / "test", *data)
    for stage in (["fbank"], ["bpe"], ["limits"], ["train", "--exp-dir", folder / "exp", *train_flags]):
        command(*stage, *data)
    return folder / "exp", _read_clips(corpus / "test")


@cache
def _read_clips(source: Path) -> list[Clip]:
    from recipe_guard.data.audio.waveform import open_recording
    from recipe_guard.data.options import ImportOptions
    from recipe_guard.data.sources.formats import read_source

    clips, options = [], ImportOptions()
    for audio, utterances in itertools.groupby(read_source(source, options), lambda utterance: utterance.audio):
        with open_recording(audio, None, options.audio) as whole:
            for each in utterances:
                part = whole.between(each.start, each.end)
                clips.append(Clip(each.speaker, each.text.split(), part.read(0, part.samples)))
    return clips


def repeated(clips: list[Clip], seconds: float) -> list[Clip]:
    ends = np.cumsum([len(clip.samples) for clip in clips]) / RATE
    whole, rest = divmod(seconds, ends[-1])
    return clips * int(whole) + clips[: np.searchsorted(ends, rest)]


def _join(clips: list[Clip], path: Path) -> np.ndarray:
    """Returns where each clip starts, and where the last ends."""
    with sf.SoundFile(path, "w", RATE, 1) as file:
        for clip in clips:
            file.write(clip.samples)
    return np.cumsum([0, *(len(clip.samples) for clip in clips)]) / RATE


def _of_cpu(cost: Cost) -> str:
    return f"{cost.cpu_seconds:.1f} s of CPU ({cost})"


def _sherpa(export: str, head: str, folder: str, threads: str) -> None:
    import sherpa_onnx

    files = {name: f"{export}/{name}.onnx" for name in ("encoder", "decoder", "joiner")}
    common = {"tokens": f"{export}/tokens.txt", "num_threads": int(threads)}
    if head == "ctc":
        recognizer = sherpa_onnx.OfflineRecognizer.from_zipformer_ctc(f"{export}/ctc.onnx", **common)
    else:
        recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(**files, **common)
    paths = sorted(Path(folder).iterdir(), key=lambda path: path.stat().st_size)  # so that little is padded
    for first in range(0, len(paths), _SHERPA_BATCH):
        streams = [recognizer.create_stream() for _ in paths[first : first + _SHERPA_BATCH]]
        for stream, path in zip(streams, paths[first:], strict=False):
            stream.accept_waveform(RATE, sf.read(path, dtype="float32")[0])
        recognizer.decode_streams(streams)
        for stream, path in zip(streams, paths[first:], strict=False):
            print(f"{path}\t{stream.result.text.strip()}")


def beside_sherpa(folder: Path) -> Iterator[str]:
    exp, clips = model_and_clips(folder)
    printed = command("export", "--exp-dir", exp, "--out-dir", folder / "export").output
    yield from itertools.takewhile(bool, printed.splitlines())  # the comparisons
    (audio := folder / "audio").mkdir()
    for number, clip in enumerate(files := repeated(clips, 60 * float(os.environ.get("DEPLOY_MINUTES", 60)))):
        sf.write(audio / f"{number:05}.wav", clip.samples, RATE)
    threads = os.environ.setdefault("OMP_NUM_THREADS", "1")
    for head, method in (("transducer", "greedy_search"), ("ctc", "ctc-greedy-search")):
        ours = command("transcribe", "--exp-dir", exp, "--decoding-method", method, audio)
        theirs = call(_sherpa, folder / "export", head, audio, threads)
        same = len(set(ours.output.splitlines()) & set(theirs.output.splitlines()))
        yield (
            f"{method}, threads: {threads}: ours {_of_cpu(ours)}; sherpa-onnx {_of_cpu(theirs)}; "
            f"{same:,} of {len(files):,} files equal"
        )


def long_recordings(folder: Path) -> Iterator[str]:
    from kaldialign import edit_distance

    import recipe_guard

    exp, clips = model_and_clips(folder)
    by_clip = [each.text for each in recipe_guard.Recognizer(exp).transcribe([clip.samples for clip in clips])]
    (source := folder / "long").mkdir()
    for minutes in (6, 60):
        _join(joined := repeated(clips, 60 * minutes), source / "long.wav")
        words = [word for clip in joined for word in clip.words]
        (source / "long.txt").write_text(" ".join(words))
        cost = command("transcribe", "--exp-dir", exp, source / "long.wav")
        apart = " ".join(itertools.islice(itertools.cycle(by_clip), len(joined)))
        errors = [edit_distance(words, text.split()) for text in (cost.output.partition("\t")[2], apart)]
        whole, clipped = (", ".join(f"{each[kind]} {kind}" for kind in ("ins", "del", "sub")) for each in errors)
        yield f"{minutes} minutes, {len(words):,} words: transcribe {_of_cpu(cost)}, {whole}; clip by clip, {clipped}"
        cost = command("segment", "--exp-dir", exp, source, folder / "segments")
        yield f"{minutes} minutes: segment {_of_cpu(cost)}. {cost.output.partition(', in')[0]}"


def word_times(folder: Path) -> Iterator[str]:
    """A word that is not recognised counts as misplaced."""
    import recipe_guard

    exp, clips = model_and_clips(folder)
    single = [clip for clip in clips if len(clip.words) == 1]
    edges = _join(single, folder / "single.wav")
    for method in _SEARCHES:
        heard = recipe_guard.Recognizer(exp, decoding_method=method).transcribe(folder / "single.wav").words
        found = {(np.searchsorted(edges, (word.start + word.end) / 2) - 1, word.word) for word in heard}
        inside = sum((number, clip.words[0]) in found for number, clip in enumerate(single))
        yield f"{method}: {inside} of {len(single)} one-word clips, joined, have their word's midpoint inside them"


def confidence(folder: Path) -> Iterator[str]:
    from kaldialign import align
    from scipy.stats import mannwhitneyu

    import recipe_guard

    exp, clips = model_and_clips(folder)
    for method in _SEARCHES:
        transcripts = recipe_guard.Recognizer(exp, decoding_method=method).transcribe([clip.samples for clip in clips])
        right, wrong = [], []
        for clip, transcript in zip(clips, transcripts, strict=True):
            pairs = [pair for pair in align(clip.words, [word.word for word in transcript.words], "") if pair[1]]
            for (spoken, _), word in zip(pairs, transcript.words, strict=True):
                (right if spoken == word.word else wrong).append(word.confidence)
        area = mannwhitneyu(right, wrong).statistic / len(right) / len(wrong) if wrong else np.nan
        yield f"{method}: an AUC of {area:.3f} on {len(right)} right and {len(wrong)} wrong words"


def _midpoints(exp: Path, clips: list[Clip], edges: np.ndarray) -> np.ndarray:
    """Of each word. Only a clip's span is known, so within it they are the model's, or else evenly spread."""
    import recipe_guard

    times = []
    transcripts = recipe_guard.Recognizer(exp).transcribe([clip.samples for clip in clips])
    for clip, transcript, (start, end) in zip(clips, transcripts, itertools.pairwise(edges), strict=True):
        if len(transcript.words) == len(clip.words):
            times += [start + (word.start + word.end) / 2 for word in transcript.words]
        else:
            times += np.linspace(start, end, 2 * len(clip.words) + 1)[1::2].tolist()
    return np.array(times)


def planted_faults(folder: Path) -> Iterator[str]:
    """In each speaker's joined utterances, the transcript lacks one sentence and has another that is not spoken."""
    from rapidfuzz.distance import LCSseq

    from recipe_guard.common.files import read_jsonl
    from recipe_guard.data.text.lines import read_entries

    exp, clips = model_and_clips(folder)
    (source := folder / "long").mkdir()
    draw, truth = random.Random(int(os.environ.get("DEPLOY_SEED", 0))), {}
    for speaker in sorted({clip.speaker for clip in clips}):
        own = [clip for clip in clips if clip.speaker == speaker]
        edges = _join(own, source / f"{speaker}.wav")
        removed, before = draw.sample(range(len(own)), 2)
        written = [clip.words * (number != removed) for number, clip in enumerate(own)]
        written.insert(before, draw.choice(clips).words)
        (source / f"{speaker}.txt").write_text(" ".join(itertools.chain(*written)))
        truth[speaker] = own, edges, edges[removed : removed + 2].mean(), edges[before]
    command("segment", "--exp-dir", exp, source, out := folder / "segments")

    texts = {entry.key: entry.value.split() for entry in read_entries(out / "text")}
    segments = [(entry.key, *entry.value.split()) for entry in read_entries(out / "segments")]
    for speaker, (own, edges, removed_at, false_at) in truth.items():
        spoken, times = np.array([word for clip in own for word in clip.words]), _midpoints(exp, own, edges)
        pairs = [
            (texts[name], spoken[(float(start) < times) & (times <= float(end))].tolist())
            for name, recording, start, end in segments
            if recording == speaker
        ]
        gaps = [row for row in read_jsonl(out / "left_out.jsonl") if row["id"] == speaker]
        has_removed, has_false = (
            any(row[key] and row["start"] - _AMBIGUOUS_SECONDS < at < row["end"] + _AMBIGUOUS_SECONDS for row in gaps)
            for key, at in (("heard", removed_at), ("text", false_at))
        )
        yield (
            f"{speaker}: {sum(LCSseq.similarity(*pair) for pair in pairs)} of {len(spoken)} words in the right "
            f"segments, {sum(text == said for text, said in pairs)} of {len(pairs)} segments exact; listed: the "
            f"removed sentence {has_removed}, the false one {has_false}, {len(gaps)} stretches in all"
        )
