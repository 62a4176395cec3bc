"""Pretrained encoders in transformers' format. Each family wraps transformers' layers in a `Frontend` and an
`Encoder` in which padding affects no result, and `upstream.py` chooses the family for an architecture.
"""
