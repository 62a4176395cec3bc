"""A job's warnings and errors as JSON lines beside its log, from which its state is read."""

import json
import logging
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from voxmake.utils.errors import StoppedError

EventKind = Literal["warning", "error", "stopped"]


class JobEvent(NamedTuple):
    kind: EventKind
    message: str


def get_events_path(log_path: Path) -> Path:
    return log_path.with_suffix(".events.jsonl")


class JobEventHandler(logging.Handler):
    """Appends an event for each warning and error. Create it before the log at `log_path` is opened.

    Snakemake deletes the log before each attempt, so a missing log means that the events are obsolete. The
    ranks of a distributed training find the log, and add to the events of the process that started them.
    """

    def __init__(self, log_path: Path) -> None:
        super().__init__(logging.WARNING)
        self.path = get_events_path(log_path)
        if not log_path.exists():
            self.path.unlink(missing_ok=True)
        self.path.touch()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(self.format(record) + "\n")
        except OSError:
            self.handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().strip()
        if record.exc_info:
            message += " " + "".join(traceback.format_exception_only(record.exc_info[1])).strip()
        return json.dumps(JobEvent(_classify_record(record), message)._asdict())


def _classify_record(record: logging.LogRecord) -> EventKind:
    if record.levelno < logging.ERROR:
        return "warning"
    # The stage runner logs the exception object itself as the message.
    return "stopped" if isinstance(record.msg, StoppedError) else "error"


def read_events(path: Path) -> list[JobEvent]:
    events = []
    for line in path.read_bytes().splitlines():
        # A killed job, or ranks that append over a network file system, can leave a partial line.
        with suppress(ValueError):
            fields = json.loads(line)
            events.append(JobEvent(fields["kind"], fields["message"]))
    return events
