"""Finds the store entries that neither a published result nor a recorded Snakemake request depends on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tabulate import tabulate
from tqdm import tqdm

from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.planning.run_links import RUNS_DIRECTORY, TRAINING_LINK, find_run_directory
from voxmake.pipeline.planning.run_record import (
    RunRecord,
    list_dependencies,
    list_experiment_directories,
    read_origins,
    read_published_paths,
    resolve_store_paths,
)
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS, list_stage_names
from voxmake.training.run_files import RUN_LOCK_FILE
from voxmake.utils.errors import UserError, format_unknown_name
from voxmake.utils.files import get_final_path, list_temp_files, remove_atomically
from voxmake.utils.locks import get_lock_path, is_lock_held

# Entries of these store directories are deleted only if the user specifies them.
MODEL_DIRECTORY_NAMES = (RUNS_DIRECTORY.name, *list_stage_names("on_request"))
# The Snakemake target that publishes each origin file. Any other is published with wer.tsv.
TARGET_BY_ORIGIN_FILE = {
    ".origin-model": "model",
    ".origin-data": "data.tsv",
    ".origin-suspects": "suspects.tsv",
    ".origin-labels": "pseudo_labels.tsv",
}


@dataclass(frozen=True)
class CleanupPlan:
    """Unused store entries, each with its size in bytes."""

    to_delete: dict[Path, int]
    retained: dict[Path, int]  # unused trained models that the user did not specify

    @classmethod
    def from_store(cls, models_to_delete: Sequence[str]) -> Self:
        """Plan the cleanup of the current directory's store. Raise UserError if it would be unsafe."""
        if not Path(STORE).is_dir():
            raise UserError(f"{Path.cwd()} has no {STORE}. Specify the working directory with --directory.")
        required = _find_required_entries()
        directory_names = {*STAGE_SPECS, RUNS_DIRECTORY.name} - set(list_stage_names("never"))
        directories = [Path(STORE, name) for name in directory_names]
        entries = sorted(entry for directory in directories for entry in directory.glob("[!.]*"))
        unused = [entry for entry in entries if entry not in required]
        # A required entry's temporary file may belong to a job on a node whose locks are not visible here.
        unused_temp_paths = [
            temp_path
            for directory in directories
            for temp_path in list_temp_files(directory)
            if get_final_path(temp_path) not in required
        ]
        for entry in (*unused, *map(get_final_path, unused_temp_paths)):
            if _is_locked(entry):
                raise UserError(
                    f"A job that no request depends on is still writing {entry}. Wait for it, or stop it."
                )

        unused_models = {entry for entry in unused if entry.parent.name in MODEL_DIRECTORY_NAMES}
        selected_models = list(map(Path, models_to_delete))
        for path in selected_models:
            if path in required:
                raise UserError(f"{required[path]} needs {path}. To release it, delete that directory first.")
            if path not in unused_models:
                raise UserError(format_unknown_name("unused model", str(path), map(str, unused_models)))
        retained = unused_models.difference(selected_models)
        to_delete = [entry for entry in unused if entry not in retained] + unused_temp_paths
        return cls(
            to_delete={path: _compute_size_bytes(path) for path in to_delete},
            retained={path: _compute_size_bytes(path) for path in sorted(retained)},
        )

    def delete_entries(self) -> None:
        for path in self.to_delete:
            remove_atomically(path)

    def format_summary(self, is_deleted: bool) -> Iterator[str]:
        """Yield the blocks of text that `voxmake clean` prints."""
        entry_counts = Counter(path.parent for path in self.to_delete)
        sizes = Counter[Path]()
        for path, size in self.to_delete.items():
            sizes[path.parent] += size
        if not entry_counts:
            yield "There is nothing to free."
        else:
            rows = [
                (directory, entry_counts[directory], _format_size(size))
                for directory, size in sizes.most_common()
            ]
            yield tabulate(rows, ["Directory", "Entries", "Size"], colalign=("left", "right", "right"))
            total = _format_size(sizes.total())
            yield f"Freed {total}." if is_deleted else f"With --delete, this would free {total}."
        if self.retained:
            yield "\nNo result needs these trained models. They are kept unless you list them after --delete."
            yield tabulate(
                [(path, _format_size(size)) for path, size in self.retained.items()], tablefmt="plain"
            )


def _find_required_entries() -> dict[Path, Path]:
    """Map each required store entry to the directory of an experiment that requires it."""
    required: dict[Path, Path] = {}
    consumed_stage_names = list_stage_names("consumed")
    for directory in list_experiment_directories():
        record = RunRecord.read(directory)
        inputs, requested_paths = (record.inputs, record.requested_paths) if record else ({}, set())
        _check_dependencies_recorded(directory, record)
        paths = list_dependencies(requested_paths | read_published_paths(directory), inputs)
        # An upstream's cached features are required only by a stage that has not finished.
        pending_inputs = {
            input_path for path in paths if not Path(path).exists() for input_path in inputs.get(path, ())
        }
        for path in paths:
            entry = _get_store_entry(path)
            if entry.parent.name not in consumed_stage_names or path in pending_inputs:
                required |= dict.fromkeys(_find_linked_entries(entry), directory)
                if run_directory := find_run_directory(path):
                    required[run_directory] = directory
    return required


def _check_dependencies_recorded(directory: Path, record: RunRecord | None) -> None:
    """Raise UserError if the experiment has a published result whose inputs are not in `record`."""
    message = (
        "The dependency graph of {} is not recorded, so nothing is safe to delete. Run Snakemake on it once."
    )
    for origin_path, store_path in read_origins(directory).items():
        if not record or store_path not in record.inputs:
            target = origin_path.with_name(TARGET_BY_ORIGIN_FILE.get(origin_path.name, "wer.tsv"))
            raise UserError(f"{message.format(target)} To discard it instead, delete {origin_path}.")
    if not record and (directory / TRAINING_LINK).is_symlink():
        raise UserError(message.format(directory / "model"))


def _get_store_entry(path: str) -> Path:
    """Return the <store>/<stage>/<entry> prefix of `path`."""
    return Path(*Path(path).parts[: len(RUNS_DIRECTORY.parts) + 1])


def _find_linked_entries(entry: Path) -> set[Path]:
    """Return `entry` and, transitively, the entries that its files link to, as a fused model's do."""
    link_targets = [path.parent / path.readlink() for path in entry.glob("*") if path.is_symlink()]
    target_entries = {
        _get_store_entry(path) for target in link_targets for path in resolve_store_paths(target.parent)
    }
    return {entry}.union(*map(_find_linked_entries, target_entries - {entry}))


def _is_locked(entry: Path) -> bool:
    download_locks = entry.glob("**/.locks/*") if entry.parent.name == "download" else ()
    return any(map(is_lock_held, (get_lock_path(entry), entry / RUN_LOCK_FILE, *download_locks)))


def _compute_size_bytes(root: Path) -> int:
    return sum(path.lstat().st_size for path in (root, *root.rglob("*")))


def _format_size(size_bytes: int) -> str:
    return f"{tqdm.format_sizeof(size_bytes)}B"
