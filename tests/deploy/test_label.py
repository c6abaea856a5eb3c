"""`label`, with a small model of ours as the teacher."""

import shutil

import numpy as np
import pytest
from builders import RATE, WORDS_MODEL, append, kaldi_dir, ledger, speak, speech_dir, wav
from commands import prepare, run
from speech import spoken

from recipe_guard import RecipeError
from recipe_guard.common.files import read_json, read_jsonl, write_jsonl
from recipe_guard.data.audio.waveform import Waveform
from recipe_guard.data.layout import DataDir
from recipe_guard.data.options import ImportForModelOptions
from recipe_guard.decode.options import ModelOptions
from recipe_guard.deploy.labelling import job
from recipe_guard.deploy.labelling.conventions import Conventions
from recipe_guard.deploy.labelling.speech import find_speech
from recipe_guard.deploy.labelling.teacher import Label, TrainedTeacher
from recipe_guard.deploy.options import LabelOptions

TEACHER = WORDS_MODEL / "exp"


def label(source, out, data=None, **options):
    data = DataDir(data or out / "absent")
    return job.label_recordings(
        TEACHER, source, out, data, LabelOptions(**options), ImportForModelOptions(), ModelOptions()
    )


def table(path):
    return {line.split()[0]: line.split()[1:] for line in path.read_text().splitlines()}


def spans(out):
    """Start, end and code, in order. What is kept has its words instead."""
    texts = table(out / "text")
    kept = [(float(start), float(end), texts[name]) for name, (_, start, end) in table(out / "segments").items()]
    return sorted([*kept, *((row["start"], row["end"], row["code"]) for row in read_jsonl(out / "left_out.jsonl"))])


