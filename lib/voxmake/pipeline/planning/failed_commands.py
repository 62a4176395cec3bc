"""Remembers the audio commands that have failed, so that planning notices when one starts to succeed.

A command can fail for a reason that no fingerprint covers, such as a server that is down.
"""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from voxmake.audio.commands import run_audio_command
from voxmake.audio.segment import AudioSegment
from voxmake.config.base import compute_hash
from voxmake.pipeline.planning.audio_index import CACHE_DIRECTORY
from voxmake.utils.files import write_text

# One file for each command that has ever failed, named by the command's hash.
RECORD_DIRECTORY = CACHE_DIRECTORY / "commands"


class _CommandRecord(NamedTuple):
    failed_directory: str = ""  # the working directory of its last failure; empty once it has recovered
    recovery_count: int = 0

    @classmethod
    def read(cls, command: str) -> Self:
        path = RECORD_DIRECTORY / compute_hash(command)
        return cls(*json.loads(path.read_bytes())) if path.exists() else cls()

    def write(self, command: str) -> None:
        write_text(RECORD_DIRECTORY / compute_hash(command), json.dumps(self))


def record_command_failure(segment: AudioSegment) -> None:
    """Record that the segment's command gave no audio, unless the error is in what it wrote."""
    if not _writes_output(segment.command, segment.path):
        record = _CommandRecord.read(segment.command)
        record._replace(failed_directory=str(segment.path)).write(segment.command)


def retry_failed_commands(segments: Iterable[AudioSegment]) -> bool:
    """Run the failed commands of `segments`. If one succeeds, count all as recovered and return True."""
    directories = {segment.command: segment.path for segment in segments if segment.command}
    records = {command: _CommandRecord.read(command) for command in directories}
    failed = {command: record for command, record in records.items() if record.failed_directory}
    for command, record in failed.items():
        # Another split may have the same command in another directory, or the corpus may have moved.
        if Path(record.failed_directory).is_dir():
            directories[command] = Path(record.failed_directory)
    if not any(_writes_output(command, directories[command]) for command in failed):
        return False
    for command, record in failed.items():
        _CommandRecord(recovery_count=record.recovery_count + 1).write(command)
    return True


def count_recoveries(segments: Iterable[AudioSegment]) -> int:
    commands = {segment.command for segment in segments if segment.command}
    return sum(_CommandRecord.read(command).recovery_count for command in commands)


def _writes_output(command: str, working_directory: Path) -> bool:
    """Only a manifest that was parsed with `allow_commands` has commands."""
    with tempfile.TemporaryFile() as stdout:
        status, _ = run_audio_command(command, working_directory, stdout)
        return not status and stdout.tell() > 0
