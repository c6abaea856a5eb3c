"""Frames and tokens, as data, guards and model all count them, and how many frames a transcript needs."""

import operator
from collections.abc import Collection, Sequence

HEADS = {"transducer": ("transducer",), "ctc": ("ctc",), "both": ("transducer", "ctc")}

BLANK_ID = 0
SUBSAMPLING = 4
LONG_SECONDS = 25.0  # an utterance beyond this would pad a batch of usual ones to several times its size
SHORTEST_INPUT_FRAMES = 9  # the fewest for which `usual_output_frames` is 1
WAV2VEC2_SUBSAMPLING, WAV2VEC2_SHORTEST_FRAMES = 2, 3


def usual_output_frames(frames: int) -> int:
    """icefall's usual 4x subsampling, which this recipe's encoder has too."""
    return max(0, ((frames - 7) // 2 + 1) // 2)


def wav2vec2_output_frames(frames: int) -> int:
    """Its convolutions take a window of 25 ms every 20 ms."""
    return max(0, (frames - 1) // WAV2VEC2_SUBSAMPLING)


def length_fault(
    input_frames: int, output_frames: int, tokens: Sequence[int], heads: Collection[str]
) -> tuple[str, str] | None:
    """The code and the reason, if no alignment of the tokens to the frames exists."""
    if output_frames < 1:
        return "too_short", f"has {input_frames} frames, which leave none after subsampling. Remove the clip."
    if output_frames >= 2 * len(tokens):
        return None
    # CTC puts a blank between equal neighbours. The transducer takes one token a frame.
    repeats = sum(map(operator.eq, tokens, tokens[1:])) if "ctc" in heads else 0
    if output_frames >= len(tokens) + repeats:
        return None
    head = "CTC" if "ctc" in heads else "the transducer"
    counts = f"{len(tokens)} tokens" + (f" with {repeats} adjacent repeats" if repeats else "")
    return "infeasible", (
        f"has {output_frames} frames after subsampling, but {head} needs {len(tokens) + repeats} for its "
        f"{counts}. Check that the transcript belongs to this audio."
    )
