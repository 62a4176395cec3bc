"""The neural networks, which do no file access. `asr_model.py` shows how the modules fit together.

Shapes use B for the batch size, N for samples, T for frames, L for tokens and V for the vocabulary size.
"""
