"""Runs a command, and measures the CPU time and peak memory of its process tree."""

import shutil
import subprocess
import sys
import tempfile

from measurement import ResourceUsage


def measure_command(*command: object, may_fail: bool = False) -> ResourceUsage:
    # GNU time is used because a direct child would inherit this process's peak memory.
    with tempfile.NamedTemporaryFile("r") as report:
        arguments = ["time", "--quiet", "--format", "%U %S %M", "--output", report.name, *map(str, command)]
        process = subprocess.run(
            arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8"
        )
        if process.returncode and not may_fail:
            sys.exit(f"{process.stderr}\nCommand failed: {' '.join(map(str, command))}")
        user_s, system_s, kibibytes = map(float, report.read().split())
    return ResourceUsage(user_s + system_s, kibibytes * 1024 / 1e6)


def measure_baseline(program: str, *arguments: object) -> ResourceUsage | None:
    return measure_command(program, *arguments) if shutil.which(program) else None
