import logging
from pathlib import Path

from voxmake.models.importers.loading import load_bundle
from voxmake.pipeline.planning.downloads import pin_hub_revision
from voxmake.text.whisper_tokenizer import find_language_code
from voxmake.utils.errors import UserError
from voxmake.utils.files import get_final_path

log = logging.getLogger(__name__)


def run(
    source: str,
    sample_rate: int,
    expected_fingerprint: str,
    output_directory: Path,
    language: str | None = None,
    requires_language: bool = False,
    expects_whisper: bool = False,
) -> None:
    """Fetch the model that `model.from` names, and convert it to a bundle.

    `expected_fingerprint` only keeps the stage's hash. The stage runner verifies the source.
    `language` selects a language adapter, or becomes the default of a Whisper model that has a token for it.
    With `requires_language`, any other model is an error. So is Whisper without `expects_whisper`, as the
    later stages were then planned for a CTC model.
    """
    with pin_hub_revision(source, get_final_path(output_directory).name) as pinned_source:
        bundle = load_bundle(pinned_source, language)
    model_sample_rate = bundle.settings.model.frontend.sample_rate
    if model_sample_rate != sample_rate:
        raise UserError(
            f"{source} has sample_rate={model_sample_rate}, but model.frontend.sample_rate={sample_rate}. "
            f"Set it to {model_sample_rate}."
        )
    whisper = bundle.settings.model.whisper
    if whisper and not expects_whisper:
        raise UserError(
            f"Planning could not read {source}, and so did not plan for Whisper. Run the command again."
        )
    if language and whisper and (code := find_language_code(language, whisper.known_languages)):
        bundle = bundle.with_default_language(code)
    elif requires_language and not bundle.settings.model.adapter_language:
        hint = (
            f"Use one of {', '.join(sorted(whisper.known_languages))}."
            if whisper
            else "It is only for Whisper, and for models with language adapters."
        )
        raise UserError(f"model.language is {language}, for which {source} has no token. {hint}")
    elif whisper and whisper.is_multilingual and not whisper.default_language:
        log.info("Whisper has no token for %s, so it detects a language for each utterance.", language)
    bundle.save(output_directory)
