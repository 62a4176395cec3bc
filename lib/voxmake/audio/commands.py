"""Runs the shell commands that an input manifest gives in place of audio files."""

import subprocess
from pathlib import Path
from typing import IO


def run_audio_command(command: str, working_directory: Path, stdout: IO[bytes]) -> tuple[int, str]:
    """Return the exit status and standard error.

    This is the only function that passes an input manifest's text to a shell. Readers check `allow_commands`.
    """
    process = subprocess.run(
        command,
        shell=True,
        cwd=working_directory,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
    )
    return process.returncode, process.stderr.decode(errors="replace")
