"""Writes the transcripts of `voxmake transcribe` to standard output or to files."""

import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from tqdm import tqdm

from voxmake.inference.formats import Formatter, OutputFormat
from voxmake.inference.transcript import Transcript
from voxmake.utils.files import write_text
from voxmake.utils.logs import show_progress

log = logging.getLogger(__name__)


def write_transcripts(
    transcripts: Iterable[Transcript],
    recording_count: int,
    formatter: Formatter,
    output_format: OutputFormat,
    output_directory: Path | None,
) -> int:
    """Print each transcript, or write one file for each. Returns the number of unreadable recordings."""
    error_count = 0
    for transcript in show_progress(transcripts, "transcribe", recording_count, "recording"):
        if transcript.error:
            log.error("%s", transcript.error)
            error_count += 1
        elif output_directory:
            write_text(get_output_path(output_directory, transcript.id, output_format), formatter(transcript))
        else:
            tqdm.write(formatter(transcript), sys.stdout, end="")
            sys.stdout.flush()
    return error_count


def get_output_path(output_directory: Path, recording_id: str, output_format: OutputFormat) -> Path:
    """Slashes are percent-encoded, so that an id that is a path cannot lead out of `output_directory`."""
    stem = "".join(quote(character, "") if character in "/%" else character for character in recording_id)
    return output_directory / f"{stem}.{output_format}"
