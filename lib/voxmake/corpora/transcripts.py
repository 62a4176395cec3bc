"""Parses the transcript files of a built-in corpus into supervisions."""

from collections.abc import Iterator, Sequence

from voxmake.corpora.reader import Reader
from voxmake.corpora.supervision import Supervision
from voxmake.utils.archive_member import ArchiveMember
from voxmake.utils.errors import UserError
from voxmake.utils.lines import iter_numbered_lines


def read_transcripts(files: Sequence[ArchiveMember], reader: Reader, split: str) -> Iterator[Supervision]:
    for file in files:
        if reader.text_suffix:
            utterance_id = file.name.rpartition("/")[2].removesuffix(reader.text_suffix)
            text = " ".join(line for _, line in iter_numbered_lines(file.read(), file.name))
            yield Supervision(utterance_id, text, reader.speaker(utterance_id), file.name)
        else:
            yield from _parse_lines(file, reader, split)


def _parse_lines(file: ArchiveMember, reader: Reader, split: str) -> Iterator[Supervision]:
    utterance_count = extra_column_count = 0
    for line_number, line in iter_numbered_lines(file.read(), file.name):
        location = f"{file.name}:{line_number}"
        utterance_id, text = reader.parse(line.strip()) or ("", line.strip())
        if not utterance_id:
            error = f"the line has no utterance id ({text[:60]!r})"
            yield Supervision("", text, "", location, error, "Correct the line, or remove it.")
        elif reader.holds_utterance(utterance_id, split):
            utterance_count += 1
            if "\t" in text.strip():
                extra_column_count += 1
            yield Supervision(utterance_id, text, reader.speaker(utterance_id), location)
    if utterance_count == extra_column_count > 1:
        raise UserError(f"{file.name} has more than two columns. Keep only the file name and the text.")
