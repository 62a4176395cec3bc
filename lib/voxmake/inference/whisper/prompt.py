"""Converts the names of a language and a task, and a prompt text, to Whisper's tokens."""

from voxmake.config.whisper import ENGLISH, WhisperSettings
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.text.symbols import ASR, TRANSLATE
from voxmake.text.tokenizer import Tokenizer
from voxmake.text.whisper_tokenizer import find_language_code
from voxmake.utils.errors import UserError

# The `lang` that overrides a bundle's default language with detection.
AUTO_LANGUAGE = "auto"
# The value of `TaskPrompt.language` for a language that is yet to be detected.
UNDETECTED = -1


def create_whisper_prompt(
    settings: WhisperSettings, tokenizer: Tokenizer, language: str | None, task: str | None, text: str | None
) -> TaskPrompt:
    """Raises UserError for a language or a task that the model lacks, and for too long a `text`."""
    (text_tokens,) = tokenizer.encode([(text or "").strip()])
    # Whisper was trained with prompts of up to half of its context.
    max_token_count = settings.context_size // 2 - 1
    if len(text_tokens) > max_token_count:
        raise UserError(
            f"The prompt has {len(text_tokens)} tokens. Shorten it to {max_token_count} or fewer."
        )
    return TaskPrompt(
        _find_language_token(settings, language or settings.default_language or AUTO_LANGUAGE),
        _find_task_token(settings, task or ASR),
        tuple(text_tokens),
    )


def create_prefix(settings: WhisperSettings, prompt: TaskPrompt) -> list[int]:
    """Return the decoder's input before the text. The language of `prompt` must be known."""
    previous_text = [settings.tokens.start_of_prompt, *prompt.text_tokens] if prompt.text_tokens else []
    return previous_text + settings.create_task_prefix(prompt.language, prompt.task)


def _find_language_token(settings: WhisperSettings, language: str) -> int:
    if language.lower() == AUTO_LANGUAGE:
        return UNDETECTED if settings.is_multilingual else settings.get_language_token(ENGLISH)
    code = find_language_code(language, settings.known_languages)
    if not (code or settings.is_multilingual):
        raise UserError(
            f"This Whisper model knows only English, but lang is {language}. Use a multilingual one."
        )
    if not code:
        raise UserError(
            f"Whisper has no token for the language '{language}'. Omit lang to detect the closest, "
            f"or use one of {', '.join(sorted(settings.languages))}."
        )
    return settings.get_language_token(code)


def _find_task_token(settings: WhisperSettings, task: str) -> int:
    name = task.strip("<|> ").lower()
    if name in (ASR, "transcribe"):
        return settings.tokens.transcribe
    if not settings.is_multilingual:
        raise UserError(f"This Whisper model only transcribes English, but task is {task}. Omit task.")
    if name in ("translate", f"{TRANSLATE}eng", f"{TRANSLATE}{ENGLISH}"):
        return settings.tokens.translate
    raise UserError(f"Whisper has no task '{task}'. Use {ASR}, or {TRANSLATE}eng to translate into English.")
