"""Converts the names of a language and a task, and a prompt text, to a multitask model's tokens."""

from typing import NamedTuple

from voxmake.text.symbols import (
    ASR,
    NO_LANGUAGE,
    NO_TEXT,
    TRANSLATE,
    format_symbol,
    get_language_code,
    is_language,
    is_task,
)
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError, format_unknown_name

# A model is trained on prompts of one window's text, which is about a tenth of this.
MAX_PROMPT_TOKENS = 1000


class TaskPrompt(NamedTuple):
    """The token ids that condition a multitask model."""

    language: int
    task: int
    text_tokens: tuple[int, ...]


class SpecialTokens:
    """The ids of a multitask tokenizer's language and task tokens, by name."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        token_by_name = {symbol[1:-1]: token for symbol, token in tokenizer.symbols.items()}
        self.languages = {name: token for name, token in token_by_name.items() if is_language(name)}
        self.tasks = {name: token for name, token in token_by_name.items() if is_task(name)}
        if not (self.languages and self.tasks and {NO_TEXT, NO_LANGUAGE} <= token_by_name.keys()):
            raise UserError(
                f"A multitask model's tokens need a language, a task, {format_symbol(NO_TEXT)} and "
                f"{format_symbol(NO_LANGUAGE)}. Check that the tokenizer belongs to the model."
            )
        self.no_text, self.no_language = token_by_name[NO_TEXT], token_by_name[NO_LANGUAGE]

    def create_prompt(
        self, language: str | None = None, task: str | None = None, text: str | None = None
    ) -> TaskPrompt:
        """With no `language`, the model identifies it. The default `task` is transcription."""
        (text_tokens,) = self.tokenizer.encode([text or ""])
        if len(text_tokens) > MAX_PROMPT_TOKENS:
            raise UserError(
                f"The prompt has {len(text_tokens)} tokens. Shorten it to {MAX_PROMPT_TOKENS} or fewer."
            )
        if not text_tokens or self.no_text in text_tokens:
            text_tokens = [self.no_text]
        language_token = self.no_language
        if language and language.strip("<>") != NO_LANGUAGE:
            language_token = _find_token("language", language, self.languages)
        return TaskPrompt(language_token, _find_token("task", task or ASR, self.tasks), tuple(text_tokens))


def _find_token(category: str, requested: str, token_by_name: dict[str, int]) -> int:
    name = requested.strip().strip("<>").lower()
    if name in token_by_name:
        return token_by_name[name]
    prefix = TRANSLATE if name.startswith(TRANSLATE) else ""

    def normalize_name(name: str) -> str:
        # Older vocabularies have two-letter language codes.
        return prefix + get_language_code(name.removeprefix(prefix))

    token = {normalize_name(known): token for known, token in token_by_name.items()}.get(normalize_name(name))
    if token is None:
        raise UserError(format_unknown_name(category, requested, token_by_name))
    return token
