"""Training, and looking into the batches that it saved."""

import sys
from pathlib import Path
from typing import Any

import click

from recipe_guard.cli import options
from recipe_guard.cli.options import COUNT, EXISTING_FILE, POSITIVE, Number
from recipe_guard.data.layout import DEFAULT_BUFFER_SIZE
from recipe_guard.guards.policy import Policy
from recipe_guard.models.settings import PRESETS
from recipe_guard.train.options import TrainOptions


@click.command()
@options.data_dir
@options.exp_dir
@options.heads
@options.automatic("--size", click.Choice(list(PRESETS)), "|".join(PRESETS), "auto goes by the hours and the device.")
@options.automatic("--num-epochs", COUNT, "N", "Raise it to extend a finished run.")
@options.automatic("--max-duration", POSITIVE, "SECONDS", "Padded seconds in a batch. auto measures what fits.")
@click.option("--num-buckets", type=COUNT, default=30, help="At most; a small corpus gets fewer.")
@options.switch("--shar", False, "Stream train from the shards of `prepare.sh --shar true`.")
@click.option("--buffer-size", type=COUNT, default=DEFAULT_BUFFER_SIZE, help="Cuts that a reader of shards shuffles.")
@click.option("--world-size", type=COUNT, default=1, help="Ranks to start on this machine, one for each GPU.")
@options.backend
@options.switch("--use-fp16", False, "Mixed precision with float16 and a gradient scale.")
@options.switch("--use-bf16", False, "Mixed precision with bfloat16.")
@options.memory_limit
@options.automatic("--base-lr", POSITIVE, "RATE", "The peak learning rate.")
@options.automatic("--warm-step", click.IntRange(0), "N", "Steps of warm-up.")
@options.automatic("--lr-epochs", POSITIVE, "N", "Epochs after which the learning rate falls as 1/epoch.")
@click.option("--dropout", type=Number(0, 1, max_open=True), default=0.1, help="In the encoder.")
@options.switch("--enable-spec-aug", True, "Apply SpecAugment.")
@click.option(
    "--seed", type=options.SEED, metavar="N", default=42, help="For the weights, the order and the augmentation."
)
@options.automatic("--num-workers", click.IntRange(0), "N", "Loader processes: 4 beside a GPU, else none.")
@click.option("--save-every-n", type=COUNT, default=2000, help="Steps between checkpoint-N.pt files.")
@click.option("--keep-last-k", type=COUNT, default=5, help="checkpoint-N.pt files to keep. Every epoch-N.pt stays.")
@click.option("--log-interval", type=COUNT, default=100, help="Steps between loss lines.")
@click.option("--valid-interval", type=COUNT, default=3000, help="Steps between validations within an epoch.")
@options.switch("--tensorboard", True, "Write curves to EXP/tensorboard.")
@options.switch("--guards", True, "Check each step. The limits apply either way.")
@options.on_bad_batch
@options.max_rejected
@options.max_failed_steps
@options.max_saved_mb
def train(world_size: int, use_fp16: bool, use_bf16: bool, **values: Any) -> None:
    """Train a Conformer. The same command resumes an interrupted run."""
    if use_fp16 and use_bf16:
        raise click.UsageError("Choose one of --use-fp16 and --use-bf16.")
    policy = Policy(**{name: values.pop(name) for name in Policy.__dataclass_fields__})
    precision = "fp16" if use_fp16 else "bf16" if use_bf16 else "fp32"

    from recipe_guard.runtime import launch

    if world_size > 1 and not launch.is_a_rank():
        launch.launch(world_size, sys.argv[1:])
    else:
        from recipe_guard.train import loop

        loop.train(TrainOptions(precision=precision, policy=policy, **values))


@click.command()
@click.argument("file", type=EXISTING_FILE)
def inspect(file: Path) -> None:
    """Show a saved batch, ours or icefall's. The guilty utterances are marked."""
    from recipe_guard.guards.inspection import describe_batch

    click.echo(describe_batch(file))


@click.command()
@click.argument("file", type=EXISTING_FILE)
@click.option("--exp-dir", type=options.EXISTING_FOLDER, help="Whose latest checkpoint to use. [default: FILE's]")
@options.backend
def replay(file: Path, exp_dir: Path | None, backend: str) -> None:
    """Run a saved batch again and find the guilty utterances. Exits 1 if it still fails."""
    from recipe_guard.train.replay import replay_batch

    findings = replay_batch(file, exp_dir or file.resolve().parent.parent.parent, backend)
    click.echo("\n".join(findings) or "The batch runs forward and backward without a fault.")
    sys.exit(1 if findings else 0)


COMMANDS = (train, inspect, replay)
