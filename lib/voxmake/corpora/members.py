"""Selects the files of one split of a built-in corpus, from an unpacked directory or an archive's index."""

import os
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

from voxmake.corpora.reader import Place, Reader, parse_audio_id
from voxmake.utils.archive_member import ArchiveMember
from voxmake.utils.errors import UnreadableFileError, UserError

# Unpacking leaves up to this many directories above the corpus's paths, as in clean/kb_data_clean_m4a/.
MAX_TOP_DIRECTORIES = 2


def iter_directory_members(root: Path, location: Place, reader: Reader) -> Iterator[ArchiveMember]:
    """Yield the file at `location` below `root`, or all the files in the directory at `location`."""
    prefix = f"{root.name}/" if root.name in reader.top_folders else ""
    for path, depth in product(location.paths, range(MAX_TOP_DIRECTORIES + 1)):
        for match in root.glob("*/" * depth + path):
            if match.is_file():
                yield ArchiveMember(f"{prefix}{match.relative_to(root)}", match)
                continue
            for directory_name, _, names in os.walk(match, onerror=_raise_read_error, followlinks=True):
                directory = Path(directory_name)
                parent_name = f"{prefix}{directory.relative_to(root)}"
                yield from (ArchiveMember(f"{parent_name}/{name}", directory / name) for name in names)


def select_audio_files(
    members: Iterable[ArchiveMember], reader: Reader, language: str, split: str, source: Path
) -> list[tuple[str, ArchiveMember]]:
    """Return the split's audio files with their ids, sorted by id. An id may repeat."""
    files = []
    for member in members:
        utterance_id = parse_audio_id(member.name)
        if (
            utterance_id
            and reader.holds_file(member.name, split)
            and reader.holds_utterance(utterance_id, split)
        ):
            files.append((utterance_id, member))
    if not files:
        raise _create_missing_error(source, reader.audio(language, split), language, split)
    return sorted(files)


def select_transcript_files(
    members: Iterable[ArchiveMember], reader: Reader, language: str, split: str, source: Path
) -> list[ArchiveMember]:
    """Return the split's transcript files, sorted by name."""
    files = sorted(
        member
        for member in members
        if member.name.endswith(reader.text_suffix)
        and not member.name.rpartition("/")[2].startswith(".")
        and reader.holds_file(member.name, split)
    )
    if len(files) > 1 and not reader.text_suffix:
        raise UserError(
            f"{source} has several transcript files for {language} {split}: "
            f"{', '.join(member.name for member in files)}. Set `sources` to one copy of the corpus."
        )
    if not files:
        raise _create_missing_error(source, reader.transcripts(language, split), language, split)
    return files


def _raise_read_error(error: OSError) -> None:
    """`os.walk` would omit the directory's files."""
    raise UnreadableFileError(error.filename, error)


def _create_missing_error(source: Path, location: Place, language: str, split: str) -> UserError:
    return UserError(
        f"{source} lacks {' or '.join(location.paths)}, which {language} {split} needs. It comes from "
        f"{location.archive}. Set `sources` to the directory that contains that archive, or to the unpacked "
        "corpus. To skip a test set, list the others in corpus.test_sets."
    )
