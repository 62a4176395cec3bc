"""Separates the errors of a recording from those of the machine that decodes it.

FFmpeg's message cannot: it reports both a failed read and a truncated FLAC file as an I/O error.
"""

import errno
import os
import shutil
import tempfile
import wave
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from voxmake.audio.convert import ConvertedAudio, convert_segments
from voxmake.audio.ffmpeg import DecodeOptions, decode_to_files, format_url
from voxmake.audio.recordings import AudioError, DecodePolicy
from voxmake.audio.segment import AudioSegment
from voxmake.utils.archive_member import ArchiveMember
from voxmake.utils.errors import UserError
from voxmake.utils.file_monitor import is_regular_file

SYSTEM_ERRNOS = (errno.ENOMEM, errno.ESTALE, errno.EACCES, errno.EMFILE, errno.ENFILE, errno.EFBIG)


def retry_segments(
    segments: Sequence[AudioSegment], sample_rate: int, output_directory: Path, policy: DecodePolicy
) -> Iterator[ConvertedAudio | AudioError]:
    """Convert failed `segments` again, from copies of their files, and yield the results in input order.

    An `AudioError` among them describes the recording. A failure of the machine raises an exception.
    """
    if segments:
        _check_ffmpeg(sample_rate)
    for _, group in groupby(segments, lambda segment: segment.recording_key):
        recording_segments = list(group)
        original_path = recording_segments[0].path
        with tempfile.TemporaryDirectory(dir=output_directory) as temp_directory:
            copy_path = Path(temp_directory, f"copy{original_path.suffix}").absolute()
            if _copy_recording(recording_segments[0], copy_path):
                recording_segments = [
                    segment._replace(path=copy_path, byte_range=None) for segment in recording_segments
                ]
            for result in convert_segments(recording_segments, sample_rate, output_directory, policy, 1):
                if isinstance(result, AudioError):
                    result = result._replace(reason=result.reason.replace(str(copy_path), str(original_path)))
                    _check_not_system_error(result, recording_segments[0])
                yield result


def _copy_recording(segment: AudioSegment, copy_path: Path) -> bool:
    """Return False if the recording is missing, a command's output, or part of a Kaldi archive."""
    if not is_regular_file(segment.path) or segment.ark_offset is not None:
        return False
    if segment.byte_range:
        copy_path.write_bytes(ArchiveMember(segment.id, segment.path, segment.byte_range).read())
    else:
        shutil.copyfile(segment.path, copy_path)
    return True


def _check_ffmpeg(sample_rate: int) -> None:
    """A broken installation fails on every file."""
    with tempfile.TemporaryDirectory(prefix="voxmake-") as temp_directory:
        path = Path(temp_directory, "valid.wav")
        with wave.open(str(path), "wb") as wav:
            wav.setparams((1, 2, sample_rate, 0, "NONE", ""))
            wav.writeframes(bytes(2 * sample_rate))
        (output,) = decode_to_files([format_url(path)], [DecodeOptions(sample_rate)], path.parent)
        if output.error or not output.has_samples:
            cause = output.error or "it wrote no samples"
            raise UserError(f"FFmpeg fails on a valid WAV file ({cause}). Repair it, then run again.")


def _check_not_system_error(error: AudioError, segment: AudioSegment) -> None:
    # A failed command is reported with its row, and planning tries it again.
    if not segment.command and any(f"({os.strerror(number)}" in error.reason for number in SYSTEM_ERRNOS):
        raise UserError(f"{error.reason}. Run again. If only this file keeps failing, replace or remove it.")
