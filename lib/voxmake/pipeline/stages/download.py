from pathlib import Path

from voxmake.pipeline.planning.downloads import record_download
from voxmake.utils.download import download_archive
from voxmake.utils.errors import UserError
from voxmake.utils.fingerprint import compute_file_digest
from voxmake.utils.locks import get_lock_path, hold_lock


def run(url: str, archive: Path) -> None:
    """Download `url` to `archive`. After a failure, the next run resumes from `<archive>.partial`."""
    partial_path = archive.with_name(f"{archive.name}.partial")
    with hold_lock(get_lock_path(archive), f"downloading {archive}"):
        download_archive(url, partial_path)
        if not record_download(url, compute_file_digest(partial_path)):
            raise UserError(
                f"{url} now serves different data than at its last download. The new archive is kept: "
                "run the same command again to build new results from it."
            )
        partial_path.replace(archive)
