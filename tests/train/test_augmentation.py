import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import assert_same_weights, speak, wav, weights
from commands import run
from scipy.ndimage import uniform_filter

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.audio.fbank import fbank
from recipe_guard.experiment.folder import Experiment
from recipe_guard.loading.augmentation.augmenter import Augmenter
from recipe_guard.loading.augmentation.conditions import Background, Conditions, Odds
from recipe_guard.loading.augmentation.options import AugmentOptions
from recipe_guard.loading.augmentation.synthetic import NOISES, ROOMS

SPEECH = speak("GO LEFT YES STOP").astype(np.float32)
FEATURES = fbank(SPEECH)
FLAT = np.zeros(80, np.float32)
HISS = np.random.default_rng(0).standard_normal(16000) / 10
RINGING = HISS * np.exp(-np.arange(16000) / 1000)


def batch_of(lengths, rows=FEATURES):
    inputs = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[:length]) for length in lengths], batch_first=True)
    return {"inputs": inputs, "supervisions": {"text": ["GO"] * len(lengths), "num_frames": torch.tensor(lengths)}}


def decibels(samples):
    return 10 * np.log10(np.square(samples).mean())


@pytest.mark.parametrize(
    "conditions",
    [
        Conditions(channel=FLAT - 30),
        Conditions(speed=1.1, place=0.5),
        Conditions(room=ROOMS[3]),
        Conditions(backgrounds=[Background(NOISES[3], 0, FLAT, 5)]),
        Conditions(backgrounds=[Background(NOISES[0], 0, FLAT, 5)], is_replaced=True),
        Conditions(speed=1.5, is_reversed=True),
    ],
    ids=["quiet", "fast", "room", "noise", "replaced", "garbled"],
)
def test_fbank_changes_as_it_would_with_the_audio(conditions):
    truth = fbank(conditions.on_waveform(SPEECH, len(SPEECH)))
    changed = conditions.on_fbank(FEATURES, len(FEATURES))
    # Smoothed, since fbank knows nothing of the phases, on which a single cell depends.
    error, change = (np.abs(uniform_filter(each - truth, 5)).mean() for each in (changed, FEATURES))
    assert error < 0.4 * change


def test_noise_and_gain_have_the_decibels_that_were_drawn():
    noisy = Conditions(backgrounds=[Background(NOISES[1], 0.3, FLAT, 12)]).on_waveform(SPEECH, len(SPEECH))
    assert decibels(SPEECH) - decibels(noisy - SPEECH) == pytest.approx(12, abs=0.1)
    quiet = Conditions(channel=FLAT - 30).on_waveform(SPEECH, len(SPEECH))
    assert decibels(SPEECH) - decibels(quiet) == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_only_the_share_of_utterances_is_changed(share):
    plain, heard = batch_of([20] * 600), Augmenter(share=share)(batch_of([20] * 600), 0)
    is_changed = (plain["inputs"] - heard["inputs"]).abs().amax((1, 2)) > 0
    assert is_changed.float().mean() == pytest.approx(share, abs=0.07)


@pytest.mark.parametrize("rows", [FEATURES, SPEECH[:16000].reshape(-1, 160)], ids=["fbank", "waveform"])
@pytest.mark.also_with_k2
def test_a_batch_keeps_its_shape_and_a_transcript_keeps_its_frames(rows):
    lengths, wordless = [100, 90, 60, 9], 0
    for seed in range(20):
        batch = Augmenter()(batch_of(lengths, rows), seed)
        assert batch["inputs"].shape == (4, 100, rows.shape[1])
        assert batch["inputs"].isfinite().all()
        assert all(old <= new <= 100 for old, new in zip(lengths, batch["supervisions"]["num_frames"], strict=True))
        assert [not text for text in batch["supervisions"]["text"]] == batch["is_noise"]
        wordless += sum(batch["is_noise"])
    assert 0 < wordless < 25
    assert batch["inputs"].equal(Augmenter()(batch_of(lengths, rows), seed)["inputs"])
    assert not batch["inputs"].equal(Augmenter()(batch_of(lengths, rows), seed - 1)["inputs"])


def test_a_batch_always_keeps_some_words_and_its_faults(monkeypatch):
    draw = Conditions.draw
    monkeypatch.setattr(Conditions, "draw", lambda rng, odds, *rest: draw(rng, Odds(wordless=odds.wordless > 0), *rest))
    assert Augmenter()(batch_of([50, 50, 50]), 0)["supervisions"]["text"] == ["", "", "GO"]
    faulty = batch_of([50, 50, 50])
    faulty["inputs"][0, 7, 7] = float("nan")
    batch = Augmenter()(faulty, 0)
    assert (batch["is_noise"][0], int(batch["inputs"].isnan().sum())) == (False, 1)


