"""Typed settings. Every cluster job imports this package, so it stays free of torch and pandas."""
