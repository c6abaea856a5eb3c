"""N-gram language models: from text or an ARPA file to a graph over the tokens, and the weight to give it."""
