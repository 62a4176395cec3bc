"""From recordings to transcripts and alignments."""
