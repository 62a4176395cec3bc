"""Error rates, the published results, and reports on them."""
