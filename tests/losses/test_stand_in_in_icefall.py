import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import ROOT

ICEFALL = os.environ.get("ICEFALL_ROOT")
TINY = {
    "zipformer": """--use-ctc 1 --downsampling-factor 1,2 --feedforward-dim 64,64 --num-heads 2,2 --encoder-dim 32,32
        --encoder-unmasked-dim 32,32 --cnn-module-kernel 7,7 --query-head-dim 8 --value-head-dim 4 --pos-dim 8""",
    "pruned_transducer_stateless7_streaming": """--feedforward-dims 64,64 --nhead 2,2 --encoder-dims 32,32
        --attention-dims 16,16 --encoder-unmasked-dims 32,32 --zipformer-downsampling-factors 1,2
        --cnn-module-kernels 7,7""",
}


def step(recipe, library, out):
    flags = f"--num-encoder-layers 1,1 --decoder-dim 32 --joiner-dim 32 {TINY[recipe]}".split()
    script, folder = Path(__file__).with_name("icefall_step.py"), Path(ICEFALL, "egs/librispeech/ASR", recipe)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ICEFALL}"}
    command = [sys.executable, "-B", script, folder, library, out, *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return torch.load(out)


@pytest.mark.k2
@pytest.mark.skipif(not ICEFALL, reason="needs ICEFALL_ROOT, a checkout of icefall")
@pytest.mark.parametrize("recipe", TINY)
def test_losses_and_gradients_match_the_real_k2s(recipe, tmp_path):
    ours, theirs = (step(recipe, library, tmp_path / f"{library}.pt") for library in ("stand-in", "real"))
    assert (ours["stand_in"], theirs["stand_in"]) == (True, False)
    torch.testing.assert_close(ours["losses"], theirs["losses"], rtol=1e-4, atol=0)
    assert ours["gradients"].keys() == theirs["gradients"].keys()
    for name, gradient in theirs["gradients"].items():
        # The floor is for the few gradients that are a small remainder of large terms, and so mostly rounding.
        tolerance = 1e-4 * float(gradient.abs().max()) + 1e-5
        assert (ours["gradients"][name] - gradient).abs().max() <= tolerance, name
