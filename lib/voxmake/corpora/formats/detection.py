"""Detects the format of an input manifest."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from voxmake.corpora.formats.delimited import read_delimited_rows
from voxmake.corpora.formats.fleurs import find_fleurs_audio_directory, is_fleurs_table, read_fleurs_rows
from voxmake.corpora.formats.jsonl import find_nemo_audio_directory, read_json_rows
from voxmake.corpora.formats.kaldi import find_kaldi_directory, read_kaldi_rows
from voxmake.corpora.formats.lhotse import (
    detect_lhotse_type,
    find_lhotse_audio_root,
    list_lhotse_files,
    read_lhotse_rows,
)
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.parquet import read_parquet_rows
from voxmake.corpora.formats.paths import is_glob
from voxmake.corpora.formats.row import InputRow
from voxmake.corpora.formats.sidecars import list_sidecar_files, read_sidecar_rows
from voxmake.corpora.formats.spreadsheet import read_spreadsheet_rows
from voxmake.corpora.formats.table_shards import find_shard_splits, list_glob_files, list_parquet_shards
from voxmake.corpora.formats.utterance_ids import assign_missing_ids
from voxmake.utils.errors import UserError

TableReader = Callable[[Path, ManifestOptions], Iterator[InputRow]]

TEXT_TABLE_READERS: dict[str, TableReader] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_delimited_rows),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_rows),
}
TABLE_READERS: dict[str, TableReader] = {
    **TEXT_TABLE_READERS,
    **{f"{suffix}.gz": read_table for suffix, read_table in TEXT_TABLE_READERS.items()},
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_spreadsheet_rows),
    ".parquet": read_parquet_rows,
}
# The table of a Hugging Face AudioFolder.
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class InputManifest(NamedTuple):
    read_rows: Callable[[ManifestOptions], Iterator[InputRow]]
    # The files whose content determines the rows.
    files: list[Path]
    # The paths whose names determine the rows: the base directory, or the audio files of a directory.
    referenced_paths: list[Path]
    # Whether `options.columns` assigns the roles of its fields.
    has_columns: bool = True


def get_table_suffix(path: Path) -> str | None:
    return next((suffix for suffix in TABLE_READERS if path.name.lower().endswith(suffix)), None)


def is_spreadsheet(path: Path) -> bool:
    return TABLE_READERS.get(get_table_suffix(path) or "") is read_spreadsheet_rows


def open_input_manifest(path: Path) -> InputManifest:
    """`path` is a table, a glob of tables, a toolkit's manifest, or a directory in a supported layout."""
    if is_glob(path):
        return _open_shards(list_glob_files(path))
    if kaldi_directory := find_kaldi_directory(path):
        return InputManifest(
            partial(read_kaldi_rows, kaldi_directory),
            list(kaldi_directory.list_files().values()),
            kaldi_directory.find_audio_root().list_referenced_paths(),
            has_columns=False,
        )
    if not path.is_dir():
        return _add_missing_ids(_open_file(path))
    if metadata := _find_metadata_file(path):
        return open_input_manifest(metadata)
    if manifests := sorted(list(path.glob("*cuts*.json*")) or path.glob("*supervisions*.json*")):
        if len(manifests) > 1:
            raise UserError(f"{path} has several manifests, such as {manifests[0].name}. Name one of them.")
        return open_input_manifest(manifests[0])
    if metadata := _find_metadata_file(path.parent):
        all_splits = open_input_manifest(metadata)
        return all_splits._replace(
            read_rows=lambda options: _select_rows(path, all_splits.read_rows(options))
        )
    audio_files, text_files = list_sidecar_files(path)
    if not audio_files and (parquet_files := list_parquet_shards(path)):
        return _open_shards(parquet_files, find_shard_splits(path, parquet_files))
    return _add_missing_ids(
        InputManifest(lambda _: read_sidecar_rows(path), text_files, audio_files, has_columns=False)
    )


def _open_file(path: Path) -> InputManifest:
    """The rows may lack ids."""
    suffix = get_table_suffix(path)
    if not suffix:
        raise UserError(
            f"{path} is not in a supported table format. For a Kaldi corpus, give the directory of its "
            "wav.scp. Otherwise save it as CSV, with a name that ends in .csv."
        )
    read_table = TABLE_READERS[suffix]
    if read_table is read_json_rows:
        if detect_lhotse_type(path):
            referenced_paths = find_lhotse_audio_root(path).list_referenced_paths()
            return InputManifest(
                partial(read_lhotse_rows, path), list_lhotse_files(path), referenced_paths, has_columns=False
            )
        if directory := find_nemo_audio_directory(path):
            return InputManifest(
                partial(read_json_rows, path, audio_directory=directory), [path], [directory]
            )
    if read_table is read_delimited_rows and is_fleurs_table(path):
        return InputManifest(partial(read_fleurs_rows, path), [path], [find_fleurs_audio_directory(path)])
    return InputManifest(partial(read_table, path), [path], [])


def _open_shards(paths: list[Path], splits: dict[Path, str] | None = None) -> InputManifest:
    """Read `paths` as one table. `splits` has the split that a file's name gives its rows."""
    shards = {path: _open_file(path) for path in paths}

    def read_rows(options: ManifestOptions) -> Iterator[InputRow]:
        for path, shard in shards.items():
            split = (splits or {}).get(path)
            yield from (row._replace(split=split) if split else row for row in shard.read_rows(options))

    files = [file for shard in shards.values() for file in shard.files]
    referenced_paths = [path for shard in shards.values() for path in shard.referenced_paths]
    has_columns = any(shard.has_columns for shard in shards.values())
    return _add_missing_ids(InputManifest(read_rows, files, referenced_paths, has_columns))


def _add_missing_ids(manifest: InputManifest) -> InputManifest:
    return manifest._replace(
        read_rows=lambda options: assign_missing_ids(partial(manifest.read_rows, options))
    )


def _find_metadata_file(directory: Path) -> Path | None:
    files = [directory / name for name in METADATA_FILES if (directory / name).is_file()]
    if len(files) > 1:
        raise UserError(f"{directory} has both {files[0].name} and {files[1].name}. Name one as the split.")
    return files[0] if files else None


def _select_rows(directory: Path, rows: Iterator[InputRow]) -> Iterator[InputRow]:
    """Select one split from a table of several. A row without a valid path is reported, but not scored."""
    for row in rows:
        if not row.audio:
            yield row._replace(text=None)
        elif row.audio.is_relative_to(directory):
            yield row
