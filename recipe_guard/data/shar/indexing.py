"""Catching a loop that indexes a lazy CutSet, which reads it from its start for every cut."""

import functools
import numbers
import sys
from typing import Any

from recipe_guard.common.errors import RecipeError

_FREE_LOOKUPS = 2  # of each CutSet: a look at a cut or two is no loop
_COUNT = "_recipe_guard_lookups"

_EXPLANATION = """\
{place} indexes a lazy CutSet again and again, now with cuts[{index}]. A lazy CutSet has no index, so each lookup \
reads it from its start, and a pass over N cuts reads N * N / 2 of them: 500 times the work for 1,000 cuts. \
Iterate instead:

    for cut in cuts: ...

To train from Shar, let the dataset's __getitem__ take the CutSet of one batch, and write:

    for batch in recipe_guard.shar_loader(shar_dir, dataset, max_duration=200): ...

If the cuts fit in memory, `cuts = cuts.to_eager()` makes indexing fast."""


@functools.cache
def forbid_lazy_indexing() -> None:
    """From now on, in this process and those that it forks, repeated integer indexing of a lazy CutSet raises."""
    from lhotse import CutSet

    look_up = CutSet.__getitem__

    @functools.wraps(look_up)
    def checked(cuts: Any, index: Any) -> Any:
        # cuts[0] reads one cut, and is the usual way to learn a sampling rate.
        if cuts.is_lazy and isinstance(index, numbers.Integral) and index != 0:
            caller = sys._getframe(1)
            if not caller.f_globals.get("__name__", "").startswith("lhotse."):  # as in CutSet.sample
                setattr(cuts, _COUNT, count := getattr(cuts, _COUNT, 0) + 1)
                if count > _FREE_LOOKUPS:
                    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
                    raise RecipeError(_EXPLANATION.format(place=place, index=index))
        return look_up(cuts, index)

    CutSet.__getitem__ = checked
