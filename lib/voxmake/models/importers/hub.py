"""Downloads from and uploads to the Hugging Face Hub. HF_TOKEN and HF_ENDPOINT apply, as in its tools."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from voxmake.config.bundle import LM_FILE, NGRAM_FILE, SETTINGS_FILE, TOKENIZER_FILE, WHISPER_TOKENIZER_FILE
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
CONFIG_FILE = "config.json"
# The files of a bundle, an ESPnet model or a transformers model. No others are downloaded.
CONFIG_FILE_PATTERNS = ["*.json", "*.yaml"]
MODEL_FILE_PATTERNS = [*CONFIG_FILE_PATTERNS, "*.safetensors", "*.model", "*.pth", "merges.txt"]
# A second copy of the weights, which Whisper large-v3 has beside its half-precision ones.
FP32_VARIANT_PATTERN = "*.fp32[.-]*"
# MMS has over 1,000 language adapters, of which `download_file` fetches one.
ADAPTER_PATTERN = "adapter.*.safetensors"
# Downloaded only for a transformers model that has no safetensors file.
LEGACY_WEIGHTS_PATTERN = "pytorch_model*.bin"
# Planning waits this long for the Hub, and then uses the cache.
LOOKUP_TIMEOUT_S = 5
# The files that one bundle has and the next may lack.
OPTIONAL_BUNDLE_FILES = (LM_FILE, NGRAM_FILE, TOKENIZER_FILE, WHISPER_TOKENIZER_FILE)
REPOSITORY_CARD_FILE = "README.md"
# A bundle would replace the card of a model with such weights, and transformers prefers model.safetensors.
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".nemo")


def is_hub_id(model: str) -> bool:
    """Local paths take precedence, so a misspelled file in an existing directory is never sent to the Hub."""
    match = HUB_ID.fullmatch(model)
    if not match:
        return False
    local_path = Path(model) if match["revision"] else Path(model).parent
    return not local_path.exists()


def download_model(hub_id: str, check_config: Callable[[Path], object]) -> Path:
    """Download `owner/name[@revision]`, and return its cache directory, whose name is the commit hash.

    `check_config` receives that directory before the weights are downloaded, and may raise UserError.
    """
    from huggingface_hub import snapshot_download

    repository, revision = _split_hub_id(hub_id)
    error_message = f"{hub_id} is not a local path, and could not be fetched from the Hub"
    with _convert_errors(error_message):
        directory = Path(
            snapshot_download(repository, revision=revision, allow_patterns=CONFIG_FILE_PATTERNS)
        )
    check_config(directory)
    with _convert_errors(error_message):
        download = partial(
            snapshot_download,
            repository,
            revision=directory.name,
            ignore_patterns=[FP32_VARIANT_PATTERN, ADAPTER_PATTERN],
        )
        download(allow_patterns=MODEL_FILE_PATTERNS)
        if (directory / CONFIG_FILE).exists() and not any(directory.glob("*.safetensors")):
            download(allow_patterns=LEGACY_WEIGHTS_PATTERN)
    return directory


def download_file(hub_id: str, file_name: str) -> None:
    """Add `file_name`, if the repository has it, to the cache directory of `owner/name@commit`."""
    from huggingface_hub import snapshot_download

    repository, revision = _split_hub_id(hub_id)
    with _convert_errors(f"{file_name} could not be fetched from {repository}"):
        snapshot_download(repository, revision=revision, allow_patterns=file_name)


def fetch_config(hub_id: str) -> Path | None:
    """Return a directory with the model's configuration files, or None if neither Hub nor cache has them."""
    from huggingface_hub import model_info, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, revision = _split_hub_id(hub_id)
    with suppress(UserError), _convert_errors(hub_id), disable_progress_bars():
        # A commit hash leaves the cache's branch at the last complete download, which offline use needs.
        commit = model_info(repository, revision=revision, timeout=LOOKUP_TIMEOUT_S).sha
        return Path(snapshot_download(repository, revision=commit, allow_patterns=CONFIG_FILE_PATTERNS))
    with suppress(UserError), _convert_errors(hub_id):
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=CONFIG_FILE_PATTERNS, local_files_only=True
            )
        )
    return None


def upload_bundle(repository: str, files: Mapping[str, Path | bytes], is_public: bool) -> str:
    """Replace the repository's bundle with `files`, keyed by name, in one commit. Returns its URL."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    with _convert_errors(f"Could not push to {repository}"):
        # This does not change the visibility of an existing repository.
        url = api.create_repo(repository, private=not is_public, exist_ok=True)
        info = api.model_info(url.repo_id)
        if not (is_public or info.private):
            raise UserError(f"{url.repo_id} exists and is public. To publish there, add --public.")
        existing_names = {sibling.rfilename for sibling in info.siblings or ()}
        stale_names = _list_stale_files(url.repo_id, existing_names, set(files))
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *map(CommitOperationDelete, stale_names),
        ]
        api.create_commit(url.repo_id, operations, commit_message="Upload a voxmake model")
        # This comes last, so that a failed upload does not publish the earlier content.
        if is_public and info.private:
            api.update_repo_settings(url.repo_id, private=False)
            log.warning("%s was private. It is now public, with its earlier commits.", url.repo_id)
    if stale_names:
        log.warning(
            "Removed %s of the earlier bundle. The repository's history keeps every earlier file; "
            "`huggingface_hub.super_squash_history(%r)` erases it.",
            " and ".join(stale_names),
            url.repo_id,
        )
    return str(url)


def _list_stale_files(repository: str, existing_names: set[str], new_names: set[str]) -> list[str]:
    """List the files of an earlier bundle that the new one lacks. Raises UserError for another model."""
    if SETTINGS_FILE in existing_names:
        return [name for name in OPTIONAL_BUNDLE_FILES if name in existing_names - new_names]
    weights_names = {name for name in existing_names if name.endswith(WEIGHTS_SUFFIXES)}
    if conflicting_names := sorted(weights_names | (existing_names & new_names - {REPOSITORY_CARD_FILE})):
        raise UserError(
            f"{repository} has {conflicting_names[0]}, which is not part of a voxmake bundle, so a push "
            "would overwrite files of another model. Push to another repository."
        )
    return []


def _split_hub_id(hub_id: str) -> tuple[str, str | None]:
    match = HUB_ID.fullmatch(hub_id)
    assert match
    return match["repository"], match["revision"]


@contextmanager
def _convert_errors(message: str) -> Iterator[None]:
    """Re-raise any error as a UserError that starts with `message`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The client raises its own errors, its HTTP library's and ValueError.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(f"{message}: {cause}. Check the name, the network and `hf auth login`.") from None
