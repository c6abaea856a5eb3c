"""What a training step costs one CPU thread. Each side has a process of its own, and they take turns, step by step."""

import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from recipe_guard.plugin.script.patching import Checklist, Script
from recipe_guard.plugin.shapes import SIZES

_WARM_UP_STEPS, _TIMED_STEPS = 2, 7
_UTTERANCES, _FRAMES = 4, 350  # 14 s of audio
_READ_UTTERANCES, _READ_FRAMES = 7, 1400  # the usual batch of Mini LibriSpeech on a CPU
_BATCH_COUNT = 2000  # halfway through the warm-up of a Zipformer's schedules
_FRAMES_PER_TOKEN = 25

Step = Callable[[int], object]  # trains on a batch of so many frames


def zipformer(_: Path) -> Iterator[str]:
    """icefall's unmodified model and optimizer, with and without `--accelerate`."""
    if "ICEFALL_ROOT" not in os.environ:
        yield "needs ICEFALL_ROOT, a checkout of icefall"
        return
    for size in ("tiny", "small"):
        stock, ours = in_turns((_zipformer_step, size, False), (_zipformer_step, size, True))
        yield f"{size}: stock {stock:.2f} s a step, accelerated {ours:.2f} s, {stock / ours:.2f} times as fast"


def _zipformer_step(size: str, is_accelerated: bool) -> Step:
    from recipe_guard.plugin.accelerate import accelerate

    script = Script(Path(os.environ["ICEFALL_ROOT"], "egs/librispeech/ASR/zipformer/train.py"), "auto")
    if is_accelerated:
        accelerate(script, Checklist(""))
    train, flags = script.module, [str(word) for pair in SIZES[size].items() for word in pair]
    params = train.get_params()
    params.update(vars(train.get_parser().parse_args(flags)), blank_id=0, vocab_size=500, spec_aug_time_warp_factor=0)
    model = train.get_model(params)
    train.set_batch_count(model, _BATCH_COUNT)
    optimizer = train.ScaledAdam(model.named_parameters(), lr=0.003, clipping_scale=2.0)
    tokenizer = SimpleNamespace(encode=lambda texts, out_type: texts)

    def step(frames: int) -> None:
        lengths = frames - 3 * torch.arange(_UTTERANCES)
        tokens = torch.randint(1, params.vocab_size, (_UTTERANCES, frames // _FRAMES_PER_TOKEN)).tolist()
        batch = {
            "inputs": torch.randn(_UTTERANCES, frames, 80),
            "supervisions": {"num_frames": lengths, "text": tokens},
        }
        train.compute_loss(params=params, model=model, sp=tokenizer, batch=batch, is_training=True)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def conformer(_: Path) -> Iterator[str]:
    """Our default model for a few hours of read speech, beside that of another checkout, which PEER_ROOT names."""
    if "PEER_ROOT" not in os.environ:
        yield "needs PEER_ROOT, a checkout of the version to compare with"
        return
    sides = [(_conformer_step, os.environ["PEER_ROOT"]), (_conformer_step, str(Path(__file__).parents[1]))]
    peer, ours = in_turns(*sides, frames=_READ_FRAMES)
    yield f"the peer {peer:.3f} s a step, ours {ours:.3f} s, {peer / ours:.2f} times as fast"


def _conformer_step(root: str) -> Step:
    for name in [name for name in sys.modules if name.partition(".")[0] == "recipe_guard"]:
        del sys.modules[name]
    sys.path.insert(0, root)
    from recipe_guard.losses import builtin
    from recipe_guard.models.asr_model import AsrModel, ModelSettings
    from recipe_guard.models.conformer import Size
    from recipe_guard.runtime.devices import own_device

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with own_device():  # as training does
        torch.set_flush_denormal(True)
    model = AsrModel(ModelSettings(Size(96, 3, 4, 192, 15, 16, 96), ("transducer", "ctc"), vocab_size=500))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(frames: int) -> None:
        lengths = frames - 9 * torch.arange(_READ_UTTERANCES)
        tokens = torch.randint(1, 500, (_READ_UTTERANCES, frames // _FRAMES_PER_TOKEN)).tolist()
        sum(model(torch.randn(_READ_UTTERANCES, frames, 80), lengths, tokens, builtin).values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_turns(*sides: tuple[Any, ...], frames: int = _FRAMES) -> list[float]:
    """The median CPU seconds of each side's step. A side is a function that makes a `Step`, and its arguments."""
    context, connections = multiprocessing.get_context("spawn"), []
    for side in sides:
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, *side), daemon=True).start()
        connections.append(ours)
    seconds: list[list[float]] = [[] for _ in sides]
    for number in range(_WARM_UP_STEPS + _TIMED_STEPS):
        for connection, taken in zip(connections, seconds, strict=True):
            connection.send(frames + 2 * (number - _TIMED_STEPS))  # as in training, each batch has a new shape
            taken.append(connection.recv())
    for connection in connections:
        connection.send(None)
    return [statistics.median(taken[_WARM_UP_STEPS:]) for taken in seconds]


def _serve(connection: Connection, make_step: Callable[..., Step], *arguments: Any) -> None:
    torch.set_num_threads(1)
    random.seed(0)
    torch.manual_seed(0)
    step = make_step(*arguments)
    while frames := connection.recv():
        began = time.process_time()
        step(frames)
        connection.send(time.process_time() - began)
