"""The numba loops behind `cpu`. Each takes one integer, then arrays that share their first dimension."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32, int32
from numpy.typing import NDArray

Floats = NDArray[float32]
Indices = NDArray[np.int64]

_IMPOSSIBLE = -math.inf
_NEGLIGIBLE_SHARE = 1e-20  # dropped, or gradients fill with denormals, which slow every later layer

_LOG2_E, _LN_2 = float32(1 / math.log(2)), float32(math.log(2))
_ROUNDER = float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
_LEAST_EXPONENT = float32(-87.0)  # of a normal float32
_TAYLOR = tuple(float32(1 / math.factorial(power)) for power in range(6, -1, -1))


def _compiled(signature: str, *liberties: str) -> Callable[[Callable[..., Any]], Any]:
    """`liberties` are LLVM's fast-math flags. Never all of them: those assume that there is no NaN or infinity."""

    def compile_now(function: Callable[..., Any]) -> Any:
        options = {"nogil": True, "fastmath": set(liberties), "error_model": "numpy"}
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except Exception:  # nowhere to write, a full disk or a damaged cache; a fault of the code is raised again
            return numba.njit(signature, **options)(function)

    return compile_now


@_compiled("f4(f4)", "contract")
def _exp(x: float32) -> float32:
    """For x up to 88, to a few parts in ten million. Unlike libm's, a loop around it becomes vector code."""
    rounded = float32(x * _LOG2_E + _ROUNDER)
    rest = x - (rounded - _ROUNDER) * _LN_2
    series = _TAYLOR[0]
    for coefficient in _TAYLOR[1:]:
        series = series * rest + coefficient
    power_of_two = int32((rounded.view(int32) + 127) << 23).view(float32)
    return float32(0) if x < _LEAST_EXPONENT else series * power_of_two


@_compiled("i4(i4)")
def _in_order(bits: int32) -> int32:
    """A float's bits as an integer that sorts as the float does, and back again."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@_compiled("f4(f4[::1])", "contract", "reassoc")
def _log_sum_exp(row: Floats) -> float32:
    # The maximum is taken of integers: over floats that may be NaN, LLVM will not vectorise it.
    greatest = int32(-(2**31))
    for c in range(len(row)):
        greatest = max(greatest, _in_order(float32(row[c]).view(int32)))
    peak = int32(_in_order(greatest)).view(float32)
    total = float32(0)
    for c in range(len(row)):
        total += _exp(row[c] - peak)
    return peak + np.log(total)


@_compiled("void(i8, f4[:, ::1], i8[::1], f4[::1], f4[::1], f4[::1])")
def score_arcs(blank_id: int, logits: Floats, symbols: Indices, emit: Floats, blank: Floats, norms: Floats) -> None:
    for n in range(len(logits)):
        norms[n] = _log_sum_exp(logits[n])
        emit[n] = logits[n, symbols[n]] - norms[n]
        blank[n] = logits[n, blank_id] - norms[n]


@_compiled("void(i8, f4[:, ::1], i8[::1], f4[::1], f4[::1], f4[::1], f4[:, ::1])")
def logit_gradients(
    blank_id: int, logits: Floats, symbols: Indices, norms: Floats, emit_grad: Floats, blank_grad: Floats, out: Floats
) -> None:
    for n in range(len(logits)):
        row, gradient, norm, weight = logits[n], out[n], norms[n], -(emit_grad[n] + blank_grad[n])
        for c in range(len(row)):
            gradient[c] = weight * _exp(row[c] - norm)
        gradient[symbols[n]] += emit_grad[n]
        gradient[blank_id] += blank_grad[n]


@_compiled("UniTuple(f8, 3)(f8, f8)")
def _choose(by_emit: float, by_blank: float) -> tuple[float, float, float]:
    """The log of the sum of two scores, and the part of that sum which each makes up."""
    if by_emit == _IMPOSSIBLE and by_blank == _IMPOSSIBLE:
        return _IMPOSSIBLE, 0.0, 0.0
    odds = math.exp(-abs(by_emit - by_blank))
    gain, greater = math.log(1.0 + odds), 1.0 / (1.0 + odds)
    if by_emit > by_blank:
        return by_emit + gain, greater, odds * greater
    return by_blank + gain, odds * greater, greater


@_compiled("void(i8, f4[:, :, ::1], f4[:, :, ::1], i8[:, ::1], i8[:, ::1], f4[::1], f4[:, :, ::1], f4[:, :, ::1])")
def sum_alignments(
    frames_per_emit: int,
    emit: Floats,
    blank: Floats,
    starts: Indices,
    boundary: Indices,
    totals: Floats,
    emit_share: Floats,
    blank_share: Floats,
) -> None:
    """A sweep from the end sums the paths, and leaves in the shares how likely each arc is from its own cell.

    A sweep from the start then lets the whole of the probability flow along those odds, which takes no logarithms.
    """
    width = blank.shape[2]
    for b in range(len(blank)):
        first_s, first_t, last_s, last_t = boundary[b]

        # Two frames at a time, in double precision: the odds are small differences of sums in the thousands.
        now, later = np.full(last_s + 2, _IMPOSSIBLE), np.full(last_s + 2, _IMPOSSIBLE)
        now[last_s] = 0.0
        for t in range(last_t - 1, first_t - 1, -1):
            now, later = later, now
            now[:] = _IMPOSSIBLE
            after_emit, start = later if frames_per_emit else now, starts[b, t]
            for s in range(min(last_s, start + width - 1), max(first_s, start) - 1, -1):
                cell = b, t, s - start
                by_emit = emit[cell] + after_emit[s + 1] if s < last_s else _IMPOSSIBLE
                now[s], emit_share[cell], blank_share[cell] = _choose(by_emit, blank[cell] + later[s])
        totals[b] = now[first_s]

        later[:] = 0.0
        later[first_s] = 1.0
        for t in range(first_t, last_t):
            now, later = later, now
            later[:] = 0.0
            after_emit, start = later if frames_per_emit else now, starts[b, t]
            for s in range(max(first_s, start), min(last_s, start + width - 1) + 1):
                cell = b, t, s - start
                arriving = 0.0 if now[s] < _NEGLIGIBLE_SHARE else now[s]
                emitted, stayed = arriving * emit_share[cell], arriving * blank_share[cell]
                after_emit[s + 1] += emitted
                later[s] += stayed
                emit_share[cell], blank_share[cell] = emitted, stayed
