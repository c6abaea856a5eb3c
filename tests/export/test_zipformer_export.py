"""The export of icefall's Zipformer. Its weights are random, so scores are compared as well as words."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from builders import speak
from commands import run

from recipe_guard import Recognizer
from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.audio.fbank import fbank
from recipe_guard.deploy.export.sherpa import SherpaProcess
from recipe_guard.deploy.loading import load_model
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.plugin.plan import PlannedFlags
from recipe_guard.plugin.trained.icefall_model import RecipeModules

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("ICEFALL_ROOT"), reason="needs ICEFALL_ROOT")]
SCRIPT = Path(os.environ.get("ICEFALL_ROOT", ""), "egs/librispeech/ASR/zipformer/train.py")
FLAGS = """--num-encoder-layers 1,1 --downsampling-factor 1,4 --feedforward-dim 32,32 --num-heads 2,1
    --encoder-dim 16,32 --encoder-unmasked-dim 16,16 --cnn-module-kernel 7,5 --query-head-dim 8 --value-head-dim 4
    --pos-dim 8 --decoder-dim 16 --joiner-dim 16 --use-ctc 1"""


def untrained(exp, data, *flags):
    exp.mkdir()
    tokenizer = Tokenizer.load(shutil.copy(data / "lang_bpe/bpe.model", exp / "bpe.model"))
    modules = RecipeModules(SCRIPT)
    train = modules.get("train")
    params = train.get_params()
    params.update(vars(train.get_parser().parse_args([*FLAGS.split(), *flags])), blank_id=0, vocab_size=len(tokenizer))
    torch.manual_seed(0)
    with modules.importable():
        weights = train.get_model(params).state_dict()
    for name, weight in weights.items():
        if name.startswith("encoder.") and weight.dim() > 1:  # as it is, a layer starts close to the identity
            weight.normal_(std=weight[0].numel() ** -0.5)
        if name.endswith(("output_linear.bias", "ctc_output.1.bias")):
            weight[1:3] = -100  # sherpa-onnx spells <sos/eos> and <unk> in its own way
    torch.save({**params, "env_info": None, "model": weights}, exp / "epoch-1.pt")
    write_json(exp / "recipe.json", {"script": str(SCRIPT)})
    return exp


def export(exp, data, *flags):
    """Random weights make many close calls, which the noise of compressed features tips."""
    done = run("export", "--exp-dir", exp, "--data-dir", data, "--tolerance", 1000, *flags)
    session = onnxruntime.InferenceSession(exp / "export/ctc.onnx")
    return read_json(exp / "export/export.json"), session, done.out.partition("at any rate:")[2]


def checkpoints_scores(model, *features):
    with torch.no_grad():
        batch = torch.tensor(np.stack(features))
        return model.ctc_log_probs(model.forward_encoder(batch, torch.tensor([batch.size(1)] * len(batch)))[0]).numpy()


@torch.no_grad()
def assert_stands_in_for(exp, tmp_path, chunk_size=None, left_context_frames=None):
    """Its export has the same scores under both heads, and gives fine-tuning the same flags and weights."""
    moved = shutil.copytree(exp / "export", tmp_path / "moved")
    features = [torch.from_numpy(fbank(np.float32(speak(text)))) for text in ("GO LEFT YES", "STOP")]

    def scores(folder):
        model = load_model(folder)
        encoded = torch.cat(model.encode(features, 100, model.streaming(chunk_size, left_context_frames)))
        head, contexts = model.transducer, torch.tensor([[0, 0], [0, 5], [5, 7]])
        decoded = head.decoder_projection(head.decoder(contexts))
        return model.ctc_log_probs(encoded), head.joiner(head.encoder_projection(encoded)[:, None], decoded)

    def start_of_finetuning(folder):
        planned = PlannedFlags.of_base(Finetuning(folder), None, SCRIPT, exp / "bpe.model")
        return planned, Finetuning(folder).average().load()["model"]

    torch.testing.assert_close(scores(moved), scores(exp), atol=1e-3, rtol=0)
    (flags, weights), (own_flags, own_weights) = map(start_of_finetuning, (moved, exp))
    assert flags == own_flags
    torch.testing.assert_close(weights, own_weights)


def test_whole_utterances_of_any_length(prepared, tmp_path):
    record, session, _ = export(exp := untrained(tmp_path / "exp", prepared), prepared)
    assert (record["status"], record["streaming"]) == ("proven", None)
    assert [(each["head"], each["equal"] >= 9) for each in record["comparisons"]] == [
        ("transducer", True),
        ("ctc", True),
    ]
    assert_stands_in_for(exp, tmp_path)
    model, speech = load_model(exp), np.tile(fbank(np.float32(speak("GO LEFT YES"))), (40, 1))
    for frames in (*range(9, 26), 4100):  # each remainder of the downsampling, and beyond the table of positions
        scores = session.run(None, {"x": speech[None, :frames], "x_lens": [frames]})[0]
        np.testing.assert_allclose(scores, checkpoints_scores(model, speech[:frames]), atol=1e-3)


def test_a_causal_model_streams(prepared, tmp_path):
    exp = untrained(tmp_path / "exp", prepared, "--causal", "1")
    record, session, lines = export(exp, prepared, "--chunk-size", 8, "--left-context-frames", 20)
    assert (record["status"], record["streaming"]) == ("proven", {"chunk_size": 8, "left_context_frames": 16})
    assert_stands_in_for(exp, tmp_path, 8, 16)

    model, samples = load_model(exp), np.float32(speak("GO LEFT YES STOP RIGHT"))
    for recognizer in map(Recognizer, (exp, exp / "export")):
        stream = recognizer.stream()
        for piece in np.array_split(samples, 7):
            stream.accept(piece)
        assert stream.finish().text == recognizer.transcribe(samples).text != ""
    for sizes, message in (((6, 64), "a multiple of 4"), ((4, 4), "at least 8")):
        with pytest.raises(UsageError, match=message):
            model.streaming(*sizes)
    streaming, batch = model.streaming(8, 16), np.stack([fbank(samples), fbank(samples[::-1].copy())])
    states, chunks = {name: state.numpy() for name, state, _ in streaming.first_states(2)}, []
    for start in range(0, batch.shape[1] - streaming.input_frames, 16):
        scores, *new = session.run(None, {"x": batch[:, start : start + streaming.input_frames]} | states)
        states = dict(zip(states, new, strict=True))
        chunks.append(scores)
    streamed = np.concatenate(chunks, 1)
    np.testing.assert_allclose(streamed, checkpoints_scores(model, *batch)[:, : streamed.shape[1]], atol=1e-3)

    # An untrained model spells silence too, so the ends differ.
    labels = torch.tensor(streamed[0].argmax(1)).unique_consecutive()
    beginning = model.tokenizer.decode(labels[labels != 0].tolist())
    with closing(SherpaProcess("ctc", lines)) as sherpa:
        assert len(beginning) > 10
        assert sherpa.transcribe(samples, "speech")[0].startswith(beginning)
