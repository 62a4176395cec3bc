"""Exports a prepared split as a Kaldi data directory."""

import logging
from pathlib import Path

import pandas as pd

from voxmake.data.manifest import MANIFEST_FILE
from voxmake.data.shards import read_byte_ranges
from voxmake.data.tasks import write_text_files
from voxmake.evaluation.results.files import SPLITS_FILE, read_splits
from voxmake.utils.errors import UserError, format_unknown_name
from voxmake.utils.tables import read_table

log = logging.getLogger(__name__)


def write_kaldi_directory(split_path: Path, output_directory: Path, final_directory: Path) -> None:
    """Write the audio and the Kaldi tables of a split.

    Args:
        split_path: results/<recipe>/<lang>/<split>.
        output_directory: The directory to create.
        final_directory: The path to which the caller renames `output_directory`, as used in wav.scp.
    """
    manifest, shard_directories, sample_rate = _read_prepared_split(split_path)
    if unreadable_ids := manifest["id"][manifest["samples"] == 0].tolist():
        log.warning(
            "Omitted because they have no audio, though voxmake scores them as deleted: %s.",
            ", ".join(unreadable_ids),
        )
    manifest = _assign_kaldi_ids(manifest[manifest["samples"] > 0])
    _extract_audio(manifest, shard_directories, output_directory / "audio")
    by_id = manifest.set_index("id")
    final_audio_directory = final_directory.resolve() / "audio"
    tables = {
        "wav.scp": {
            utterance_id: final_audio_directory / f"{utterance_id}.flac" for utterance_id in by_id.index
        },
        "text": by_id["text"],
        "utt2spk": by_id["speaker"],
        "spk2utt": manifest.groupby("speaker")["id"].agg(" ".join),
        "utt2dur": by_id["samples"] / sample_rate,
    }
    for file_name, table in tables.items():
        lines = (f"{key} {value}".rstrip() + "\n" for key, value in table.items())
        (output_directory / file_name).write_text("".join(lines), encoding="utf-8")
    if "task" in manifest:
        write_text_files(manifest, output_directory)


def _read_prepared_split(split_path: Path) -> tuple[pd.DataFrame, list[Path], int]:
    """Return the manifest, the shard directories and the sample rate."""
    experiment_directory = split_path.absolute().parent
    if not (experiment_directory / SPLITS_FILE).exists():
        raise UserError(
            f"{split_path} is neither a model nor a prepared split. For a split, specify "
            "results/<recipe>/<lang>/<split> after Snakemake has built data.tsv there."
        )
    split_index = read_splits(experiment_directory)
    if split_path.name not in split_index["splits"]:
        raise UserError(format_unknown_name("split", split_path.name, split_index["splits"]))
    working_directory = experiment_directory.parents[2]
    store_paths = split_index["splits"][split_path.name]
    return (
        read_table(working_directory / store_paths["manifest"] / MANIFEST_FILE),
        [working_directory / shard for shard in store_paths["shards"]],
        split_index["rate"],
    )


def _extract_audio(manifest: pd.DataFrame, shard_directories: list[Path], audio_directory: Path) -> None:
    audio_directory.mkdir(parents=True)
    for shard_index, utterances in manifest.groupby("shard"):
        in_file_order = utterances.sort_values("offset")
        byte_ranges = zip(in_file_order["offset"], in_file_order["size"], strict=True)
        flacs = read_byte_ranges(shard_directories[shard_index], byte_ranges)
        for utterance_id, flac in zip(in_file_order["id"], flacs, strict=True):
            (audio_directory / f"{utterance_id}.flac").write_bytes(flac)


def _assign_kaldi_ids(manifest: pd.DataFrame) -> pd.DataFrame:
    """Sanitize and sort ids, prefixing the speaker if Kaldi's rule that speakers are sorted too needs it."""
    ids = manifest["id"].str.replace(r"[\s/]", "_", regex=True)
    speakers = (
        manifest["speaker"].str.replace(r"[^\w]", "_", regex=True).where(manifest["speaker"] != "", ids)
    )
    manifest = manifest.assign(id=ids, speaker=speakers).sort_values("id")
    if not manifest["speaker"].is_monotonic_increasing:
        manifest = manifest.assign(id=manifest["speaker"] + "-" + manifest["id"]).sort_values("id")
    if manifest["id"].duplicated().any():
        raise UserError("Two ids differ only in whitespace, which Kaldi ids cannot contain. Rename one.")
    return manifest
