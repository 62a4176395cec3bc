"""N-gram language models: estimating, reading and querying them."""
