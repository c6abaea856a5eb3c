"""What a user can ask of training. None stands for `auto`."""

from dataclasses import dataclass
from pathlib import Path

from recipe_guard.guards.policy import Policy


@dataclass(frozen=True)
class TrainOptions:
    data_dir: Path
    exp_dir: Path
    heads: tuple[str, ...]
    size: str | None
    num_epochs: int | None
    max_duration: float | None  # padded seconds in one rank's batch
    num_buckets: int
    shar: bool
    buffer_size: int  # cuts, for each reader of shards
    base_lr: float | None
    warm_step: int | None
    lr_epochs: float | None
    dropout: float
    enable_spec_aug: bool
    backend: str
    precision: str  # "fp32", "fp16" or "bf16"
    memory_limit: float | None  # GiB
    seed: int
    num_workers: int | None
    save_every_n: int
    keep_last_k: int
    log_interval: int
    valid_interval: int
    tensorboard: bool
    guards: bool
    policy: Policy
