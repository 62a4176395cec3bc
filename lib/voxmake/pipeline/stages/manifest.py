import logging
from pathlib import Path
from typing import Literal

import pandas as pd

from voxmake.config.data import DurationSettings, TextSettings
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.readers import READERS
from voxmake.data.manifest import MANIFEST_FILE, REJECTED_FILE, build_manifest, read_shard_tables
from voxmake.data.shards import UTTERANCES_FILE
from voxmake.data.validation_split import (
    HELD_OUT_COLUMN,
    SHARED_PROMPT_COLUMN,
    find_shared_prompts,
    select_validation_groups,
    select_validation_rows,
)
from voxmake.pipeline.stages._corpus import log_rejections
from voxmake.pipeline.stages._split_readers import create_split_reader
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table, write_table

log = logging.getLogger(__name__)

SHARED_SPEAKERS_NOTE = " No speakers can be held out, so expect a higher error rate on new speakers."


def run(
    source: Path,
    index: list[Path],
    shards: list[Path],
    reader: str,
    language: str,
    split: str,
    text: TextSettings,
    durations: DurationSettings | None,
    sample_rate: int,
    output_directory: Path,
    manifest_options: ManifestOptions | None = None,
    has_tasks: bool = False,
    cleaning_version: int = 1,
    train_partition: Literal["train", "valid"] | None = None,
    group_validation: bool = False,
) -> None:
    """Join a split's cleaned transcripts to its audio, and list the rejected utterances.

    `train_partition` selects one of the two parts of a training set that also provides the validation set.
    `group_validation` is the recipe's setting for how they are divided.
    `cleaning_version` only distinguishes this stage's hash from that of an earlier `clean_text`.
    """
    split_reader = create_split_reader(reader, source, index, language, split, manifest_options, has_tasks)
    manifest, rejected = build_manifest(
        split_reader.iter_supervisions(),
        read_shard_tables(shards, split_reader.decode_policy.inspects_files),
        optional_fields=split_reader.optional_fields,
        has_separate_audio=split_reader.has_separate_audio,
        text_settings=text,
        durations=durations,
        sample_rate=sample_rate,
        language=language,
        has_tags=reader not in READERS or READERS[reader].has_tags,
    )
    is_held_out = train_partition == "valid"
    error_count = int(rejected["is_fault"].sum())
    usable_count = int(((manifest["samples"] > 0) & (manifest["text"] != "")).sum())
    # So many errors indicate a wrong or incomplete corpus, and training on the rest would waste GPU time.
    is_unusable = not usable_count or (durations is not None and error_count > usable_count)
    # The training partition reports the errors of both partitions, unless this job stops the run first.
    if is_unusable or not is_held_out:
        log_rejections(rejected, split)
    if is_unusable:
        raise UserError(
            f"{language} {split} has {usable_count} usable utterances, {error_count} invalid ones and "
            f"{len(rejected) - error_count} outside `durations`. {split_reader.get_error_hint()}"
        )
    if train_partition and group_validation:
        manifest = _select_partition(manifest, shards, sample_rate, is_held_out)
    elif train_partition:
        manifest = manifest[select_validation_rows(manifest) == is_held_out]
    write_table(manifest, output_directory / MANIFEST_FILE)
    write_table(rejected[:0] if is_held_out else rejected, output_directory / REJECTED_FILE)


def _select_partition(
    manifest: pd.DataFrame, shards: list[Path], sample_rate: int, is_held_out: bool
) -> pd.DataFrame:
    """Return the training or the validation rows. The job of the latter logs what is held out."""
    shard_rows = pd.concat(read_table(path / UTTERANCES_FILE, ["id", "recording"]) for path in shards)
    recordings = manifest["id"].map(shard_rows.drop_duplicates("id").set_index("id")["recording"])
    mask, unit = select_validation_groups(manifest, recordings, sample_rate)
    shared_prompts = find_shared_prompts(manifest["text"], mask)
    manifest = manifest.assign(**{HELD_OUT_COLUMN: unit, SHARED_PROMPT_COLUMN: shared_prompts})
    if not is_held_out:
        return manifest[~mask]
    rows = manifest[mask]
    counts = {
        "speakers": rows["speaker"].nunique(),
        "recordings": recordings[mask].nunique(),
        "utterances": len(rows),
    }
    log.info(
        "Validation holds out %d of the training split's %s, with %.1f%% of its audio.%s",
        counts[unit],
        unit,
        100 * rows["samples"].sum() / manifest["samples"].sum(),
        "" if unit == "speakers" else SHARED_SPEAKERS_NOTE,
    )
    if 2 * (shared_count := int((shared_prompts != "").sum())) > len(rows):
        log.warning(
            "%d of the %d validation utterances repeat a sentence of the training text, so expect a higher "
            "error rate on new text. To avoid that, name a valid split of other sentences in corpus.splits.",
            shared_count,
            len(rows),
        )
    return rows