def test_recorded_noises_and_rooms_are_heard_in_any_format(tmp_path, caplog):
    whistle = np.sin(2 * np.pi * 5000 * np.arange(44100) / 44100) / 1000
    wav(tmp_path / "musan/noise/whistle.flac", np.stack([whistle, -whistle], axis=1), 44100)
    wav(tmp_path / "musan/speech/talk.wav")
    (tmp_path / "musan/noise/broken.wav").write_text("not audio")
    wav(tmp_path / "rooms/hall.wav", np.pad(RINGING, (800, 0)))
    wav(tmp_path / "rooms/isotropic.wav", HISS)
    wav(tmp_path / "rooms/silent.wav", HISS * 0)
    options = AugmentOptions(noise=(tmp_path / "musan",), rir=(tmp_path / "rooms",))
    augmenter = Augmenter.of(options, Experiment(tmp_path / "exp"))
    assert "broken.wav" in caplog.text
    assert augmenter == Augmenter.of(options, Experiment(tmp_path / "exp"))
    (noise, talk), (hall,) = augmenter.noises, augmenter.rooms
    assert (
        noise.power(300, 0.5).mean(0).argmax() == fbank(np.sin(np.arange(1600, dtype="f") * np.pi * 5 / 8))[5].argmax()
    )
    assert np.abs(hall.response()[:20]).max() > 0.05  # the delay is gone

    rng = np.random.default_rng(0)
    drawn = [Conditions.draw(rng, Odds(wordless=0.5), augmenter.noises, augmenter.rooms) for _ in range(200)]
    heard = {(each.noise, one.is_wordless) for one in drawn for each in one.backgrounds}
    assert {(noise, False), (noise, True), (talk, False)} <= heard
    assert (talk, True) not in heard
    assert hall in {one.room for one in drawn}

    shutil.rmtree(tmp_path / "musan/speech")  # in the middle of a run
    shutil.rmtree(tmp_path / "rooms")
    lost = Conditions(room=hall, backgrounds=[Background(talk, 0, FLAT, 0)], is_rounded=False)
    np.testing.assert_allclose(lost.on_fbank(FEATURES, len(FEATURES)), FEATURES, atol=1e-4)
    assert "talk.wav is damaged or gone" in caplog.text
    with pytest.raises(RecipeError, match="holds no noise"):
        Augmenter.of(replace(options, noise=(tmp_path / "exp/.remembered",)), Experiment(tmp_path / "exp"))


@pytest.mark.slow
def test_a_run_is_augmented_as_it_began(prepared, tmp_path):
    wav(tmp_path / "noises/hiss.wav", HISS)

    def train(name, epochs, *flags, **expected):
        usual = "--model", "ctc", "--max-duration", 30, "--warm-step", 0, "--tensorboard", "false"
        places = "--data-dir", prepared, "--exp-dir", tmp_path / name
        return run("train", *places, *usual, "--num-epochs", epochs, *flags, **expected).err

    def second_epoch(name, *flags):
        train(name, 2, *flags)
        return weights(tmp_path / name / "epoch-2.pt")

    train("plain", 1, "--augment", "false")
    # As an earlier release left it.
    earlier = shutil.copytree(tmp_path / "plain", tmp_path / "earlier")
    checkpoint, record = torch.load(earlier / "epoch-1.pt"), read_json(earlier / "made_from.json")
    for stored in (checkpoint["plan"], record["options"], record["chosen"]):
        del stored["augment"]
    torch.save(checkpoint, earlier / "epoch-1.pt")
    write_json(earlier / "made_from.json", record)
    for name in ("guarded", "unguarded"):
        shutil.copytree(earlier, tmp_path / name)

    assert "with --augment false, not true" in train("earlier", 1, "--augment", "true", code=1)
    assert_same_weights(second_epoch("earlier"), plain := second_epoch("plain", "--augment", "false"))
    noise = "--noise", tmp_path / "noises"
    augmented = second_epoch("guarded", *noise)
    assert not augmented["ctc.weight"].equal(plain["ctc.weight"])
    assert_same_weights(augmented, second_epoch("unguarded", *noise, "--guards", "false", "--num-workers", 1))


@pytest.mark.slow
def test_a_short_run_hears_the_users_noise(prepared, tmp_path):
    flags = "--model", "ctc", "--num-epochs", 1, "--noise", wav(tmp_path / "noises/hiss.wav", HISS).parent
    run("train", "--data-dir", prepared, "--exp-dir", tmp_path / "exp", "--tensorboard", "false", *flags)
    assert read_json(tmp_path / "exp/made_from.json")["chosen"]["augment"] is True
