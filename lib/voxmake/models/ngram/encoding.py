"""Tokenizes a language model's training text."""

from collections.abc import Iterator, Sequence

from voxmake.text.tokenizer import Tokenizer

# One call of SentencePiece costs as much as ten sentences, and a single call for all would exhaust memory.
SENTENCE_CHUNK_SIZE = 2000


def encode_sentences(sentences: Sequence[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yield the token ids of each sentence, in order."""
    for start in range(0, len(sentences), SENTENCE_CHUNK_SIZE):
        yield from tokenizer.encode(sentences[start : start + SENTENCE_CHUNK_SIZE])
