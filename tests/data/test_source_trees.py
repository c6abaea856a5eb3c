"""Folders of audio with transcripts, subtitles or time marks among them."""

import unicodedata

import pytest
from corpus_files import outcomes, read, write


def tree(folder, files):
    """Reading a source opens no audio, so a name alone makes an audio file."""
    for name, lines in files.items():
        write(folder / name, lines)
    return folder


def test_every_file_of_a_folder_is_accounted_for(tmp_path, caplog):
    files = {"anna/take 1.WAV": [], "anna/take 1.mp3": [], "anna/take 1.TXT": ["GO"], "anna/._take 1.wav": []}
    files |= {"bare.wav": [], "bare.2.txt": ["STOP"], "binary.wav": [], "binary.txt": ["BINARY \0"], "latin.wav": []}
    files |= {"talk.wav": [], "talk.de.txt": ["LOS"], "talk.en.txt": ["GO"], "empty.wav": [], "empty.srt": []}
    (tree(tmp_path, files) / "latin.lab").write_bytes("ÉTÉ".encode("cp1252"))
    (tmp_path / "anna/loop").symlink_to(tmp_path)
    assert outcomes(tmp_path) == {
        "take_1": "GO",
        "bare": "no_transcript",
        "bare.2": "no_audio",
        "binary": "no_transcript",
        "latin": "bad_encoding",
        "talk": "repeated_id",
        "empty": "no_transcript",
    }
    take = read(tmp_path)["take_1"]
    assert (take.speaker, take.audio.path) == ("anna", f"{tmp_path}/anna/take 1.WAV")
    assert "take 1.mp3" in caplog.text


def test_a_folder_of_several_splits_is_warned_of(tmp_path, caplog):
    tree(tmp_path, {f"{split}/a.{suffix}": ["GO"] for split in ("train", "test") for suffix in ("wav", "txt")})
    assert outcomes(tmp_path / "train") == {"a": "GO"}
    assert not caplog.text
    assert outcomes(tmp_path) == {"train/a.wav": "GO", "test/a.wav": "GO"}
    assert "is read as one split" in caplog.text


def test_a_librispeech_tree_that_lacks_files(tmp_path):
    lines = ["7-1-0 GO", "7-1-1 STOP", "7-1-3 LEFT", "7-1-3 RIGHT"]
    tree(tmp_path, {"7/1/7-1.trans.txt": lines} | {f"7/1/7-1-{n}.flac": [] for n in (0, 2, 3)})
    assert outcomes(tmp_path) == {
        "7-1-0": "GO",
        "7-1-1": "no_audio",
        "7-1-2": "no_transcript",
        "7-1-3": "repeated_id",
        "7-1-3@4": "repeated_id",
    }
    assert read(tmp_path)["7-1-0"].speaker == "7"


def test_a_bad_cue_costs_only_itself(tmp_path):
    cues = [
        "00:00:01,000 --> 00:00:02,000\n{\\an8}<b>GO</b>\n\nR&amp;D &notes",
        "00:00:02,000 -> 00:00:03,000\nBROKEN ARROW",
        "00:00:04,000 --> 00:00:03,000\nBACKWARDS",
        "00:00:05,000 --> 00:00:06,000",
        "01:00:06.000 --> 01:00:07.000\n1984",
    ]
    tree(tmp_path, {"talk.mp4": [], "talk.srt": [f"{n}\n{cue}\n" for n, cue in enumerate(cues, start=1)]})
    assert outcomes(tmp_path) == {
        "talk-00001000-00002000": "GO R&D &notes",
        "talk-line-8": "bad_segment",
        "talk-00004000-00003000": "bad_segment",
        "talk-00005000-00006000": "",
        "talk-03606000-03607000": "1984",
    }
    broken = read(tmp_path)["talk-line-8"]
    assert (broken.text, broken.source, broken.seconds) == ("BROKEN ARROW", f"{tmp_path}/talk.srt:8", 0)


def test_captions_that_scroll_give_each_line_once(tmp_path):
    cues = [
        "00:00.000 --> 00:01.000 align:start position:0%\n \ngo<00:00:00.500><c> left</c>\n",
        "00:01.000 --> 00:01.010 align:start position:0%\ngo left\n \n",
        "00:01.010 --> 00:02.000 align:start position:0%\ngo left\ngo<00:00:01.500><c> left</c>\n",
    ]
    tree(tmp_path, {"talk.webm": [], "talk.en.vtt": ["WEBVTT\nKind: captions\n", *cues]})
    assert outcomes(tmp_path) == {"talk-00000000-00001000": "go left", "talk-00001010-00002000": "go left"}


def test_time_marks_of_a_call(tmp_path):
    lines = ["call A anna 0 1 <unk> GO", "call B ben 0 1 <o,f0> STOP", "call A anna 2,5 3 GO", "gone A anna 0 1 GO"]
    tree(tmp_path, {"audio/call.sph": [], "audio/other.sph": [], "text/all.stm": [*lines, "call A"]})
    expected = {
        "call-A-00000000-00001000": "<unk> GO",
        "call-B-00000000-00001000": "STOP",
        "call-A-00000000-00003000": "bad_segment",
        "gone-A-00000000-00001000": "no_audio",
        "all-5": "bad_segment",
    }
    assert outcomes(tmp_path) == expected | {"other": "no_transcript"}
    assert outcomes(tmp_path / "text/all.stm", audio_root=tmp_path / "audio") == expected
    assert [(one.channel, one.speaker) for one in read(tmp_path).values()][:2] == [(0, "anna"), (1, "ben")]


