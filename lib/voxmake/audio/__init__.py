"""Decoding and encoding audio with FFmpeg."""
