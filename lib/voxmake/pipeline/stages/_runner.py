"""Runs a stage so that its output is stored only if it is complete, and made from the planned data."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from voxmake.pipeline.planning.names import PLANNED_DATA_ARGUMENT
from voxmake.pipeline.stages._arguments import call_stage
from voxmake.utils.files import remove_temp_files, write_atomically
from voxmake.utils.locks import get_lock_path, hold_lock


def run_stage(run: Callable[..., None], arguments: Mapping[str, Any]) -> None:
    """The stage writes to a temporary directory, which is renamed to `output_directory` on success."""
    arguments = dict(arguments)
    with ExitStack() as stack:
        if "output_directory" in arguments:
            final_path = Path(arguments["output_directory"])
            # A job can outlive a killed Snakemake, and then run concurrently with its own rerun.
            stack.enter_context(hold_lock(get_lock_path(final_path), f"making {final_path}"))
            remove_temp_files(final_path.parent, final_path.name)
            temp_directory = stack.enter_context(write_atomically(final_path))
            temp_directory.mkdir()
            arguments["output_directory"] = temp_directory
        if planned_data := arguments.pop(PLANNED_DATA_ARGUMENT, None):
            # Imported here, because most stages read only the store.
            from voxmake.pipeline.planning.external_data import PlannedData

            stack.enter_context(PlannedData.model_validate(planned_data).verify_unchanged())
        call_stage(run, arguments)
