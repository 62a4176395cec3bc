"""SentencePiece tokenizers. Id 0 is the CTC blank, 1 is unknown, and the last id ends a sentence."""

import importlib
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from voxmake.config.bundle import TOKENIZER_FILE, WHISPER_TOKENIZER_FILE
from voxmake.config.data import TokenSettings
from voxmake.text.tags import TAG_PATTERN, is_tag
from voxmake.utils.errors import UserError

SPECIAL_TOKEN_COUNT = 3  # the blank, the unknown token and the end token
WORD_MARK = "\u2581"  # SentencePiece's word-start marker
# No ordinary piece contains a space, so these cannot collide with a literal `<unk>` in a transcript.
BLANK_PIECE, UNKNOWN_PIECE = "<CTC blank>", "<unknown token>"
UNKNOWN_ID = 1
# A symbol such as <eng> or <asr>, but not a byte-fallback piece such as <0x41>.
SYMBOL_PATTERN = re.compile(r"<(?!0x)[^<>\s]+>")
# SentencePiece ignores a user-defined piece's score, so this one distinguishes <noise> from <eng>.
TAG_SCORE = -1.0
# Above this many characters, SentencePiece's 32-bit counts could overflow.
LARGE_CORPUS_CHARACTERS = 500_000_000


class Tokenizer:
    """Wraps a serialized SentencePiece model, and adds the end token after its pieces."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = SentencePieceProcessor(model_proto=model)

    @classmethod
    def train(
        cls,
        texts: Sequence[str],
        settings: TokenSettings,
        symbols: Sequence[str] = (),
        tags: Sequence[str] = (),
    ) -> Self:
        """Train on cleaned `texts`, with each multitask symbol and each non-speech tag as a single token.

        The size is the closest to `settings.size` that the texts support. The types `char` and `word`
        ignore `settings.size`, and keep every character or word.
        """
        # With the type `word`, a tag is a word like any other.
        tags = [] if settings.type == "word" else [tag for tag in tags if tag not in symbols]
        alphabet = _collect_alphabet(texts, set(tags))
        keeps_all_pieces = settings.type in ("char", "word")
        # Every character needs a token, and so does the word mark.
        min_size = len(alphabet) + 1 + SPECIAL_TOKEN_COUNT + len(symbols) + len(tags)
        size = min_size if keeps_all_pieces else max(settings.size, min_size)
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type=settings.type,
            vocab_size=size - 1,  # The end token is not a piece.
            hard_vocab_limit=False,
            use_all_vocab=keeps_all_pieces,
            character_coverage=1.0,
            # Coverage is rounded, which can drop the rarest characters of a large corpus.
            required_chars="" if keeps_all_pieces else "".join(sorted(alphabet)),
            # The default rule, NFKC, corrupts IPA and drops the zero-width non-joiner.
            normalization_rule_name="identity",
            add_dummy_prefix=settings.type != "char",
            max_sentence_length=1 << 20,
            user_defined_symbols=[*symbols, *tags],
            train_extremely_large_corpus=sum(map(len, texts)) > LARGE_CORPUS_CHARACTERS,
            # SentencePiece's padding id is the CTC blank.
            pad_id=0,
            pad_piece=BLANK_PIECE,
            unk_piece=UNKNOWN_PIECE,
            unk_id=UNKNOWN_ID,
            bos_id=-1,
            eos_id=-1,
            # The pieces depend on the number of threads.
            num_threads=4,
            minloglevel=2,
        )
        return cls(model.getvalue())._mark_tags(tags)

    @classmethod
    def from_external_model(cls, model: bytes, vocabulary: Sequence[str]) -> Self:
        """Keep a serialized SentencePiece model's segmentation, with the pieces of `vocabulary` in order.

        Raises ValueError if `model` is invalid, or has no piece for an entry of `vocabulary` but a tag.
        """
        from google.protobuf.message import DecodeError

        try:
            source = _get_proto_class().FromString(model)
        except DecodeError:
            raise ValueError("it is not a SentencePiece model") from None
        pieces = {entry.piece: entry for entry in source.pieces}
        # ESPnet's recipes add symbols to the token list after they have trained SentencePiece.
        for piece in filter(is_tag, vocabulary):
            pieces.setdefault(piece, source.SentencePiece(piece=piece, type="USER_DEFINED"))
        if missing_pieces := [piece for piece in vocabulary if piece not in pieces]:
            raise ValueError(f"it has no piece {missing_pieces[0]}")
        # The other fields describe the model's training and contain file paths, so they are not copied.
        converted = _get_proto_class()(
            pieces=[pieces[piece] for piece in vocabulary], normalizer_spec=source.normalizer_spec
        )
        converted.normalizer_spec.ClearField("normalization_rule_tsv")
        for name in ("model_type", "byte_fallback", "treat_whitespace_as_suffix"):
            setattr(converted.trainer_spec, name, getattr(source.trainer_spec, name))
        return cls._with_special_tokens(converted)

    @classmethod
    def from_vocabulary(cls, vocabulary: Sequence[str], token_type: Literal["char", "word"]) -> Self:
        """Build a character or word tokenizer whose ordinary tokens are `vocabulary`, in order."""
        # A symbol such as <noise> remains one token in a character vocabulary.
        piece_types = [
            "USER_DEFINED" if token_type == "char" and len(piece) > 1 else "NORMAL" for piece in vocabulary
        ]
        return cls._with_special_tokens(
            _get_proto_class()(
                pieces=[
                    {"piece": piece, "type": piece_type}
                    for piece, piece_type in zip(vocabulary, piece_types, strict=True)
                ],
                trainer_spec={"model_type": token_type.upper()},
                normalizer_spec={"name": "identity", "add_dummy_prefix": token_type == "word"},
            )
        )

    @classmethod
    def from_subwords(cls, scores: Mapping[str, float], token_type: Literal["bpe", "unigram"]) -> Self:
        """Build a subword tokenizer whose ordinary tokens are the pieces of `scores`, in order."""
        return cls._with_special_tokens(
            _get_proto_class()(
                pieces=[
                    {"piece": piece, "score": score, "type": "USER_DEFINED" if is_tag(piece) else "NORMAL"}
                    for piece, score in scores.items()
                ],
                trainer_spec={"model_type": token_type.upper()},
                normalizer_spec={"name": "identity", "add_dummy_prefix": True},
            )
        )

    @classmethod
    def _with_special_tokens(cls, model: Any) -> Self:
        for piece, piece_type in ((UNKNOWN_PIECE, "UNKNOWN"), (BLANK_PIECE, "CONTROL")):
            model.pieces.insert(0, model.SentencePiece(piece=piece, type=piece_type))
        model.trainer_spec.unk_piece = UNKNOWN_PIECE
        try:
            return cls(model.SerializeToString())
        except RuntimeError as error:
            raise ValueError(str(error).rstrip(".")) from None

    def with_symbols(self, symbols: Sequence[str]) -> Self:
        """Return a copy with the missing `symbols` appended to its pieces."""
        model = _get_proto_class().FromString(self.model)
        existing_pieces = set(self.get_vocabulary())
        for piece in symbols:
            if piece not in existing_pieces:
                model.pieces.add(piece=piece, type="USER_DEFINED")
        return type(self)(model.SerializeToString())

    def with_tags(self, tags: Sequence[str]) -> Self:
        """Return a copy in which each of the non-speech `tags` is a single token."""
        existing_pieces = set(self.get_vocabulary())
        new_tags = [tag for tag in tags if tag not in existing_pieces]
        if not new_tags or self.type == "word":
            return self
        return self.with_symbols(new_tags)._mark_tags(new_tags)

    def _mark_tags(self, tags: Sequence[str]) -> Self:
        if not tags:
            return self
        model = _get_proto_class().FromString(self.model)
        for tag in tags:
            model.pieces[self._processor.piece_to_id(tag)].score = TAG_SCORE
        return type(self)(model.SerializeToString())

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Raises UserError for Whisper's tokenizer, which only `load_tokenizer` accepts."""
        if (directory / WHISPER_TOKENIZER_FILE).exists() and not (directory / TOKENIZER_FILE).exists():
            raise UserError("Whisper takes no language model and no new tokens. Remove `lm` and `tasks`.")
        return cls((directory / TOKENIZER_FILE).read_bytes())

    def save(self, directory: Path) -> None:
        (directory / TOKENIZER_FILE).write_bytes(self.model)

    def __len__(self) -> int:
        return len(self._processor) + 1

    @property
    def type(self) -> str:
        """`unigram`, `bpe`, `char` or `word`."""
        spec = _get_proto_class().FromString(self.model).trainer_spec
        return spec.ModelType.Name(spec.model_type).lower()

    def get_piece(self, token_id: int) -> str:
        """Return the piece of a token id, or an empty string for the end token."""
        return self._processor.id_to_piece(token_id) if token_id < len(self._processor) else ""

    def get_score(self, token_id: int) -> float:
        """Return a piece's log-probability or, for BPE, the priority of its merge."""
        return self._processor.get_score(token_id)

    def get_vocabulary(self) -> list[str]:
        """Return the pieces of the ordinary tokens, starting at id 2."""
        return list(map(self.get_piece, range(UNKNOWN_ID + 1, len(self._processor))))

    @cached_property
    def symbols(self) -> dict[str, int]:
        """The ids of pieces such as `<eng>` and `<asr>`, which are not text. Tags are not among them."""
        return {
            piece: token_id
            for token_id, piece in enumerate(self.get_vocabulary(), start=UNKNOWN_ID + 1)
            if SYMBOL_PATTERN.fullmatch(piece) and self._processor.get_score(token_id) != TAG_SCORE
        }

    @cached_property
    def tags(self) -> dict[str, int]:
        """The id of each token that is a non-speech tag, by its case-folded text."""
        return {
            piece.removeprefix(WORD_MARK).casefold(): token_id
            for token_id, piece in enumerate(self.get_vocabulary(), start=UNKNOWN_ID + 1)
            if is_tag_piece(piece) and piece not in self.symbols
        }

    @property
    def word_separator(self) -> list[int]:
        """The tokens between the encodings of two joined texts. Empty if texts start with `WORD_MARK`."""
        word, two_words = self.encode(["a", "a a"])
        return two_words[len(word) : -len(word)]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._processor.encode(list(texts))

    def encode_as_pieces(self, text: str) -> list[str]:
        """Split `text` into pieces. An unknown piece keeps its spelling."""
        return self._processor.encode(text, out_type=str)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Join tokens into text, skipping the end token."""
        return self._processor.decode([token_id for token_id in token_ids if token_id < len(self._processor)])


def is_tag_piece(piece: str) -> bool:
    """A byte-fallback piece, such as `<0x41>`, only looks like a tag."""
    return is_tag(piece.removeprefix(WORD_MARK)) and not piece.startswith("<0x")


def _collect_alphabet(texts: Iterable[str], tags: set[str]) -> set[str]:
    """Return the characters that `texts` have outside `tags`, except for spaces."""
    if tags:
        texts = (TAG_PATTERN.sub(lambda match: "" if match[0] in tags else match[0], text) for text in texts)
    return {character for text in texts for character in text} - {" ", WORD_MARK}


def _get_proto_class() -> Any:
    """Import the protobuf class of a SentencePiece model lazily, because only conversions need it."""
    return importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto
