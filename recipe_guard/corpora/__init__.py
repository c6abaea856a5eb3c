"""Stage -1: getting a corpus into a form that import reads. Private."""
