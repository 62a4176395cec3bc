"""The software versions that produced a result."""

import json
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from voxmake import PIPELINE
from voxmake.training.run_files import SOFTWARE_FILE
from voxmake.utils.files import write_text

LIBRARIES = ("torch", "snakemake", "sentencepiece")
GIT_DESCRIBE = ("git", "--no-optional-locks", "describe", "--always", "--exclude=*", "--abbrev=12", "--dirty")


def describe_software_versions() -> str:
    """Return one line with the versions of voxmake, Python and LIBRARIES."""
    voxmake_version = f"voxmake {_get_version('voxmake')}".strip()
    parts = [voxmake_version, f"commit {_get_commit()}", f"Python {platform.python_version()}"]
    for library in LIBRARIES:
        if version := _get_version(library):
            parts.append(f"{library} {version}")
    return ", ".join(parts)


def read_software_versions(run_directory: Path) -> list[str]:
    """Return a line for each environment in which the run trained. A resumed run may have several."""
    path = run_directory / SOFTWARE_FILE
    return path.read_text().splitlines() if path.exists() else []


def record_software_versions(run_directory: Path) -> None:
    """Add the current environment's line to the run's record, unless it is already there."""
    lines = dict.fromkeys([*read_software_versions(run_directory), describe_software_versions()])
    write_text(run_directory / SOFTWARE_FILE, "".join(f"{line}\n" for line in lines))


def _get_version(package: str) -> str:
    return next((distribution.version for distribution in metadata.distributions(name=package)), "")


def _get_commit() -> str:
    if (PIPELINE / ".git").exists() and shutil.which("git"):
        process = subprocess.run(GIT_DESCRIBE, cwd=PIPELINE, capture_output=True, text=True)
        return process.stdout.strip() or "unknown"
    # pip records the commit of a package that it installed from git.
    for distribution in metadata.distributions(name="voxmake"):
        direct_url = json.loads(distribution.read_text("direct_url.json") or "{}")
        if "vcs_info" in direct_url:
            return direct_url["vcs_info"]["commit_id"][:12]
    return "unknown"
