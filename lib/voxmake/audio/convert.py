"""Converts audio segments to mono 16-bit WAV files, one for each utterance."""

import hashlib
import io
import re
import wave
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from voxmake.audio.recordings import (
    SAMPLE_CHUNK_SIZE,
    Audio,
    AudioError,
    DecodePolicy,
    batch_segments,
    is_file,
    is_repaired,
    iter_chunks,
    open_segments,
)
from voxmake.audio.segment import AudioSegment

FULL_SCALE = 32768
SAFE_FILE_NAME = re.compile(r"[^./\\\x00][^/\\\x00]*")
MAX_FILE_NAME_BYTES = 240
DIGEST_LENGTH = 16


class ConvertedAudio(NamedTuple):
    num_samples: int
    sample_digest: str  # of the 16-bit samples, so it does not depend on the file that contained them
    is_repaired: bool = False


def convert_segments(
    segments: Sequence[AudioSegment],
    sample_rate: int,
    output_directory: Path,
    policy: DecodePolicy,
    threads: int,
) -> Iterator[ConvertedAudio | AudioError]:
    """Write `<id>.wav` for each readable segment, and yield each segment's result in input order."""
    convert_batch = partial(_convert_batch, sample_rate, output_directory, policy)
    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(convert_batch, batch_segments(segments)):
            yield from results


def restore_flac(
    utterance_id: str, flac: bytes, sample_digest: str, output_directory: Path
) -> ConvertedAudio | None:
    """Write `<id>.flac` from an existing shard. Return None if its samples do not match `sample_digest`."""
    sample_hash, num_samples = hashlib.sha256(), 0
    try:
        for chunk in soundfile.blocks(io.BytesIO(flac), SAMPLE_CHUNK_SIZE, dtype="int16"):
            sample_hash.update(chunk.tobytes())
            num_samples += len(chunk)
    except soundfile.LibsndfileError:
        return None
    if sample_hash.hexdigest()[:DIGEST_LENGTH] != sample_digest:
        return None
    get_utterance_path(output_directory, utterance_id, ".flac").write_bytes(flac)
    return ConvertedAudio(num_samples, sample_digest)


def get_utterance_path(directory: Path, utterance_id: str, suffix: str = ".wav") -> Path:
    """An id that could escape `directory`, or is too long for a file name, is replaced by its digest."""
    encoded_id = utterance_id.encode()
    is_safe = SAFE_FILE_NAME.fullmatch(utterance_id) and len(encoded_id) <= MAX_FILE_NAME_BYTES
    return directory / f"{utterance_id if is_safe else hash_bytes(encoded_id)}{suffix}"


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def _convert_batch(
    sample_rate: int, output_directory: Path, policy: DecodePolicy, batch: list[AudioSegment]
) -> list[ConvertedAudio | AudioError]:
    errors = [_check_file_size(segment) for segment in batch]
    results: dict[int, ConvertedAudio | AudioError] = {
        index: error for index, error in enumerate(errors) if error
    }
    indices = [index for index, error in enumerate(errors) if not error]
    decoded = open_segments([batch[index] for index in indices], sample_rate, policy)
    for index, (utterance_id, audio) in zip(indices, decoded, strict=True):
        if isinstance(audio, AudioError):
            results[index] = audio
        else:
            results[index] = write_wav(audio, sample_rate, get_utterance_path(output_directory, utterance_id))
    return [results[index] for index in range(len(batch))]


def _check_file_size(segment: AudioSegment) -> AudioError | None:
    if segment.ark_offset is not None or segment.command or not is_file(segment.path):
        return None
    _, size = segment.byte_range or (0, segment.path.stat().st_size)
    return None if size else AudioError(f"{segment.path} is empty", "Copy it again")


def write_wav(audio: Audio, sample_rate: int, path: Path) -> ConvertedAudio:
    sample_hash = hashlib.sha256()
    # libsndfile calls fsync on a file that it opens, and prints a traceback if a Python file's write fails.
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setparams((1, 2, sample_rate, len(audio), "NONE", ""))
        for chunk in iter_chunks(audio):
            pcm = _convert_to_pcm(chunk)
            wav.writeframesraw(pcm.tobytes())
            sample_hash.update(pcm.tobytes())
    return ConvertedAudio(len(audio), sample_hash.hexdigest()[:DIGEST_LENGTH], is_repaired(audio))


def _convert_to_pcm(samples: NDArray[np.float32]) -> NDArray[np.int16]:
    return (samples * FULL_SCALE).round().clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
