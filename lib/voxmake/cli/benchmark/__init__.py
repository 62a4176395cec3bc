"""Measures training and decoding speed on this machine, with random weights and synthetic audio."""
