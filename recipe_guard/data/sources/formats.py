"""Telling which form a source has, and reading it."""

from pathlib import Path

from recipe_guard.data.audio.locations import search_roots
from recipe_guard.data.options import ImportOptions
from recipe_guard.data.shar.shards import is_shar
from recipe_guard.data.sources.kaldi_dir import read_kaldi_dir
from recipe_guard.data.sources.lhotse_cuts import read_cuts_source, read_shar_source
from recipe_guard.data.sources.utterance import Utterance


def read_source(source: Path, options: ImportOptions) -> list[Utterance]:
    roots = search_roots(source if source.is_dir() else source.parent, options.audio_root)
    if is_shar(source):
        return read_shar_source(source, options.max_overrun)
    if source.is_dir():
        return read_kaldi_dir(source, roots)
    return read_cuts_source(source, roots, options.max_overrun, options.audio.allow_pipes)
