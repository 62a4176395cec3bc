"""Finds a model's files on disk, in a zip file or on the Hub, and loads them with the matching importer."""

import gc
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from voxmake.config.bundle import SETTINGS_FILE, BundleSettings
from voxmake.config.yaml_file import read_yaml
from voxmake.models.importers import hub
from voxmake.models.importers.espnet.options import parse_lm_settings
from voxmake.models.importers.espnet.owsm_options import parse_settings
from voxmake.models.importers.espnet.pack import find_configs, find_pack, find_rewritten_tokens
from voxmake.models.importers.huggingface_config import read_model_info
from voxmake.models.importers.huggingface_vocabulary import list_adapter_languages, read_ctc_vocabulary
from voxmake.models.importers.whisper_config import is_whisper_model, read_whisper_info
from voxmake.utils.errors import UserError

if TYPE_CHECKING:
    from voxmake.models.bundle import Bundle

# Weights barely compress, so a zip file with a higher ratio holds no model.
MAX_COMPRESSION_RATIO = 20
# Up to this size any ratio is accepted, as text files compress far more.
ALWAYS_ALLOWED_BYTES = 100_000_000
ALL_MODEL_FILE_PATTERNS = (*hub.MODEL_FILE_PATTERNS, hub.LEGACY_WEIGHTS_PATTERN)


class ModelKind(IntEnum):
    """What planning must know about a model. The values are stored."""

    ORDINARY = 0
    CORRECTED_TOKENS = 1  # The importer has to correct the model's token list.
    WHISPER = 2
    LANGUAGE_ADAPTERS = 3  # The experiment's language selects one.


def load_bundle(model: str | Path, language: str | None = None) -> "Bundle":
    """Load a bundle, an ESPnet directory, zip or .pth file, a transformers model, or a Hub id of one.

    `language` selects the adapter of a model that has one for each language. Other models ignore it.
    """
    # Planning imports this module, so whatever imports torch is imported here.
    from voxmake.models.bundle import Bundle

    with open_model(model) as (path, hub_id):
        if bundle_directory := _find_directory_with(path, SETTINGS_FILE):
            return Bundle.load(bundle_directory)
        if _is_transformers_model(path):
            if is_whisper_model(path):
                from voxmake.models.importers.whisper import read_whisper_model

                return read_whisper_model(path, hub_id)
            from voxmake.models.importers.huggingface import read_ctc_model

            bundle = read_ctc_model(path, hub_id, language)
            gc.collect()  # A reference cycle holds transformers' copy of the weights.
            return bundle
        from voxmake.models.importers.espnet.convert import read_pack

        return read_pack(find_pack(path))


@contextmanager
def open_model(model: str | Path, is_upstream: bool = False) -> Iterator[tuple[Path, str | None]]:
    """Yield the local path of `model`, downloaded or extracted, and `owner/name@commit` for a Hub model."""
    if isinstance(model, str) and hub.is_hub_id(model):
        directory = hub.download_model(model, lambda path: check_config(path, model, is_upstream))
        yield directory, f"{model.partition('@')[0]}@{directory.name}"
    else:
        with _open_local_model(model, ALL_MODEL_FILE_PATTERNS) as path:
            yield path, None


@contextmanager
def open_config(model: str) -> Iterator[tuple[Path | None, str | None]]:
    """As `open_model`, but without fetching weights. The path is None if the Hub cannot supply the files."""
    if hub.is_hub_id(model):
        yield hub.fetch_config(model), model
    else:
        with _open_local_model(model, hub.CONFIG_FILE_PATTERNS) as path:
            yield path, None


