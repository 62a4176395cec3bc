"""Writes models in other tools' formats."""
