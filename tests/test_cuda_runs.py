"""Whole runs on a `cuda` device, real or emulated, and what the emulated one must refuse for them to mean anything."""

import os
from pathlib import Path

import pytest
import torch
from builders import events
from commands import Process, rank_environments, run
from plugin.scripts import TOY, checkpoint, is_finite

from recipe_guard.common.files import read_json
from recipe_guard.losses import builtin
from recipe_guard.models.asr_model import AsrModel, ModelSettings
from recipe_guard.models.conformer import PRESETS, Conformer

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
needs_icefall = pytest.mark.skipif(not os.environ.get("ICEFALL_ROOT"), reason="needs ICEFALL_ROOT")
ZIPFORMER = Path(os.environ.get("ICEFALL_ROOT", ""), "egs/librispeech/ASR/zipformer")
TINY = """--num-encoder-layers 1,1 --downsampling-factor 1,2 --feedforward-dim 32,32 --num-heads 2,2 --encoder-dim 16,16
    --encoder-unmasked-dim 16,16 --cnn-module-kernel 7,7 --decoder-dim 16 --joiner-dim 16 --num-workers 0"""


@pytest.fixture
def folders(prepared, tmp_path):
    return "--data-dir", prepared, "--exp-dir", tmp_path


@pytest.fixture
def two_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return "--world-size", 2


def assert_decodes(folders, exports=True):
    exp = folders[-1]
    assert is_finite(exp / "epoch-1.pt")
    run("decode", *folders)
    assert {read_json(path)["decoded"] for path in exp.glob("decode/test/*/score.json")} == {12}
    if exports:  # so short a run leaves close calls, which any rounding tips
        run("export", *folders, "--tolerance", 1000)
        assert read_json(exp / "export/export.json")
        assert (exp / "export/encoder.onnx").exists()


def assert_only_split(exp):
    assert {(event["code"], event["action"]) for event in events(exp)} == {("out_of_memory", "split")}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_our_conformer_in_half_precision(folders, tmp_path, precision):
    done = run("train", *folders, "--num-epochs", 1, "--max-duration", 20, f"--use-{precision}", "true")
    assert f"cuda in {precision}" in done.err
    assert "Trained on 90 utterances" in done.err or "Steps skipped to lower the fp16 scale" in done.err
    assert events(tmp_path) == []
    assert_decodes(folders)


def test_our_conformer_on_two_devices_that_run_out_of_memory(folders, two_devices, tmp_path):
    limit = 0.04 if "EMULATED_CUDA_LIBRARY" in os.environ else 0.12  # cuBLAS and the allocator's blocks take their part
    done = run("train", *folders, *two_devices, "--num-epochs", 1, "--max-duration", 60, "--memory-limit", limit)
    assert "2 x cuda" in done.err
    assert "Trained on 90 utterances" in done.err
    assert_only_split(tmp_path)
    assert_decodes(folders)


@pytest.mark.parametrize("half_type", ["bfloat16", "float16"])
def test_a_recipe_in_half_precision(folders, tmp_path, half_type):
    run("icefall-train", TOY, *folders, "--num-epochs", 1, "--max-duration", 20, "--", "--half-type", half_type)
    assert checkpoint(tmp_path / "epoch-1.pt")["use_fp16"]  # by default, on this device
    assert events(tmp_path) == []
    assert_decodes(folders, exports=False)


def test_a_recipe_on_two_devices_that_run_out_of_memory(folders, two_devices, tmp_path):
    own = "--room-for", 3, "--master-port", rank_environments(2)[0]["MASTER_PORT"]
    run("icefall-train", TOY, *folders, *two_devices, "--num-epochs", 1, "--max-duration", 20, "--", *own)
    assert_only_split(tmp_path)
    first, second = (checkpoint(tmp_path / name) for name in ("epoch-1.pt", "rank-1.pt"))
    assert torch.equal(first["model"]["joiner.weight"], second["model"]["joiner.weight"])
    assert_decodes(folders, exports=False)


@needs_icefall
@pytest.mark.parametrize(("precision", "splits"), [("bf16", False), ("fp16", True)])
def test_an_accelerated_zipformer(folders, request, tmp_path, precision, splits):
    flags = (*request.getfixturevalue("two_devices"), "--memory-limit", 0.12) if splits else ()
    flags += "--num-epochs", 1, "--max-duration", 30, f"--use-{precision}", "true"
    own = *TINY.split(), "--master-port", rank_environments(2)[0]["MASTER_PORT"]
    run("icefall-train", ZIPFORMER, *folders, *flags, "--", *own)
    assert {event["action"] for event in events(tmp_path)} == ({"split"} if splits else set())
    assert_decodes(folders)


def loss_of_a_step():
    model = AsrModel(ModelSettings(PRESETS["tiny"], ("transducer", "ctc"), vocab_size=6)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        losses = model(torch.randn(2, 21, 80, device="cuda"), torch.tensor([21, 17]), [[3, 4], [5]], builtin)
    (total := sum(losses.values())).backward()
    return total.item()


def test_a_tensor_planted_on_the_wrong_device_fails_the_step(monkeypatch):
    assert 0 < loss_of_a_step() < 100
    rotation = Conformer.rotation
    monkeypatch.setattr(Conformer, "rotation", lambda self, x: rotation(self, x.cpu()))
    with pytest.raises(RuntimeError, match="same device"):
        loss_of_a_step()


def test_attention_is_kept_from_cudnn_which_plans_for_each_shape(monkeypatch):
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*arguments):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    Conformer(PRESETS["tiny"], 80, 0.1).cuda()(torch.randn(1, 21, 80).cuda(), torch.tensor([21]).cuda())
    assert allowed == [False] * PRESETS["tiny"].layers
    assert torch.backends.cuda.cudnn_sdp_enabled()


def _misuse():
    first, second = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
    for mistake, complaint in [
        (lambda: first + second, "same device"),
        (lambda: first + torch.ones(2), "same device"),
        (first.numpy, "to numpy"),
        (lambda: torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda"), "out of memory"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=complaint):
            mistake()
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        first.sum().item()


def test_the_device_refuses_what_a_gpu_does(two_devices):
    Process(_misuse).wait().expecting(0)
