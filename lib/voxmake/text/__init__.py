"""Text cleaning, tokenizers and grapheme-to-phoneme conversion."""
