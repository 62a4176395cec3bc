"""From encoder output to tokens: greedy CTC decoding and joint beam search."""
