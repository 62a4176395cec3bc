"""Error rates, their intervals and alignments."""
