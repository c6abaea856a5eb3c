"""sherpa-onnx in a process of its own, since it answers a bad file by exiting instead of raising."""

import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.data.audio.channels import Samples


class SherpaFailed(RecipeError):
    pass


class SherpaProcess:
    def __init__(self, name: str, lines: str) -> None:
        """`lines` are Python that defines `transcribe(samples, rate)`."""
        self._name, self._messages = name, tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", str(Path(__file__).with_name("sherpa_child.py")), lines]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._messages)

    def transcribe(self, samples: Samples, what: str) -> tuple[str, float]:
        """The text, and the seconds that it took. `what` names the samples in an error."""
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump((samples, SAMPLE_RATE), self._child.stdin)
            self._child.stdin.flush()
            text, seconds = pickle.load(self._child.stdout)
        except (BrokenPipeError, EOFError):
            raise SherpaFailed(f"{self._name}: sherpa-onnx failed on {what} ({self._last_message()}).") from None
        return " ".join(text.split()), seconds

    def close(self) -> None:
        self._child.kill()
        with suppress(BrokenPipeError), self._messages, self._child:
            pass

    def _last_message(self) -> str:
        status = self._child.wait()
        self._messages.seek(0)
        lines = self._messages.read().decode(errors="replace").strip().splitlines()
        return lines[-1].strip().rstrip(".") if lines else f"exit status {status}"
