"""Files of text, and the transcripts in them."""
