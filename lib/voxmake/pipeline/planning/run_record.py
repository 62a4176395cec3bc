"""Records what was last requested of an experiment, and every stage that this and its results depend on.

With the record, `voxmake status` and `voxmake clean` need neither the configuration nor the corpus.
"""

import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ConfigDict

from voxmake.evaluation.results.files import ORIGIN_FILE
from voxmake.pipeline.planning.names import RESULTS, STORE
from voxmake.pipeline.planning.stage import Stage
from voxmake.utils.files import read_versioned, write_text

FORMAT = 1
RECORD_FILE = ".plan.json"
# A process's creation time is derived from the boot time, which shifts when the clock is set.
CLOCK_TOLERANCE_S = 5
# The longest time between Snakemake's taking its lock and writing its request.
MAX_STARTUP_S = 600

_SERIALIZED_NAMES = {
    "stage_paths": "wanted",
    "requested_at": "asked_at",
    "process_id": "process",
    "process_created_at": "born_at",
}


class RunRequest(BaseModel):
    """The stages that one Snakemake process was started for."""

    model_config = ConfigDict(
        alias_generator=lambda name: _SERIALIZED_NAMES.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    stage_paths: list[str]
    requested_at: float
    host: str
    process_id: int
    process_created_at: float
    on_slurm: bool

    @property
    def is_live(self) -> bool:
        """Whether that process is still running."""
        if self.host != socket.gethostname():
            # Snakemake takes its lock just before the request is written, and holds it until it exits.
            lock_paths = Path(".snakemake/locks").glob("*.output.lock")
            return any(abs(path.stat().st_mtime - self.requested_at) < MAX_STARTUP_S for path in lock_paths)
        try:
            process = psutil.Process(self.process_id)
            is_same_process = abs(process.create_time() - self.process_created_at) < CLOCK_TOLERANCE_S
            return is_same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class RunRecord(BaseModel):
    """The content of an experiment's `.plan.json`."""

    format: int = FORMAT
    requests: list[RunRequest]  # the latest request, after those that were still live when it was made
    inputs: dict[str, list[str]]  # each stage's input paths, by its path

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        path = directory / RECORD_FILE
        return cls.model_validate(read_versioned(path, FORMAT)) if path.exists() else None

    @classmethod
    def write(
        cls, directory: Path, requested_paths: set[str], planned_inputs: dict[str, list[str]], on_slurm: bool
    ) -> Self:
        """Add this process's request to the record in `directory`, and drop what is no longer needed."""
        record = cls.read(directory) or cls(requests=[], inputs={})
        process = psutil.Process()
        new_request = RunRequest(
            stage_paths=sorted(requested_paths),
            requested_at=time.time(),
            host=socket.gethostname(),
            process_id=process.pid,
            process_created_at=process.create_time(),
            on_slurm=on_slurm,
        )
        record.requests = [*(request for request in record.requests if request.is_live), new_request]
        inputs = record.inputs | planned_inputs
        required_paths = list_dependencies(record.requested_paths | read_published_paths(directory), inputs)
        record.inputs = {path: inputs[path] for path in required_paths if path in inputs}
        write_text(directory / RECORD_FILE, record.model_dump_json())
        return record

    @property
    def requested_paths(self) -> set[str]:
        return {path for request in self.requests for path in request.stage_paths}

    @property
    def is_live(self) -> bool:
        return any(request.is_live for request in self.requests)

    @property
    def is_abandoned(self) -> bool:
        """Whether Snakemake exited before it had made every requested stage."""
        return not self.is_live and not all(Path(path).exists() for path in self.requested_paths)


def list_experiment_directories() -> list[Path]:
    return sorted(
        path for path in Path(RESULTS).glob("*/*") if path.is_dir() and not path.is_relative_to(STORE)
    )


def read_origins(directory: Path) -> dict[Path, str]:
    """Map each origin file in an experiment's `directory` to the stage path that it names."""
    origin_files = (*directory.glob(f"{ORIGIN_FILE}-*"), *directory.glob(f"*/{ORIGIN_FILE}"))
    return {path: path.read_text().partition("\n")[0] for path in origin_files}


def read_published_paths(directory: Path) -> set[str]:
    """Return the stage paths from which the results in `directory` were published."""
    return set(read_origins(directory).values())


def list_dependencies(
    paths: Iterable[str], inputs: Mapping[str, list[str]], should_visit: Callable[[str], bool] = bool
) -> list[str]:
    """List `paths` and their transitive `inputs` depth first, with each stage after its inputs.

    A path for which `should_visit` is false is omitted, and its inputs are not followed.
    """
    visited: set[str] = set()

    def visit_paths(siblings: Iterable[str]) -> Iterator[str]:
        for path in siblings:
            if path not in visited and should_visit(path):
                visited.add(path)
                yield from visit_paths(inputs.get(path, ()))
                yield path

    return list(visit_paths(sorted(paths)))


def resolve_store_paths(path: str | Path) -> list[str]:
    """Return the path under `STORE` that `path` resolves to, or an empty list if it is outside the store."""
    resolved_path, store_directory = Path(path).resolve(), Path(STORE).resolve()
    if not resolved_path.is_relative_to(store_directory):
        return []
    return [str(STORE / resolved_path.relative_to(store_directory))]


def list_input_paths(stage: Stage) -> list[str]:
    """List every path in the store that `stage` reads."""
    paths = [path for input_paths in stage.inputs.values() for path in input_paths]
    # A recipe may name a path in the store, such as a directory of downloads or an ARPA file.
    if stage.source and not stage.source.producer_paths:
        for location in filter(None, (stage.source.location, *stage.source.files)):
            paths += resolve_store_paths(location)
    return paths
