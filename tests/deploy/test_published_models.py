"""Models of wav2vec2's kind, straight from the folders that transformers saves."""

import json
import os

import numpy as np
import pytest
import torch
from builders import speak
from tiny_wav2vec2 import VOCABULARY, publish

from recipe_guard import Recognizer
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.deploy.loading import load_model
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.experiment.published import alphabet_of

STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}


def rows_of(text):
    samples = torch.tensor(speak(text), dtype=torch.float32)
    return samples[: len(samples) // 160 * 160].view(-1, 160)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", STABLE),  # XLS-R
        ("wav2vec2", STABLE | {"adapter_attn_dim": 8}),  # MMS
        ("hubert", {}),
        ("wavlm", {}),
        ("unispeech", {}),
        ("unispeech-sat", {}),
    ],
)
@torch.no_grad()
def test_in_a_padded_batch_it_scores_each_token_as_transformers_does_alone(tmp_path, model_type, settings):
    published, model = publish(tmp_path, model_type, **settings), load_model(tmp_path)
    renamed = {"<blk>": "[PAD]", "▁": "|"}
    tokens, rows = zip(
        *[
            (token, VOCABULARY.index(name))
            for token, piece in enumerate(model.tokenizer.pieces)
            if (name := renamed.get(piece, piece)) in VOCABULARY
        ],
        strict=True,
    )
    assert len(tokens) == len(VOCABULARY) - 1  # all but [UNK]
    utterances = [rows_of("GO LEFT STOP"), rows_of("YES") / 100]
    for samples, encoded in zip(utterances, model.encode(utterances, 100), strict=True):
        normalized = ((samples - samples.mean()) / samples.std(unbiased=False)).view(1, -1)
        expected = published(normalized).logits[0, :, rows].log_softmax(1)
        torch.testing.assert_close(model.ctc_log_probs(encoded)[:, tokens].log_softmax(1), expected, atol=1e-4, rtol=0)


def test_a_recognizer_takes_the_folder_and_any_length(tmp_path):
    published = publish(tmp_path)
    published.lm_head.bias.data[VOCABULARY.index("Q")] = 100
    published.save_pretrained(tmp_path)
    clips = [speak(), np.zeros(50), np.tile(speak(), 40)]
    transcripts = Recognizer(tmp_path).transcribe(clips)
    assert [set(each.text) for each in transcripts] == [{"Q"}] * 3
    assert all(0 <= word.start <= word.end <= len(clips[2]) / 16000 for word in transcripts[2].words)


def test_the_alphabet_of_mms_is_that_of_its_language_and_phonemes_are_none(tmp_path):
    publish(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({"deu": {"ß": 1}, "fra": {"<pad>": 0, "|": 2, "é": 1}}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"target_lang": "fra"}))
    assert alphabet_of(tmp_path) == {"<blk>": 0, "▁": 2, "é": 1}
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "a": 1, "aɪ": 2}))
    assert alphabet_of(tmp_path) == {}


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_the_folder_runs_and_an_honest_pickle_opens(tmp_path):
    weights, sprung = publish(tmp_path).state_dict(), tmp_path / "sprung"
    (tmp_path / "own.py").write_text(f"import os; os.mkdir({str(sprung)!r})")
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCTC"), "own.Own")
    edit(tmp_path / "config.json", auto_map=classes, attn_implementation="own", _name_or_path=str(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    model = load_model(tmp_path)
    assert torch.equal(model.module.ctc.weight[0], weights["lm_head.weight"][-1])
    assert "own" not in str(model.module.settings).replace(str(tmp_path), "own")

    torch.save(weights | {"trap": Trap(sprung)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(RecipeError, match="do not open"):
        load_model(tmp_path)
    assert not sprung.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "whisper"}, "is of the type whisper.*recipe-guard label"),
        ({"conv_stride": [20, 4, 2]}, "50 frames a second"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_with_the_options(tmp_path, changes, message):
    publish(tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(UsageError, match=message):
        Finetuning(tmp_path)


def test_no_weight_stays_random_and_a_model_without_a_head_does_not_transcribe(tmp_path):
    publish(tmp_path / "whole")
    edit(tmp_path / "whole/config.json", num_hidden_layers=3)
    with pytest.raises(RecipeError, match=r"leave unset wav2vec2\.encoder\.layers\.2"):
        load_model(tmp_path / "whole")
    publish(tmp_path / "headless", has_head=False)
    with pytest.raises(UsageError, match=r"writes no text.*--finetune-from"):
        load_model(tmp_path / "headless")
