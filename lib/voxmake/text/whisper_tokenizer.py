"""Whisper's byte-level BPE tokenizer, and the codes of its languages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import tokenizers

from voxmake.config.bundle import TOKENIZER_FILE, WHISPER_TOKENIZER_FILE
from voxmake.text.languages import get_base_language, is_different_language, parse_language
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

END_PIECE = "<|endoftext|>"
# How byte-level BPE spells a space.
SPACE_PIECE = "\u0120"


class WhisperTokenizer(Tokenizer):
    """Wraps a serialized tokenizer of the `tokenizers` library. It can encode any text.

    The ids are Whisper's own, which `WhisperTokens` describes, so there is no blank and no unknown token.
    """

    def __init__(self, model: bytes) -> None:
        """Raises ValueError if `model` is not such a tokenizer."""
        self.model = model
        self._backend = tokenizers.Tokenizer.from_buffer(model)
        if (end_id := self._backend.token_to_id(END_PIECE)) is None:
            raise ValueError(f"it has no token {END_PIECE}")
        self.text_token_count: int = end_id

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls((directory / WHISPER_TOKENIZER_FILE).read_bytes())

    def save(self, directory: Path) -> None:
        (directory / WHISPER_TOKENIZER_FILE).write_bytes(self.model)

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    @property
    def type(self) -> str:
        return "bpe"

    def get_piece(self, token_id: int) -> str:
        return (self._backend.id_to_token(token_id) or "").replace(SPACE_PIECE, WORD_MARK)

    def get_vocabulary(self) -> list[str]:
        """Return the pieces of the text tokens, starting at id 0."""
        return list(map(self.get_piece, range(self.text_token_count)))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """A text starts with a space, as in Whisper's training. The name of a special token is plain text."""
        return [[token.id for token in self._tokenize(text)] for text in texts]

    def encode_as_pieces(self, text: str) -> list[str]:
        return [self.get_piece(token.id) for token in self._tokenize(text)]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Join the text tokens, without the leading space."""
        text_ids = [token_id for token_id in token_ids if token_id < self.text_token_count]
        return self._backend.decode(text_ids).removeprefix(" ")

    def _tokenize(self, text: str) -> list[tokenizers.Token]:
        words = self._backend.pre_tokenizer.pre_tokenize_str(f" {text}") if text else []
        bpe = self._backend.model
        return [token for word, _ in words for token in bpe.tokenize(word)]


def load_tokenizer(directory: Path) -> Tokenizer:
    """Load the tokenizer in `directory`, whether it is SentencePiece's or Whisper's."""
    return (Tokenizer if (directory / TOKENIZER_FILE).exists() else WhisperTokenizer).load(directory)


def find_language_code(name: str, codes: Sequence[str]) -> str | None:
    """Return which of Whisper's `codes` stands for `name`, such as `ur`, `urd`, `Urdu` or `pt-BR`.

    A variety that has no code of its own gets that of its macrolanguage, as `zlm` gets `ms` and not `id`, or
    else that of another variety.
    """
    from langcodes.data_dicts import MACROLANGUAGES  # It maps each variety to its macrolanguage.

    name = name.strip("<|> ").lower()
    if name in codes:
        return name
    if not (base_language := get_base_language(name)):
        return None
    matches = [code for code in codes if get_base_language(code) == base_language] or [
        code for code in codes if parse_language(code) and not is_different_language(code, base_language)
    ]
    return min(matches, key=lambda code: code in MACROLANGUAGES, default=None)