def check_config(path: Path, hub_id: str | None, is_upstream: bool) -> ModelKind:
    """Raise UserError if the configuration files at `path` describe a model that voxmake cannot load.

    It imports no torch.
    """
    if is_upstream:
        read_model_info(path, hub_id)
        return ModelKind.ORDINARY
    if bundle_directory := _find_directory_with(path, SETTINGS_FILE):
        return (
            ModelKind.WHISPER if BundleSettings.read(bundle_directory).model.whisper else ModelKind.ORDINARY
        )
    if _is_transformers_model(path):
        if is_whisper_model(path):
            read_whisper_info(path, hub_id)
            return ModelKind.WHISPER
        read_model_info(path, hub_id)
        if list_adapter_languages(path):
            return ModelKind.LANGUAGE_ADAPTERS
        has_conflicts = read_ctc_vocabulary(path, hub_id).has_conflicts
        return ModelKind.CORRECTED_TOKENS if has_conflicts else ModelKind.ORDINARY
    config_path, *lm_config_paths = find_configs(path)
    config = read_yaml(config_path)
    parse_settings(config, hub_id or config_path)
    for lm_config_path in lm_config_paths:
        parse_lm_settings(read_yaml(lm_config_path), lm_config_path)
    return ModelKind.CORRECTED_TOKENS if find_rewritten_tokens(config) else ModelKind.ORDINARY


def list_model_files(model: str) -> list[Path]:
    """Return the files that the local `model` is read from, without importing torch."""
    path = _resolve_path(model)
    if _is_zip(path):
        return [path]
    if bundle_directory := _find_directory_with(path, SETTINGS_FILE):
        return [bundle_directory / name for name in BundleSettings.read(bundle_directory).list_files()]
    config_directory = _find_directory_with(path, hub.CONFIG_FILE)
    if config_directory and _is_transformers_model(config_directory):
        return sorted(
            file for file in config_directory.iterdir() if _matches_any(file.name, ALL_MODEL_FILE_PATTERNS)
        )
    return [file for file in find_pack(path) if file]


def format_public_name(model: str) -> str:
    """Return how a model card refers to `model`, which must not reveal a local path."""
    return f"`{model}`" if hub.is_hub_id(model) else "a local model"


def _resolve_path(model: str | Path) -> Path:
    path = Path(model).expanduser()
    if not path.exists():
        hint = f" If {model} is on the Hub, write {model}@main." if hub.HUB_ID.fullmatch(str(model)) else ""
        raise UserError(
            f"The model {path} does not exist. Name its directory or zip file, or a Hub id.{hint}"
        )
    return path


def _is_transformers_model(directory: Path) -> bool:
    return (directory / hub.CONFIG_FILE).is_file() and not (directory / "meta.yaml").exists()


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _find_directory_with(path: Path, file_name: str) -> Path | None:
    """Search `path`, then its subdirectories, as a zip file or an experiment's results nest the model."""
    matches = list(path.glob(file_name)) or list(path.glob(f"[!.]*/{file_name}"))
    return matches[0].parent if len(matches) == 1 else None


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


@contextmanager
def _open_local_model(model: str | Path, patterns: Sequence[str]) -> Iterator[Path]:
    with _extract_if_zip(_resolve_path(model), patterns) as path:
        yield _find_directory_with(path, hub.CONFIG_FILE) or path


@contextmanager
def _extract_if_zip(path: Path, patterns: Sequence[str]) -> Iterator[Path]:
    if not _is_zip(path):
        yield path
        return
    max_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
    with tempfile.TemporaryDirectory(prefix=f"{path.name}-") as temp_directory:
        try:
            with zipfile.ZipFile(path) as archive:
                members = [
                    member
                    for member in archive.infolist()
                    if _matches_any(Path(member.filename).name, patterns)
                ]
                if sum(member.file_size for member in members) > max_bytes:
                    raise UserError(
                        f"{path} would unpack to over {MAX_COMPRESSION_RATIO} times its size, "
                        "so it holds no model."
                    )
                archive.extractall(temp_directory, members)
        except zipfile.BadZipFile as error:
            raise UserError(f"{path} is corrupt ({error}). Download it again.") from None
        yield Path(temp_directory)
