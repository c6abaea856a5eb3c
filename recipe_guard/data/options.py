"""What a user can ask of import. The command line takes its defaults from here."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class AudioOptions:
    allow_pipes: bool = True
    pipe_timeout: float = 600.0  # seconds
    max_recording_hours: float = 12.0


@dataclass(frozen=True)
class ImportOptions:
    audio_root: Path | None = None
    channel: int | None = None  # for utterances that name none
    max_overrun: float = 0.1  # seconds
    allow_empty_text: bool = False
    normalize_case: str | None = None  # "upper" or "lower"; None leaves the text alone
    audio: AudioOptions = field(default_factory=AudioOptions)
