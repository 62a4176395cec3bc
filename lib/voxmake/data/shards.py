"""Shards: uncompressed tar files of FLAC, which are read at the offsets that a manifest gives."""

import io
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from voxmake.config.base import compute_hash
from voxmake.utils.errors import UserError
from voxmake.utils.logs import show_progress

AUDIO_FILE = "audio.tar"
UTTERANCES_FILE = "clips.parquet"
# The `origin` of each utterance that a later conversion may reuse, with its digest, offset and size.
ORIGINS_FILE = "origins.parquet"
# Shards and training sets have the same order, so the utterances of a batch are adjacent on disk.
# The digest shuffles utterances of equal length, which in id order would all come from one recording.
UTTERANCE_ORDER = ["samples", "digest", "id"]
# Reading through a gap up to this size costs less than another request to a file server.
MAX_GAP_BYTES = 1 << 18


class UtteranceRecord(NamedTuple):
    """A row of UTTERANCES_FILE after conversion. Sharding drops `origin`, and adds `offset` and `size`.

    Older shards lack `sample_digest`. Those of built-in corpora also lack `fix`, `recording`, `start` and
    `end`.
    """

    id: str
    file: str  # the source file's name, without the corpus's location
    # Orders the utterances and names training runs. It is the digest of the source file for a built-in
    # corpus, and `sample_digest` for a custom one.
    digest: str = ""
    sample_digest: str = ""  # of the converted samples, so it is comparable across all corpora
    samples: int = 0
    fault: str = ""  # why there is no audio
    fix: str = ""
    recording: str = ""  # see `compute_recording_digest`
    start: float = 0.0  # within the recording, in seconds
    end: float = 0.0
    origin: str = ""  # a hash of everything that determines the samples; empty if they are never reused


class ShardRead(NamedTuple):
    """One contiguous read, and the manifest rows that it covers."""

    shard: int
    start: int
    end: int
    rows: list[int]


@dataclass(frozen=True)
class ShardReader:
    """Reads the audio of a manifest's rows. Each array is a column of the manifest."""

    directories: Sequence[Path]
    shard: NDArray[Any]
    offset: NDArray[Any]
    size: NDArray[Any]

    def __call__(self, rows: Sequence[int]) -> list[NDArray[np.float32]]:
        """Return the waveform of each row index in `rows`."""
        waveforms = {}
        for read in self.plan_reads(rows):
            directory = self.directories[read.shard]
            (content,) = read_byte_ranges(directory, [(read.start, read.end - read.start)])
            for row in read.rows:
                start = self.offset[row] - read.start
                waveforms[row] = _decode_flac(content[start : start + self.size[row]], directory)
        return [waveforms[row] for row in rows]

    def plan_reads(self, rows: Sequence[int]) -> Iterator[ShardRead]:
        """Coalesce the byte ranges of `rows` that are at most MAX_GAP_BYTES apart."""
        locations = sorted({(int(self.shard[row]), int(self.offset[row]), row) for row in rows})
        current = None
        for shard, start, row in locations:
            end = start + int(self.size[row])
            if current and current.shard == shard and start - current.end <= MAX_GAP_BYTES:
                current = current._replace(end=end)
            else:
                if current:
                    yield current
                current = ShardRead(shard, start, end, [])
            current.rows.append(row)
        if current:
            yield current


def write_shard(audio_files: Sequence[Path], path: Path) -> list[tuple[int, int]]:
    """Write WAV or FLAC files to the tar file `path` as FLAC. Return the offset and size of each."""
    byte_ranges = []
    with tarfile.open(path, "w", encoding="utf-8") as archive:
        for audio_file in show_progress(audio_files, "shard", len(audio_files)):
            flac = io.BytesIO()
            if audio_file.suffix == ".flac":
                flac.write(audio_file.read_bytes())
            else:
                soundfile.write(flac, *soundfile.read(audio_file, dtype="int16"), format="FLAC")
            member = tarfile.TarInfo(f"{audio_file.stem}.flac")
            member.size = len(flac.getvalue())
            flac.seek(0)
            archive.addfile(member, flac)
            padded_size = member.size + -member.size % tarfile.BLOCKSIZE
            byte_ranges.append((archive.offset - padded_size, member.size))
    return byte_ranges


def read_byte_ranges(shard_directory: Path, byte_ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """Yield the bytes at each (offset, size) of a shard. An utterance's range is a complete FLAC file."""
    with (shard_directory / AUDIO_FILE).open("rb") as file:
        for offset, size in byte_ranges:
            file.seek(offset)
            yield file.read(size)


def compute_recording_digest(
    file_digests: list[str], ark_offset: int | None = None, channel: int | None = None, command: str = ""
) -> str:
    """Identify a recording by the content of the files that it is decoded from, and not by their paths."""
    return compute_hash(file_digests, ark_offset, channel, command)


def _decode_flac(flac: bytes, shard_directory: Path) -> NDArray[np.float32]:
    try:
        return soundfile.read(io.BytesIO(flac), dtype="float32")[0]
    except soundfile.LibsndfileError:
        raise UserError(
            f"{shard_directory / AUDIO_FILE} is corrupt. Delete its directory and run again to rebuild it."
        ) from None
