"""The export of wav2vec2 and its kin. Their weights are random, so scores are compared as well as words."""

import sys

import numpy as np
import pytest
import torch
from builders import speak, speech_dir, wav
from commands import run
from in_process import prepare
from tiny_wav2vec2 import publish

from recipe_guard import Recognizer
from recipe_guard.common.files import read_json
from recipe_guard.deploy.export import graphs
from recipe_guard.deploy.export.onnx_parts import Session
from recipe_guard.deploy.loading import load_model

pytestmark = pytest.mark.slow


def hide_transformers():
    sys.modules["transformers"] = None


def make_every_graph_large():
    graphs._LARGEST_FILE_BYTES = 0


@pytest.mark.parametrize(("model_type", "settings"), [("wavlm", {}), ("hubert", {"do_stable_layer_norm": True})])
@torch.no_grad()
def test_the_graph_takes_any_length(model_type, settings, tmp_path):
    publish(tmp_path, model_type, **settings)
    model, speech = load_model(tmp_path), np.float32(speak("GO LEFT YES STOP"))
    graphs.write_graph(graphs.graphs_of(model, "ctc", None)["model"], model.module, tmp_path / "ctc.onnx")
    session = Session(tmp_path / "ctc.onnx")
    for count in (100, 8079, 8080, len(speech)):
        (rows,) = model.front_end.of_audio(lambda first, last: speech[first:last], count)
        expected = model.ctc_log_probs(model.encode([torch.from_numpy(rows)], 100)[0])
        (scores,) = session.run(speech[None, :count])
        assert scores[0].shape == expected.shape
        if count > 100:  # a shorter clip is padded in another way
            np.testing.assert_allclose(scores[0], expected, atol=1e-3)


def test_it_is_proven_opens_without_transformers_and_is_fine_tuned_from(prepared, tmp_path):
    publish(base := tmp_path / "base")
    flags = "--exp-dir", base, "--data-dir", prepared, "--out-dir", (export := tmp_path / "export"), "--int8", "true"
    run("export", *flags, "--tolerance", 1000, setup=make_every_graph_large)
    record = read_json(export / "export.json")
    assert (record["status"], record["comparisons"][0]["equal"] >= 10) == ("proven", True)
    assert (export / "ctc.weights").stat().st_mode == (export / "ctc.onnx").stat().st_mode

    printed = run("transcribe", "--exp-dir", export, clip := wav(tmp_path / "clip.wav"), setup=hide_transformers).out
    assert printed == f"{clip}\t{Recognizer(base).transcribe(clip).text}\n"

    data, start = tmp_path / "data", ("--finetune-from", export)
    prepare(data, "--train", speech_dir(tmp_path / "train", 8), stages=["fbank", ("bpe", *start), ("limits", *start)])
    run("train", "--data-dir", data, "--exp-dir", tmp_path / "tuned", *start, "--num-epochs", 1, "--base-lr", 1e-12)
    torch.testing.assert_close(*(load_model(folder).module.state_dict() for folder in (tmp_path / "tuned", base)))
