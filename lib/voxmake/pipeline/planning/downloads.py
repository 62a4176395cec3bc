"""The fingerprint of a downloaded archive, and the revision of a downloaded model.

Before its download, an archive can be identified only by its URL. The download records the content's digest,
which maps a later local copy to the same results, and reveals when a URL starts to serve different data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voxmake.config.base import compute_hash
from voxmake.models.importers.hub import is_hub_id
from voxmake.models.importers.loading import open_model
from voxmake.pipeline.planning.names import STORE
from voxmake.utils.files import write_text

# One file for each URL, named by the URL's hash, with the digests that it has served in order.
HISTORY_DIRECTORY = Path(STORE, "fingerprints", "urls")
# One file for each stage that has fetched a model from the Hub, with the model's commit.
REVISIONS_DIRECTORY = Path(STORE, "fingerprints", "revisions")


def get_url_fingerprint(url: str) -> str:
    url_hash = compute_hash(url)
    history = _read_history(HISTORY_DIRECTORY / url_hash)
    return url_hash if not history or history[-1] == history[0] else get_local_fingerprint(history[-1])


def get_local_fingerprint(content_digest: str) -> str:
    """Return the hash of a URL whose first download had this content, or otherwise `content_digest`."""
    paths = sorted(HISTORY_DIRECTORY.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)
    return next((path.name for path in paths if _read_history(path)[0] == content_digest), content_digest)


def record_download(url: str, content_digest: str) -> bool:
    """Record what `url` served. Return False if that differs from the content that planning assumed."""
    path = HISTORY_DIRECTORY / compute_hash(url)
    history = _read_history(path)
    if history and history[-1] == content_digest:
        return True
    write_text(path, "\n".join([*history, content_digest]))
    return not history


@contextmanager
def pin_hub_revision(model: str, stage_name: str, is_upstream: bool = False) -> Iterator[str]:
    """Add to a Hub id the commit that the stage loaded first, so that its hash always means one model.

    The commit is recorded only if the block succeeds, so a repaired repository is fetched again.
    A local `model` is yielded unchanged.
    """
    if not is_hub_id(model):
        yield model
        return
    path = REVISIONS_DIRECTORY / stage_name
    if path.exists():
        commit = path.read_text()
    else:
        with open_model(model, is_upstream) as (snapshot_directory, _):
            commit = snapshot_directory.name
    yield f"{model.partition('@')[0]}@{commit}"
    write_text(path, commit)


def _read_history(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
