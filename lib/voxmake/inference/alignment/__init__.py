"""Forced alignment: the times at which the lines and words of a known text are spoken."""
