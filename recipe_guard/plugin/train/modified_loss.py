"""Training a script's transducer so that a token takes a frame, as it does in the searches.

In the regular form, the model stays on the frame that has just given a token, and must learn not to give it again. From
a small corpus it learns never to repeat a token, and so drops the second of two equal words.
"""

import functools
import importlib

_LOSSES = ("rnnt_loss_smoothed", "rnnt_loss_pruned")


def use_modified_loss() -> None:
    """A script that names an `rnnt_type` of its own keeps it."""
    k2 = importlib.import_module("k2")  # the real one, or the stand-in
    for name in _LOSSES:
        setattr(k2, name, functools.partial(getattr(k2, name), rnnt_type="modified"))
