"""Trying kernels on a tiny input before they are trusted with a model."""

import torch
from torch import Tensor

from recipe_guard.losses.kernels import reference
from recipe_guard.losses.kernels.interface import Kernels

_BLANK_ID = 0
_CLASSES = 531, 528  # more than one block of a CUDA kernel. Triton compiles another for a multiple of 16
_FRAMES, _WIDTH = 5, 40  # wider than a warp, so that threads must wait for each other
_TOLERANCE = 1e-4


def check_against_reference(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Raise ArithmeticError if they disagree. Leaves the global random generators alone."""
    ours, expected = _results(kernels, device, dtype), _results(reference, torch.device("cpu"), dtype)
    for name, values in expected.items():
        tolerance = max(_TOLERANCE, 2 * torch.finfo(values.dtype).eps)
        found, wanted = ours[name].cpu().float(), values.float()
        if not torch.allclose(found, wanted, rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"{name} differ from the reference's by {float((found - wanted).abs().max()):.3g}.")


def _results(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    results: dict[str, Tensor] = {}
    for classes in _CLASSES:
        logits, symbols = (3 * noise(3, classes)).to(dtype), torch.tensor([7, _BLANK_ID, classes - 1], device=device)
        emit, blank, norms = kernels.score_arcs(logits, symbols, _BLANK_ID)
        gradients = kernels.logit_gradients(logits, symbols, _BLANK_ID, norms, noise(3), noise(3))
        results |= {
            f"({classes} classes) Arc scores": torch.stack([emit, blank]),
            f"({classes} classes) Gradients": gradients,
        }
    starts = torch.tensor([[0, 0, 1, 3, 3], [0, 1, 1, 2, 2]], device=device)
    for emit_takes_a_frame, longest in [(False, _WIDTH + 2), (True, _FRAMES - 1)]:
        arcs = noise(2, _FRAMES, _WIDTH), noise(2, _FRAMES, _WIDTH)
        boundary = torch.tensor([[0, 0, longest, _FRAMES], [0, 0, 2, _FRAMES - 1]], device=device)
        total, *shares = kernels.sum_alignments(*arcs, starts, boundary, emit_takes_a_frame)
        kind = "modified" if emit_takes_a_frame else "regular"
        results |= {f"Totals of the {kind} lattice": total, f"Shares of the {kind} lattice": torch.stack(shares)}
    return results
