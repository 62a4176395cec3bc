from pathlib import Path

from voxmake.utils.archive import write_index


def run(source: Path, archive_name: str, output_directory: Path) -> None:
    """Validate an archive and index its members, once for all languages."""
    write_index(source, archive_name, output_directory)
