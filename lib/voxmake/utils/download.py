"""Downloads an archive over HTTP, and resumes from where an earlier attempt stopped."""

import logging
import time
from pathlib import Path

import requests
from tqdm import tqdm

from voxmake.utils.archive import InvalidArchiveError, validate_archive
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)

TIMEOUT_S = 60
# An attempt that adds bytes resets the count, so a long download survives any number of dropped connections.
MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
RETRY_DELAY_S = 1.0
CHUNK_SIZE = 1 << 16


class DownloadError(UserError):
    def __init__(self, url: str, cause: str) -> None:
        super().__init__(
            f"Could not download {url}: {cause}. Run again to retry. To use a local copy instead, set this "
            "corpus's entry under `sources` to the archive, the directory of archives or the unpacked corpus."
        )


def download_archive(url: str, partial_path: Path) -> None:
    """Complete the file at `partial_path` from `url`, and verify that it is a valid archive."""
    # Identifies the server's version of the file, so that a resumed download never mixes two versions.
    version_path = partial_path.with_name(f"{partial_path.name}.stamp")
    partial_path.touch()
    version_path.touch()
    max_size, attempts_without_progress = partial_path.stat().st_size, 0
    while cause := _attempt_download(url, partial_path, version_path):
        size = partial_path.stat().st_size
        attempts_without_progress = 0 if size > max_size else attempts_without_progress + 1
        max_size = max(max_size, size)
        if attempts_without_progress == MAX_ATTEMPTS_WITHOUT_PROGRESS:
            raise DownloadError(url, cause)
        log.info("Retrying %s: %s.", url, cause)
        time.sleep(RETRY_DELAY_S * attempts_without_progress)
    try:
        validate_archive(partial_path)
    except InvalidArchiveError as error:
        partial_path.unlink()
        raise DownloadError(url, f"the response is not a valid archive ({error.cause})") from None


def _attempt_download(url: str, partial_path: Path, version_path: Path) -> str | None:
    """Send one request. Return the reason to retry, or None if the file is complete."""
    # Requesting the last byte again keeps the range valid when the file is already complete.
    start = max(partial_path.stat().st_size - 1, 0)
    headers = {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_S) as response:
            if url.startswith("https:") and not response.url.startswith("https:"):
                raise DownloadError(url, f"it redirects to {response.url}, which has no TLS")
            return _write_response(url, response, partial_path, version_path, start)
    except requests.exceptions.SSLError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise DownloadError(url, f"the server's TLS certificate is not trusted ({error})") from None
        return f"the TLS connection failed ({error})"
    except requests.RequestException as error:
        return f"the connection failed after {partial_path.stat().st_size} bytes ({error})"


def _write_response(
    url: str, response: requests.Response, partial_path: Path, version_path: Path, start: int
) -> str | None:
    status, headers = response.status_code, response.headers
    status_message = f"the server returned {status} {response.reason}"
    if status >= 500 or status == 429:
        return status_message
    if status not in (200, 206, 416):
        raise DownloadError(url, status_message)
    if status == 200:
        declared_size = headers.get("Content-Length", "")
    else:
        declared_size = headers.get("Content-Range", "").split("/")[-1]
    version = f"{declared_size} {headers.get('ETag') or headers.get('Last-Modified')}"
    if status == 200:
        start = 0
        partial_path.write_bytes(b"")
        version_path.write_text(version)
    elif status == 416 or version_path.read_text() != version:
        partial_path.write_bytes(b"")
        return "the file on the server has changed"
    size = int(declared_size) if declared_size.isdigit() else None
    bar = tqdm(desc=url.split("/")[-1], total=size, initial=start, unit="B", unit_scale=True, disable=None)
    with partial_path.open("r+b") as file, bar:
        file.seek(start)
        for chunk in response.iter_content(CHUNK_SIZE):
            bar.update(file.write(chunk))
        return f"only {file.tell()} of {size} bytes arrived" if size and file.tell() < size else None
