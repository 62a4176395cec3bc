"""The interface through which the `convert` and `manifest` stages read a split of any corpus."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from voxmake.audio.recordings import DecodePolicy
from voxmake.audio.segment import AudioSegment
from voxmake.corpora.formats.options import DEFAULT_OPTIONS, ManifestOptions
from voxmake.corpora.formats.paths import get_manifest_directory
from voxmake.corpora.formats.splits import iter_supervisions
from voxmake.corpora.members import iter_directory_members, select_audio_files, select_transcript_files
from voxmake.corpora.reader import TRAINING_SPLITS, Place, Reader
from voxmake.corpora.readers import CUSTOM_READERS, READERS
from voxmake.corpora.supervision import TASK_FIELDS, Supervision
from voxmake.corpora.transcripts import read_transcripts
from voxmake.pipeline.planning.audio_index import AudioIndex
from voxmake.utils.archive import iter_archive_members
from voxmake.utils.archive_member import ArchiveMember
from voxmake.utils.errors import make_printable

# Each file is one utterance with no times, so its timestamps are irrelevant and nothing is limited.
BUILTIN_DECODE_POLICY = DecodePolicy(
    is_strict=True, fills_gaps=False, inspects_files=False, max_amplitude=math.inf
)


class SplitReader(ABC):
    """Yields a split's audio segments and supervisions. The attributes affect stored results."""

    decode_policy: DecodePolicy
    # Whether the audio files are listed independently of the supervisions.
    has_separate_audio: bool
    # Whether the `digest` column covers the source file's bytes. Otherwise it covers the converted samples.
    uses_file_digest: bool
    # Whether audio is copied from existing shards, for a split that is expected to be edited.
    reuses_shards: bool
    # The fields of `Supervision` that this reader provides besides the required ones.
    optional_fields: tuple[str, ...] = ()

    @abstractmethod
    def iter_segments(self, shard_index: int, shard_count: int) -> Iterator[AudioSegment]:
        """Yield the segments of one shard, each with a `display_name`. An id may repeat."""

    @abstractmethod
    def iter_supervisions(self) -> Iterator[Supervision]:
        """Yield all the split's supervisions, including invalid ones."""

    @abstractmethod
    def get_error_hint(self) -> str:
        """Return what to check if most of the split's utterances are rejected."""


class BuiltinSplitReader(SplitReader):
    """Reads the files that a `Reader` describes, from an archive or an unpacked directory."""

    has_separate_audio = True
    # A file's digest does not vary with FFmpeg's version.
    uses_file_digest = True
    reuses_shards = False

    def __init__(self, reader: Reader, source: Path, index: list[Path], language: str, split: str) -> None:
        self.decode_policy = BUILTIN_DECODE_POLICY._replace(inspects_files=reader.inspects_audio)
        self._reader = reader
        self._source = source
        self._index = index
        self._language = language
        self._split = split

    def iter_segments(self, shard_index: int, shard_count: int) -> Iterator[AudioSegment]:
        members = self._iter_members(self._reader.audio(self._language, self._split))
        files = select_audio_files(members, self._reader, self._language, self._split, self._source)
        ids = list(dict(files))
        shard_ids = set(
            ids[len(ids) * shard_index // shard_count : len(ids) * (shard_index + 1) // shard_count]
        )
        for utterance_id, member in files:
            if utterance_id in shard_ids:
                yield AudioSegment(
                    utterance_id, member.container, byte_range=member.byte_range, display_name=member.name
                )

    def iter_supervisions(self) -> Iterator[Supervision]:
        return read_transcripts(self._transcript_files, self._reader, self._split)

    def get_error_hint(self) -> str:
        return (
            f"Check that {self._transcript_files[0].name} matches the audio, that each line has white space "
            "between its id and its text, and that the corpus is complete."
        )

    @cached_property
    def _transcript_files(self) -> list[ArchiveMember]:
        members = self._iter_members(self._reader.transcripts(self._language, self._split))
        return select_transcript_files(members, self._reader, self._language, self._split, self._source)

    def _iter_members(self, location: Place) -> Iterator[ArchiveMember]:
        if self._index:
            for path in location.paths:
                yield from iter_archive_members(self._source, self._index[0], path)
        else:
            yield from iter_directory_members(self._source, location, self._reader)


class CustomSplitReader(SplitReader):
    """Reads an input manifest, in any format of `voxmake.corpora.formats`."""

    decode_policy = DecodePolicy(is_strict=True, max_duration_s=3 * 3600)
    has_separate_audio = False
    # Several segments may share a file.
    uses_file_digest = False
    reuses_shards = True

    def __init__(self, path: Path, options: ManifestOptions, has_tasks: bool, is_test: bool) -> None:
        self._path = path
        self._options = options
        self._has_tasks = has_tasks
        self._is_test = is_test
        self.optional_fields = ("lang", *TASK_FIELDS) if has_tasks else ("lang",)

    def iter_segments(self, shard_index: int, shard_count: int) -> Iterator[AudioSegment]:
        audio_index = AudioIndex.from_manifest(self._path, self._options)
        directory = get_manifest_directory(self._path)
        for segment in audio_index.iter_shard_segments(shard_index, shard_count):
            name = segment.command or os.path.relpath(segment.path, directory)
            if segment.embedded:
                name += f":{segment.embedded.row_index + 1}"
            yield segment._replace(display_name=make_printable(name))

    def iter_supervisions(self) -> Iterator[Supervision]:
        return iter_supervisions(self._path, self._options, self._has_tasks, self._is_test)

    def get_error_hint(self) -> str:
        return f"Correct {self._path.name} as the lines above describe, or widen `durations`."


def create_split_reader(
    reader: str,
    source: Path,
    index: list[Path],
    language: str,
    split: str,
    manifest_options: ManifestOptions | None,
    has_tasks: bool = False,
) -> SplitReader:
    """`reader` is the value of `corpus.reader`. `index` has the index directory if `source` is an archive."""
    if reader in CUSTOM_READERS:
        return CustomSplitReader(
            source, manifest_options or DEFAULT_OPTIONS, has_tasks, split not in TRAINING_SPLITS
        )
    return BuiltinSplitReader(READERS[reader], source, index, language, split)
