"""What voxmake reads about Whisper's decoder from the model's own files. A recipe does not set it."""

from typing import NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from voxmake.config.base import Settings

WHISPER_WINDOW_S = 30
ENGLISH = "en"


class WhisperTokens(NamedTuple):
    """The ids of Whisper's special tokens. Text tokens precede `end`, and timestamps follow them all."""

    end: int
    start: int
    languages: range
    translate: int
    transcribe: int
    start_of_prompt: int
    no_speech: int
    no_timestamps: int


class WhisperSettings(Settings):
    layer_count: PositiveInt
    head_count: PositiveInt
    ffn_size: PositiveInt
    context_size: int = Field(ge=8)  # the number of tokens in the prefix and the text together
    text_token_count: PositiveInt
    languages: tuple[str, ...]  # Whisper's codes, in the order of their tokens
    is_multilingual: bool  # An English-only model has language tokens too, but is not conditioned on any.
    suppressed_tokens: tuple[NonNegativeInt, ...]
    suppressed_first_tokens: tuple[NonNegativeInt, ...]
    # The layer and head indices whose cross-attention follows the audio.
    alignment_heads: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = Field(min_length=1)
    default_language: str | None  # None to detect it
    is_finetuned: bool  # by voxmake, and so on single utterances

    @model_validator(mode="after")
    def _check_indices(self) -> Self:
        if any(layer >= self.layer_count or head >= self.head_count for layer, head in self.alignment_heads):
            raise ValueError("alignment_heads names a head that the decoder does not have.")
        if self.default_language not in (None, *self.languages):
            raise ValueError(f"The model has no token for its default language, {self.default_language}.")
        return self

    @property
    def tokens(self) -> WhisperTokens:
        end = self.text_token_count
        languages = range(end + 2, end + 2 + len(self.languages))
        translate, transcribe, _, start_of_prompt, no_speech, no_timestamps = range(
            languages.stop, languages.stop + 6
        )
        return WhisperTokens(
            end, end + 1, languages, translate, transcribe, start_of_prompt, no_speech, no_timestamps
        )

    @property
    def known_languages(self) -> tuple[str, ...]:
        return self.languages if self.is_multilingual else (ENGLISH,)

    @property
    def max_label_count(self) -> int:
        """The number of text tokens that fit in the context, with no prompt."""
        return self.context_size - len(
            self.create_task_prefix(self.tokens.languages.start, self.tokens.transcribe)
        )

    def create_task_prefix(self, language_token: int, task_token: int) -> list[int]:
        """Return the tokens that precede the text. In a multilingual model, the second is the language."""
        conditioning = [language_token, task_token] if self.is_multilingual else []
        return [self.tokens.start, *conditioning, self.tokens.no_timestamps]

    def get_language_token(self, code: str) -> int:
        return self.tokens.languages[self.languages.index(code)]

    def estimate_parameter_count(self, d_model: int) -> int:
        return d_model * (self.layer_count * (8 * d_model + 2 * self.ffn_size) + self.text_token_count)

    def for_finetuning(self) -> Self:
        """No token stays suppressed, as a corpus may use any symbol, such as `:` or `[noise]`."""
        return self.model_copy(
            update={"is_finetuned": True, "suppressed_tokens": (), "suppressed_first_tokens": ()}
        )
