"""Reads and writes ESPnet's models."""
