"""The program of a `SherpaProcess`. It imports nothing of recipe_guard, as a user's own would not."""

import pickle
import sys
import time
from typing import Any


def main(lines: str) -> None:
    defined: dict[str, Any] = {}
    exec(lines, defined)
    while True:  # until it is killed, or its parent is and the pipe closes
        samples, rate = pickle.load(sys.stdin.buffer)
        began = time.perf_counter()
        text = defined["transcribe"](samples, rate)
        pickle.dump((text, time.perf_counter() - began), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1])
