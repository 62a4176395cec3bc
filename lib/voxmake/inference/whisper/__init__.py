"""Transcription with Whisper, whose only head is its decoder."""
