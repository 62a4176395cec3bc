"""Parses the TSV files of FLEURS, which have no header."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from voxmake.corpora.formats.columns import HEADER_SEARCH_ROWS
from voxmake.corpora.formats.delimited import split_unquoted_line
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import InputRow, RowError
from voxmake.corpora.formats.table import TableParser
from voxmake.utils.errors import UserError
from voxmake.utils.lines import iter_file_lines

# The first field identifies the sentence, which several speakers read.
HEADER = ("sentence_id", "file_name", "raw_transcription", "transcription", "chars", "num_samples", "gender")
LINE_PATTERN = re.compile(r"\d+\t[^\t]+\.\w+(\t[^\t]*){3}\t\d+\t[^\t]*")


def is_fleurs_table(path: Path) -> bool:
    """Return whether a line in FLEURS's layout comes before any header."""
    for _, line in islice(iter_file_lines(path), HEADER_SEARCH_ROWS):
        if LINE_PATTERN.fullmatch(line):
            return True
        # Only a header has this many cells and does not start with a number.
        if line.count("\t") >= len(HEADER) - 1 and not line.lstrip()[0].isdigit():
            break
    return False


def find_fleurs_audio_directory(path: Path) -> Path:
    """The audio of dev.tsv is published as audio/dev.tar.gz, which contains the directory dev."""
    split = path.name.partition(".")[0]
    candidates = [path.parent / name for name in (f"audio/{split}", split, "audio")]
    archive = path.parent / "audio" / f"{split}.tar.gz"
    if archive.is_file() and not any(map(Path.is_dir, candidates[:2])):
        raise UserError(f"The audio of {path} is still in {archive}. Unpack it in {archive.parent}.")
    return next(filter(Path.is_dir, candidates), path.parent)


def read_fleurs_rows(path: Path, options: ManifestOptions) -> Iterator[InputRow]:
    parser = TableParser(path, HEADER, options, audio_directory=find_fleurs_audio_directory(path))
    for line_number, line in iter_file_lines(path):
        cells, error = split_unquoted_line(line.rstrip()), None
        if len(cells) not in (len(HEADER) - 1, len(HEADER)):
            reason = f"the row has {len(cells)} cells, and a row of FLEURS {len(HEADER)}"
            error = RowError(reason, "Copy the file again.")
        yield parser.parse_row(line_number, cells, error)
