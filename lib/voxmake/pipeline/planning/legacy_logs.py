"""Recovers the events of a stored job that has a log and no events file.

The patterns describe logs that are already on disk. They must not follow changes to the messages.
"""

import re
from pathlib import Path

from voxmake.pipeline.planning.job_events import JobEvent

ENTRY_PREFIX = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+ ([A-Z]+) ", re.MULTILINE)
TRACEBACK_FRAMES = re.compile(r"\n(?s:.*)Traceback \(most recent call last\):\n(?: .*\n)*")
STOP_MESSAGE = re.compile(r"Interrupted\.|Training was stopped")


def parse_legacy_log(log_path: Path) -> list[JobEvent]:
    _, *fields = ENTRY_PREFIX.split(log_path.read_text(encoding="utf-8", errors="replace"))
    events = []
    for level, text in zip(fields[::2], fields[1::2], strict=True):
        if level == "WARNING":
            events.append(JobEvent("warning", text.strip()))
        elif level == "ERROR":
            message = TRACEBACK_FRAMES.sub(" ", text.strip())
            events.append(JobEvent("stopped" if STOP_MESSAGE.search(message) else "error", message))
    return events