def test_captions_that_scroll_are_known_without_their_word_times(tmp_path):
    """As a downloader leaves them when it converts to SubRip."""
    cues = [
        "00:00:00,000 --> 00:00:01,000\n \ngo left",
        "00:00:01,000 --> 00:00:01,010\ngo left\n ",
        "00:00:01,010 --> 00:00:02,000\ngo left\nthen stop",
        "00:00:02,000 --> 00:00:02,010\nthen stop\n ",
        "00:00:02,010 --> 00:00:03,000\nthen stop\nyes",
    ]
    repeats = [f"00:00:0{n},000 --> 00:00:0{n + 1},000\nno" for n in range(3)]
    for name, lines in {"talk": cues, "drill": repeats}.items():
        tree(tmp_path, {f"{name}.mp4": [], f"{name}.srt": [f"{n}\n{cue}\n" for n, cue in enumerate(lines, start=1)]})
    assert list(outcomes(tmp_path).values()) == ["no", "no", "no", "go left", "then stop", "yes"]


def test_a_time_of_doubtful_meaning_is_not_guessed(tmp_path):
    tree(tmp_path, {"talk.wav": [], "talk.srt": ["1", "00:00:01,5 --> 00:00:02,50", "GO"]})
    assert outcomes(tmp_path) == {"talk-line-2": "bad_segment"}


def test_times_before_the_words_are_not_taken_for_words(tmp_path):
    files = {
        "timit.TXT": ["0 46797 She had 2 suits."],
        "htk.lab": ["0 1200000 sil", "1200000 5000000 go"],
        "audacity.txt": ["0.500000\t2.000000\tgo left"],
        "whisper.txt": ["[00:00.000 --> 00:02.000]  go left"],
        "count.txt": ["0 1 2 go"],
        "years.txt": ["1914 1918 war"],
    }
    tree(tmp_path, files | {f"{name.partition('.')[0]}.wav": [] for name in files})
    timed = dict.fromkeys(["htk", "audacity", "whisper"], "bad_row")
    assert outcomes(tmp_path) == timed | {"timit": "She had 2 suits.", "count": "0 1 2 go", "years": "1914 1918 war"}


@pytest.mark.parametrize(
    "files",
    [
        {"café.txt": ["GO"]},
        {"metadata.csv": ["file_name,text", "café.wav,GO"]},
        {"all.trans.txt": ["café GO"]},
        {"wav.scp": [unicodedata.normalize("NFD", "café café.wav")], "text": ["café GO"]},
    ],
)
def test_a_file_name_from_a_mac_matches_the_name_as_typed(tmp_path, files):
    audio = write(tmp_path / unicodedata.normalize("NFD", "café.wav"), [])
    (utterance,) = read(tree(tmp_path, files)).values()
    assert (utterance.text, utterance.verdict, utterance.audio.path) == ("GO", None, str(audio))


def test_subtitles_with_an_empty_line_after_each_line(tmp_path):
    """As a second conversion of the line endings leaves them."""
    lines = ["1", "00:00:01,000 --> 00:00:02,000", "GO", "LEFT", "", "2", "00:00:03,000 --> 00:00:04,000", "1984"]
    tree(tmp_path, {"talk.wav": [], "talk.srt": [f"{line}\r\r" for line in lines]})
    assert outcomes(tmp_path) == {"talk-00001000-00002000": "GO LEFT", "talk-00003000-00004000": "1984"}


def test_transcripts_in_a_tree_of_their_own(tmp_path):
    files = {"wav/anna/a.wav": [], "txt/anna/a.txt": ["GO"], "wav/anna/bare.wav": []}
    files |= {"wav/anna/twice.wav": [], "txt/anna/twice.txt": ["STOP"], "txt/ben/twice.txt": ["LEFT"]}
    found = outcomes(tree(tmp_path, files))
    assert (found.pop("a"), found.pop("bare")) == ("GO", "no_transcript")
    assert sorted(found.values()) == ["no_audio", "no_audio", "no_transcript"]
    assert read(tmp_path)["a"].speaker == "anna"


def test_among_pairs_a_transcript_takes_no_audio_from_another_folder(tmp_path):
    tree(tmp_path, {"anna/1.wav": [], "anna/1.txt": ["GO"], "anna/2.txt": ["STOP"], "ben/2.wav": []})
    assert sorted(outcomes(tmp_path).values()) == ["GO", "no_audio", "no_transcript"]


def test_of_libritts_two_transcripts_the_spoken_one_is_used(tmp_path):
    tree(tmp_path, {"a.wav": [], "a.original.txt": ["Dr. No"], "a.normalized.txt": ["Doctor No"]})
    assert outcomes(tmp_path) == {"a": "Doctor No"}


def test_an_experiment_inside_the_corpus_is_not_read_as_part_of_it(tmp_path):
    tree(tmp_path, {"a.wav": [], "a.txt": ["GO"], "exp/history.jsonl": [], "exp/decode/test/hyp.txt": ["a GO"]})
    assert outcomes(tmp_path) == {"a": "GO"}
