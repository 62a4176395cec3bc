"""Parses a directory in which each audio file has a text file of the same name."""

from collections.abc import Iterator
from pathlib import Path

from voxmake.audio.extensions import MEDIA_SUFFIXES
from voxmake.corpora.formats.paths import list_corpus_files
from voxmake.corpora.formats.row import InputRow, RowError
from voxmake.utils.errors import UnreadableFileError, UserError
from voxmake.utils.file_monitor import MISSING_FILE_ERRNOS
from voxmake.utils.limits import MAX_CELL_LENGTH

# In order of preference.
TEXT_SUFFIXES = (".txt", ".lab")
NON_TRANSCRIPT_STEMS = frozenset({"readme", "license", "licence", "notes", "copying"})


def list_sidecar_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the audio files and the text files."""
    files = list_corpus_files(directory)
    audio_files = [file for file in files if file.suffix.lower() in MEDIA_SUFFIXES]
    text_files = [file for suffix in TEXT_SUFFIXES for file in files if file.suffix.lower() == suffix]
    return audio_files, text_files


def read_sidecar_rows(directory: Path) -> Iterator[InputRow]:
    audio_files, text_files = list_sidecar_files(directory)
    # Both a.txt and a.wav.txt are sidecars of a.wav.
    sidecars = {file.with_suffix(""): file for file in reversed(text_files)}
    if not any(file in sidecars or file.with_suffix("") in sidecars for file in audio_files):
        raise UserError(
            f"{directory} has no wav.scp, no metadata.csv, and no audio with a .txt file of the same name. "
            "If a table lists the recordings, such as Common Voice's train.tsv, name that file instead."
        )
    unmatched = dict(sidecars)
    for audio_file in audio_files:
        key = audio_file if audio_file in sidecars else audio_file.with_suffix("")
        unmatched.pop(key, None)
        if key in sidecars:
            yield _add_text(InputRow("", str(sidecars[key]), audio_file), sidecars[key])
        else:
            hint = f"Write {audio_file.stem}.txt, or remove the audio."
            error = RowError("the audio has no text file beside it", hint)
            yield InputRow("", str(audio_file), audio_file, error=error)
    for key, text_file in reversed(unmatched.items()):
        if key.name.lower() not in NON_TRANSCRIPT_STEMS:
            row = _add_text(InputRow(str(text_file.relative_to(directory)), str(text_file), None), text_file)
            error = RowError("the text has no audio file beside it", "Add the audio, or remove the text.")
            yield row.with_text_error(error)


def read_sidecar_text(path: Path) -> str:
    """Return the file's text on one line. Raises `RowError` unless it is a readable UTF-8 file."""
    try:
        if not path.is_file():
            raise RowError(f"the text file {path.name} does not exist", "Check its path.")
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CELL_LENGTH + 1)
    except UnicodeDecodeError:
        raise RowError(f"{path.name} is not UTF-8", "Save it as UTF-8.") from None
    except OSError as error:
        if error.errno not in MISSING_FILE_ERRNOS:
            raise UnreadableFileError(path, error) from None
        raise RowError(f"the text file cannot be read ({error.strerror})", "Check its path.") from None
    if "\0" in text:
        raise RowError(f"{path.name} is not UTF-8", "Save it as UTF-8.")
    if len(text) > MAX_CELL_LENGTH:
        raise RowError(
            f"{path.name} has over {MAX_CELL_LENGTH:,} characters", "Split the recording and its text."
        )
    return " ".join(text.split())


def _add_text(row: InputRow, text_file: Path) -> InputRow:
    try:
        return row._replace(text=read_sidecar_text(text_file))
    except RowError as error:
        return row.with_text_error(error)
