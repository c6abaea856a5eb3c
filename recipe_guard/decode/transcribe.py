"""From an audio file to text, by the same path as a test set."""

import tempfile
from pathlib import Path

import soundfile as sf
import torch

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Unusable
from recipe_guard.data.audio.fbank import fbank
from recipe_guard.data.audio.locations import audio_file
from recipe_guard.data.audio.tracks import TrackJob, make_tracks
from recipe_guard.data.options import AudioOptions
from recipe_guard.decode.decoder import Decoder


def transcribe_file(decoder: Decoder, method: str, path: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        tracks = make_tracks(TrackJob(audio_file(str(path.absolute())), (None,), Path(folder), AudioOptions()))
        if isinstance(tracks, Unusable):
            raise RecipeError(f"{path} {tracks.detail}")
        assert tracks[0]
        try:
            samples = sf.read(tracks[0].path, dtype="float32")[0]
            return decoder.recognize([torch.from_numpy(fbank(samples))], method)[0].text
        except (sf.SoundFileError, RecipeError) as error:
            raise RecipeError(f"{path} cannot be decoded: {error}.") from None
