"""Parsers for input manifests, with one module for each format. None imports torch or pandas."""
