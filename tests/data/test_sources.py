"""The same utterances as other toolkits and corpora store them. Each form must import to the same texts and audio."""

import csv
import io
import json

import numpy as np
import pytest
import soundfile as sf
from builders import RATE, speak, verdicts, wav
from commands import prepare
from corpus_files import write, write_shard
from lhotse import Recording, RecordingSet, SupervisionSegment, SupervisionSet, load_manifest

from recipe_guard.common.errors import RecipeError
from recipe_guard.data.layout import DataDir
from recipe_guard.data.options import ImportOptions
from recipe_guard.data.sources.formats import read_source
from recipe_guard.data.stages.import_stage import name_splits, run_import
from recipe_guard.data.stages.stage import Tolerance
from recipe_guard.runtime.processes import Pool

SPOKEN = {"GO, LEFT": "GO LEFT", "ÉTÉ 你好": "STOP", 'SAY "YES" NOW': "YES RIGHT GO"}


def clip(number, text):
    samples = speak(SPOKEN[text], number)
    return f"7-1-{number}", samples[: len(samples) // 16 * 16], text  # whole milliseconds, as subtitles have


CLIPS = [clip(number, text) for number, text in enumerate(SPOKEN)]


def write_clips(folder, suffix):
    for name, samples, _ in CLIPS:
        wav(folder / f"{name}.{suffix}", samples)


def joined(path):
    """Write the clips as one recording, and give each one's start, end and text."""
    wav(path, np.concatenate([samples for _, samples, _ in CLIPS]))
    ends = (np.cumsum([len(samples) for _, samples, _ in CLIPS]) / RATE).tolist()
    return list(zip([0.0, *ends[:-1]], ends, SPOKEN, strict=True))


def nemo(folder):
    write_clips(folder / "wavs", "wav")
    rows = ({"audio_filepath": f"wavs/{k}.wav", "duration": len(x) / RATE, "text": text} for k, x, text in CLIPS)
    return write(folder / "train_manifest.json", map(json.dumps, rows))


def nemo_with_offsets(folder):
    spans = joined(path := folder / "talk.wav")
    rows = ({"audio_filepath": str(path), "offset": a, "duration": b - a, "text": text} for a, b, text in spans)
    return write(folder / "train.jsonl", map(json.dumps, rows))


def common_voice(folder):
    write_clips(folder / "clips", "mp3")
    wav(folder / "clips/of-another-split.mp3")
    rows = (f"anna\t{name}.mp3\t{name}\t{text}\t2\t0\t\t\ten" for name, _, text in CLIPS)
    header = "client_id\tpath\tsentence_id\tsentence\tup_votes\tdown_votes\tage\tgender\tlocale"
    return write(folder / "train.tsv", [header, *rows])


def spontaneous_speech(folder):
    write_clips(folder / "audios", "mp3")
    rows = [f"anna\t{name}.mp3\t900\tWhich way?\t{text}\ttrain" for name, _, text in CLIPS]
    header = "client_id\taudio_file\tduration_ms\tprompt\ttranscription\tsplit"
    return write(folder / "ss-corpus-en.tsv", [header, *rows, "ben\tunheard.mp3\t900\tWhy?\t\t"])


def fleurs(folder):
    write_clips(folder / "audio/train", "wav")
    rows = (f"{n}\t{name}.wav\tRaw.\t{text}\tg o |\t{len(x)}\tMALE" for n, (name, x, text) in enumerate(CLIPS))
    write(folder / "train.tsv", rows)
    write(folder / "test.tsv", [])
    return folder


def ljspeech(folder):
    write_clips(folder / "wavs", "wav")
    write(folder / "metadata.csv", (f"{name}|Raw.|{text}" for name, _, text in CLIPS))
    return folder


def parquet_samples(folder):
    rows = [{"audio": {"array": x, "path": "gone.mp3", "sampling_rate": RATE}, "text": text} for _, x, text in CLIPS]
    return write_shard(folder / "train.parquet", rows)


def audio_folder_rows(folder):
    return [(str(wav(folder / f"audio/{k}.wav", x).relative_to(folder)), text) for k, x, text in CLIPS]


def audio_folder_csv(folder):
    rows = audio_folder_rows(folder)
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file_name", "transcription"), *rows])
    return folder


def audio_folder_jsonl(folder):
    write(folder / "metadata.jsonl", [json.dumps({"file_name": f, "text": t}) for f, t in audio_folder_rows(folder)])
    return folder


def encoded(samples, kind="FLAC", rate=RATE):
    sf.write(buffer := io.BytesIO(), samples, rate, format=kind)
    return buffer.getvalue()


def parquet_shards(folder):
    rows = [
        {"audio": {"bytes": encoded(samples, kind), "path": path}, "sentence": text}
        for (_, samples, text), kind, path in zip(CLIPS, ["FLAC", "WAV", "AIFF"], ["a.flac", None, "c"], strict=True)
    ]
    write_shard(folder / "test-00000-of-00001.parquet", rows[:1])
    write_shard(folder / "train-00001-of-00002.parquet", rows[2:])
    return write_shard(folder / "train-00000-of-00002.parquet", rows[:2])


def text_beside_audio(folder):
    for (name, samples, text), suffix in zip(CLIPS, [".txt", ".lab", ".wav.txt"], strict=True):
        write(wav(folder / f"speaker{name[-1]}/take.wav", samples).with_suffix(suffix), text.split())
    write(folder / "README.txt", ["About this corpus"])
    return folder


def librispeech(folder):
    write_clips(folder / "7/1", "flac")
    write(folder / "7/1/7-1.trans.txt", (f"{name} {text}" for name, _, text in CLIPS))
    write(folder / "SPEAKERS.TXT", ["7 | F"])
    return folder


def multilingual_librispeech(folder):
    write_clips(folder / "audio/7/1", "flac")
    write(folder / "transcripts.txt", (f"{name}\t{text}" for name, _, text in CLIPS))
    return folder


def lhotse_supervisions(folder, suffix="jsonl.gz"):
    spans = joined(folder / "talk.wav")
    samples = sf.read(folder / "talk.wav")[0]
    call = Recording.from_file(wav(folder / "call.wav", np.stack([samples / 4, samples], axis=1)))
    RecordingSet.from_recordings([call]).to_file(folder / f"my_recordings_train.{suffix}")
    turns = (SupervisionSegment(f"s{a}", "call", a, b - a, channel=1, text=text) for a, b, text in spans)
    SupervisionSet.from_segments(turns).to_file(folder / f"my_supervisions_train.{suffix}")
    return folder / f"my_supervisions_train.{suffix}"


def lhotse_recordings_as_a_list(folder):
    return lhotse_supervisions(folder, "json").with_name("my_recordings_train.json")


def srt(folder):
    cues = [f"00:00:{a:06.3f} --> 00:00:{b:06.3f}\n<i>{text}</i>\n" for a, b, text in joined(folder / "talk.wav")]
    write(folder / "talk.srt", (f"{n}\n{cue.replace('.', ',')}" for n, cue in enumerate(cues, start=1)))
    write(folder / "talk.txt", SPOKEN)  # as whisper leaves beside its subtitles
    return folder


def vtt(folder):
    spans = joined(folder / "talk.wav")
    cues = (f"NOTE checked\n\ncue\n00:{a:06.3f} --> 00:{b:06.3f} align:start\n<v Anna>{t}\n" for a, b, t in spans)
    return write(folder / "talk.en.vtt", ["WEBVTT\n", *cues])


def stm(folder):
    lines = [f"talk 1 anna {a} {b} <o,f0,female> {text}" for a, b, text in joined(folder / "sph/talk.wav")]
    gap = "talk 1 inter_segment_gap 0 0.1 <o,,unknown> ignore_time_segment_in_scoring"
    write(folder / "stm/talk.stm", [";; a comment", gap, *lines])
    return folder


FORMS = [nemo, nemo_with_offsets, common_voice, audio_folder_csv, audio_folder_jsonl, parquet_shards, text_beside_audio]
FORMS += [librispeech, multilingual_librispeech, lhotse_supervisions, lhotse_recordings_as_a_list, srt, vtt, stm]
FORMS += [spontaneous_speech, fleurs, ljspeech, parquet_samples]


def import_into(data, source):
    run_import(DataDir(data), {"train": source}, ImportOptions(), Pool(1), Tolerance(max_rejected=1))
    return {cut.supervisions[0].text: cut for cut in load_manifest(DataDir(data).imported_cuts("train"))}


def snapshot(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_texts_and_audio(tmp_path, form):
    source = form(tmp_path / "corpus")
    before = snapshot(tmp_path / "corpus")
    cuts = import_into(tmp_path / "data", source)
    assert verdicts(tmp_path / "data") == {}
    assert sorted(cuts) == sorted(SPOKEN)
    for _, samples, text in CLIPS:
        assert cuts[text].num_samples == len(samples)
        error = cuts[text].load_audio()[0] - samples
        assert error.std() < (0.3 if form in (common_voice, spontaneous_speech) else 0.001) * samples.std()
        file, line = cuts[text].supervisions[0].custom["source"].rsplit(":", 1)
        assert tmp_path / file in before
        assert int(line) >= 1
    assert snapshot(tmp_path / "corpus") == before


def test_a_data_directory_inside_the_corpus_is_not_read_as_part_of_it(tmp_path):
    write(wav(tmp_path / "a.wav", rate=8000).with_suffix(".txt"), ["GO LEFT"])
    for _ in range(2):
        prepare(tmp_path / "data", "--train", ".", stages=[], cwd=tmp_path)
    assert list((tmp_path / "data/decoded_audio").iterdir())
    assert verdicts(tmp_path / "data") == {}


def test_audio_from_parquet_is_unpacked_once_and_goes_with_its_shard(tmp_path):
    import_into(tmp_path / "data", source := parquet_shards(tmp_path / "corpus"))
    unpacked = snapshot(tmp_path / "data/decoded_audio")
    assert len(unpacked) == 4  # the three, and the AIFF file decoded
    import_into(tmp_path / "data", source)
    assert snapshot(tmp_path / "data/decoded_audio") == unpacked
    import_into(tmp_path / "data", source.with_name("test-00000-of-00001.parquet"))
    assert len(snapshot(tmp_path / "data/decoded_audio")) == 1


def test_further_test_sets_are_named_after_their_files(tmp_path):
    files = ["first", "other.tsv", "noisy.json", "my_supervisions_eval.jsonl.gz", "clean-00000-of-00002.parquet"]
    splits = name_splits([tmp_path], None, [write(tmp_path / name, []) for name in files])
    assert list(splits) == ["train", "test", "other", "noisy", "eval", "clean"]


def test_cuts_are_cuts_whatever_their_name_and_their_custom_fields(tmp_path):
    cut = Recording.from_file(wav(tmp_path / "a.wav")).to_cut()
    cut.supervisions = [SupervisionSegment("a", "a", 0, 0.5, text="GO")]
    row = {"custom": {"audio_filepath": "b.wav", "file_name": "b.wav"}} | cut.to_dict()
    for name in ("supervisions.jsonl", "metadata.jsonl", "train.tsv", "manifest"):
        (utterance,) = read_source(write(tmp_path / name, [json.dumps(row)]), ImportOptions())
        assert (utterance.id, utterance.text, utterance.end, utterance.verdict) == ("a", "GO", 0.5, None)


def test_an_unknown_source_lists_the_known_forms(tmp_path):
    table = common_voice(tmp_path / "en")
    with pytest.raises(RecipeError, match=rf"(?s)name it: {table}\. The known forms.*Kaldi.*NeMo.*Shar"):
        read_source(tmp_path / "en", ImportOptions())
    with pytest.raises(RecipeError, match=r"(?s)any known form\. If nobody .*recipe-guard label.*Common Voice"):
        read_source(tmp_path / "en/clips", ImportOptions())
    for source in (wav(tmp_path / "a.wav"), write(tmp_path / "a.json", ['{"wav": "a.wav"}'])):
        with pytest.raises(RecipeError, match=r"(?s)any known form\. The known forms.*Common Voice"):
            read_source(source, ImportOptions())
