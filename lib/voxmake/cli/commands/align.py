"""The `voxmake align` command."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import voxmake
from voxmake.cli.commands.arguments import Device, Model
from voxmake.utils.errors import UserError
from voxmake.utils.files import write_text
from voxmake.utils.startup import import_and_freeze_gc

log = logging.getLogger(__name__)

# Training utterances are cut from these formats, and models do best with a little silence around speech.
CORPUS_FORMATS = ("table", "segments")
CORPUS_MARGIN_S = 0.2


def align(
    model: Model,
    audio: Annotated[Path, Argument(exists=True, dir_okay=False, help="One recording, of up to 24 hours.")],
    text: Annotated[Path, Argument(exists=True, dir_okay=False, help="Lines of `id text`, in spoken order.")],
    is_plain: Annotated[bool, Option("--plain", help="The lines have no ids.")] = False,
    output_format: Annotated[
        Literal["tsv", "words", "segments", "textgrid", "json", "table"],
        Option("--format", case_sensitive=False, help="The output format. A recipe can train on a table."),
    ] = "tsv",
    output_path: Annotated[
        Path | None, Option("--out", dir_okay=False, help="Write to this new file instead of printing.")
    ] = None,
    min_score: Annotated[float | None, Option(max=0, help="Omit the lines that score lower.")] = None,
    margin_s: Annotated[
        float | None,
        Option(
            "--margin",
            min=0,
            help=f"Seconds added around each line. Default: {CORPUS_MARGIN_S} for table and segments, or 0.",
        ),
    ] = None,
    language: Annotated[
        str | None, Option("--lang", help="The spoken language, for a multitask model or MMS.")
    ] = None,
    device: Device = None,
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"], Option(help="The floating-point precision.")
    ] = "fp32",
) -> None:
    """Align a text to a recording, and print `id<TAB>start<TAB>end<TAB>score<TAB>text` for each line.

    Example: voxmake align results/an4/en/model book.mp3 book.txt --plain --format table --out book.csv
    """
    import_and_freeze_gc("voxmake.inference.recognizer")
    from voxmake.inference.alignment.align import align_lines, get_recording_id
    from voxmake.inference.alignment.formats import FORMATTERS, format_table
    from voxmake.inference.alignment.lines import read_lines

    # An existing file may have been corrected by hand.
    if output_path and output_path.exists():
        raise UserError(f"{output_path} exists. Remove it, or choose another --out.")
    if math.isnan(min_score or 0) or math.isnan(margin_s or 0):
        raise UserError("--min-score and --margin must be numbers.")
    if margin_s and output_format == "words":
        raise UserError("--margin extends lines and not words, so it has no effect with --format words.")
    if margin_s is None:
        margin_s = CORPUS_MARGIN_S if output_format in CORPUS_FORMATS else 0.0
    # The text is validated before the model is loaded, which can take long.
    lines = read_lines(text, get_recording_id(audio), is_plain)
    loaded = voxmake.load(model, device, precision, lang=language).loaded
    alignment, _ = align_lines(loaded, audio, lines, language=language)
    alignment = alignment.with_margin(margin_s)
    if min_score is not None:
        segments = [segment for segment in alignment if segment.score >= min_score]
        log.info("%d of %d lines score below %g.", len(alignment) - len(segments), len(alignment), min_score)
        alignment = replace(alignment, segments=segments)
    if output_format == "table":
        delimiter = "\t" if output_path and output_path.suffix.lower() == ".tsv" else ","
        content = format_table(alignment, _format_audio_path(audio, output_path), delimiter)
    else:
        content = FORMATTERS[output_format](alignment)
    if output_path:
        write_text(output_path, content)
    else:
        print(content, end="", flush=True)
    for failure in alignment.failures:
        log.error("%s", failure)
    if alignment.failures:
        raise UserError(f"{len(alignment.failures)} of {len(lines)} lines could not be aligned.")


def _format_audio_path(audio_path: Path, table_path: Path | None) -> str:
    """Relative to the table's directory, or absolute for a printed table, whose location is unknown."""
    absolute_path = audio_path.parent.resolve() / audio_path.name
    if not table_path:
        return str(absolute_path)
    relative_path = os.path.relpath(absolute_path, table_path.parent.resolve())
    return f"./{relative_path}" if relative_path.startswith(("~", " ")) else relative_path