def not_speech():
    """Two seconds each of a tune, noise and silence."""
    time = np.arange(RATE // 2) / RATE
    notes = [sum(np.sin(2 * np.pi * pitch * n * time) / n for n in range(1, 6)) for pitch in (262, 330, 392, 523)]
    noise = np.random.default_rng(0).normal(0, 0.05, 2 * RATE)
    return np.concatenate([*(0.2 * note * np.exp(-4 * time) for note in notes), noise, noise / 25])


@pytest.mark.also_with_k2
def test_speech_is_cut_between_words_and_every_second_is_accounted_for(tmp_path):
    words, samples, edges = spoken(16)
    audio = np.concatenate([not_speech(), samples, not_speech()[::-1]])
    summary = label(wav(tmp_path / "talk.wav", audio), out := tmp_path / "out", max_segment_duration=4)

    starts, ends, contents = zip(*spans(out), strict=True)
    assert (0, *ends) == (*starts, round(len(audio) / RATE, 3))
    assert (contents[0], contents[-1]) == ("no_speech", "no_speech")
    middles = 6 + (edges[1:] + edges[:-1]) / 2
    assert [word for own in contents[1:-1] for word in own] == words
    for start, end, own in spans(out)[1:-1]:
        assert own == [word for word, at in zip(words, middles, strict=True) if start < at < end]
        assert end - start <= 4
    record = read_json(out / "labels.json")
    assert record["teacher"] == str(TEACHER)
    assert record["kept_seconds"] + record["left_out_seconds"]["no_speech"] == pytest.approx(ends[-1], abs=0.002)
    assert "no_speech 0.003" in summary


def test_speech_is_found_at_any_level_and_across_the_detectors_blocks(monkeypatch):
    samples = np.concatenate([np.zeros(5 * RATE), speak("GO LEFT STOP"), np.zeros(RATE)]).astype(np.float32)
    ((start, end),) = found = find_speech(Waveform.of(samples), 15)
    assert 4.4 < start < 5.1
    assert 0.4 < len(samples) / RATE - end < 1.1
    monkeypatch.setattr("recipe_guard.deploy.labelling.speech._BLOCKS_AT_ONCE", 2)
    assert find_speech(Waveform.of(samples / 100), 15) == found
    assert find_speech(Waveform.of(samples[:100]), 15) == []


def test_a_stopped_run_resumes_and_only_a_changed_recording_is_heard_again(tmp_path, monkeypatch):
    for text in ("GO LEFT", "STOP YES", "RIGHT GO"):
        wav(tmp_path / f"audio/{text}.wav", speak(text))
    asked, real, out = [], TrainedTeacher.label, tmp_path / "out"

    def stopping_once(teacher, utterances):
        asked.append(len(utterances))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return real(teacher, utterances)

    monkeypatch.setattr(TrainedTeacher, "label", stopping_once)
    monkeypatch.setattr(job, "_BATCH_SAMPLES", 1)
    with pytest.raises(KeyboardInterrupt):
        label(tmp_path / "audio", out)
    assert not (out / "text").exists()
    label(tmp_path / "audio", out)
    assert len(asked) == 4
    assert list(table(out / "text").values()) == [["GO", "LEFT"], ["RIGHT", "GO"], ["STOP", "YES"]]

    wav(tmp_path / "audio/GO LEFT.wav", speak("YES YES GO"))
    label(tmp_path / "audio", out, min_confidence=0.1)
    assert len(asked) == 5
    assert next(iter(table(out / "text").values())) == ["YES", "YES", "GO"]


def test_each_doubt_is_listed_with_its_reason_and_a_bad_file_costs_only_itself(tmp_path, monkeypatch):
    answers = {
        "digits": Label("Go 2 left", 0.9, 1, "en"),
        "kept": Label("Go left, Mr. Smith.", 0.9, 1, "en"),
        "no_words": Label("...", 0.9, 1, "en"),
        "other_language": Label("Gauche", 0.9, 1, "fr"),
        "repeats": Label("go left " * 20, 0.9, 1, "en"),
        "unsure": Label("Go left", 0.3, 1, "en"),
        "words_missing": Label("Go", 0.9, 5, "en"),
    }
    monkeypatch.setattr(TrainedTeacher, "label", lambda *_: list(answers.values()))
    for name in answers:
        wav(tmp_path / f"audio/{name}.wav")
    (tmp_path / "audio/broken.wav").write_bytes(b"RIFF")
    wav(tmp_path / "audio/nan.wav", np.insert(speak(), 100, np.nan), subtype="FLOAT")
    write_jsonl(DataDir(tmp_path).imported_cuts("train"), [{"id": "a", "supervisions": [{"text": "turn left"}]}])

    with pytest.raises(RecipeError, match=r"2 of 9 recordings could not be used in full\. Kept"):
        label(tmp_path / "audio", out := tmp_path / "out", data=tmp_path)
    codes = {row["id"]: row["code"] for row in read_jsonl(out / "left_out.jsonl") if row["code"] != "no_speech"}
    assert (codes.pop("broken"), codes.pop("nan")) == ("audio_unreadable", "bad_samples")
    assert codes == {name: name for name in answers if name != "kept"}
    assert table(out / "text") == {"kept-0000000-model-labelled": ["go", "left", "mister", "smith"]}


def test_a_piece_that_fails_costs_only_itself_and_is_tried_again(tmp_path, monkeypatch):
    audio = np.concatenate([speak("GO LEFT"), np.zeros(2 * RATE), speak("STOP YES RIGHT GO LEFT")])
    source, out, real = wav(tmp_path / "talk.wav", audio), tmp_path / "out", TrainedTeacher.label

    def failing_on_the_longer(teacher, utterances):
        if max(map(len, utterances)) > len(speak("GO LEFT")) + 0.8 * RATE:
            raise ValueError("too long")
        return real(teacher, utterances)

    with monkeypatch.context() as patch:
        patch.setattr(TrainedTeacher, "label", failing_on_the_longer)
        with pytest.raises(RecipeError, match=r"could not be used in full\. Kept .* decode_failed"):
            label(source, out)
    assert [own for *_, own in spans(out) if own != "no_speech"] == [["GO", "LEFT"], "decode_failed"]
    record = read_json(out / "labels.json")
    total = record["kept_seconds"] + sum(record["left_out_seconds"].values())
    assert total == pytest.approx(len(audio) / RATE, abs=0.003)
    assert "in 2 utterances" in label(source, out)


def test_a_kaldi_directory_keeps_its_speakers_times_and_channels(tmp_path):
    words, samples, edges = spoken(8)
    path = wav(tmp_path / "call.wav", np.stack([0 * samples, samples], 1))
    files = {"segments": [f"side call {edges[4]} -1 1"], "utt2spk": ["side ann"], "wav_scp": [f"call {path}"]}
    label(kaldi_dir(tmp_path / "src", **files), out := tmp_path / "out")
    ((name, (recording, start, _, channel)),) = table(out / "segments").items()
    assert (recording, channel, table(out / "utt2spk")[name]) == ("call", "1", ["ann"])
    assert float(start) == pytest.approx(edges[4], abs=0.1)
    assert table(out / "text")[name] == words[4:]


@pytest.mark.parametrize(
    ("training_text", "expected", "has_digits"),
    [
        ("IT'S TWO O'CLOCK", "WELL MISSUS O'NEIL IT'S LATE", False),
        ("mr smith has 2", "well mrs o'neil it's late", True),
        ("It is two, Sir.", "Well, Missus O'Neil, it's late!", False),
        ("It is two Sir", "Well Missus O'Neil it's late", False),
        ("it is two, sir.", "well, missus o'neil, it's late!", False),
    ],
)
def test_the_text_follows_the_training_text(training_text, expected, has_digits):
    conventions = Conventions.of_texts([training_text])
    assert conventions.apply("Well, Mrs. O'Neil, it’s late!", "en", turkish=False) == expected
    assert conventions.has_digits == has_digits


@pytest.mark.slow
def test_labels_train_and_are_never_dev_or_test(tmp_path):
    audio, out, data = speech_dir(tmp_path / "audio", 3), tmp_path / "out", tmp_path / "data"
    for name in ("text", "wav.scp"):
        (audio / name).unlink()
        said = run("import", "--train", audio, "--data-dir", data, code=1).err
        assert f"recipe-guard label --teacher openai/whisper-base {audio}" in said
    assert "in 3 utterances" in run("label", "--teacher", TEACHER, audio, out).out

    human = speech_dir(tmp_path / "human", 20)
    exp = shutil.copytree(TEACHER, tmp_path / "exp")
    for command in (
        ("import", "--data-dir", data, "--train", human, "--dev", out),
        ("import", "--data-dir", data, "--train", human, "--test", out),
        ("import", "--data-dir", data, "--train", out),
        ("evaluate", "--exp-dir", exp, "--test", out),
        ("score", out / "text", out / "text"),
    ):
        assert "a model's labels" in run(*command, code=2).err
    for name in ("wav.scp", "text"):
        lines = (human / name).read_text().splitlines()
        append(human, **{name: "\n".join(lines[0].replace(" ", f"-{n}-model-labelled ", 1) for n in range(200))})
    prepare(data, "--train", human, stages=())
    assert ledger(data, "dev")
    assert not any("model-labelled" in name for name in ledger(data, "dev"))
    prepare(tmp_path / "data2", "--train", out, "--dev", speech_dir(tmp_path / "dev", 2), stages=())
    assert [row["status"] for row in ledger(tmp_path / "data2").values()] == ["kept"] * 3
