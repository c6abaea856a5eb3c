"""From hypotheses to error rates that cover a whole test set, and their files."""
