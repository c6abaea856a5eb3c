import pytest
import torch

from recipe_guard.runtime import devices
from recipe_guard.runtime.failures import is_fatal, is_out_of_memory


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "could not create a primitive",
    ],
)
def test_the_libraries_failed_allocations_are_out_of_memory(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_fatal(RuntimeError(message))


def test_shapes_that_onednn_refuses_are_not_out_of_memory():
    assert not is_out_of_memory(RuntimeError("could not create a primitive descriptor for a convolution"))


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_the_default_precision_is_the_fastest_that_the_card_has(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.fastest_precision(torch.device("cuda")) == precision
    assert devices.fastest_precision(torch.device("cpu")) == "fp32"


def test_a_scripts_own_cap_on_memory_stays(monkeypatch):
    caps = []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"total_memory": 8 << 30}))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: caps.append(share))
    devices.limit_memory(torch.device("cuda"), None)
    devices.limit_memory(torch.device("cuda"), 2)
    assert caps == [0.25]
