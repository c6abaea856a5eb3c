"""From a Kaldi directory or lhotse cuts to features, a tokenizer, limits and batches. Private."""
