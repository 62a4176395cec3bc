import logging
from pathlib import Path

from voxmake.data.leakage import (
    count_shared_audio,
    fill_sample_digests,
    find_leaked_utterances,
    read_audio_locations,
    recover_sample_digests,
)
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.utils.errors import MAX_ERRORS_SHOWN, UserError
from voxmake.utils.tables import read_table

log = logging.getLogger(__name__)


def run(
    train_manifests: list[Path],
    train_shards: list[Path],
    valid_manifests: list[Path],
    test_manifest: Path,
    test_shards: list[Path],
    test_set: str,
    joins_segments: bool,
    output_directory: Path,
) -> None:
    """Fail if audio of the test set is also in the training set, and warn if it is in the validation set."""
    test_rows = read_audio_locations([test_manifest], test_shards)
    for directory in valid_manifests:
        if shared_count := count_shared_audio(test_rows, read_table(directory / MANIFEST_FILE)):
            log.warning(
                "%d utterances of %s are also in valid, which may select the checkpoints.",
                shared_count,
                test_set,
            )
    recovered_digests = recover_sample_digests(train_shards, test_shards)
    leaked = find_leaked_utterances(
        fill_sample_digests(read_audio_locations(train_manifests, train_shards), recovered_digests),
        fill_sample_digests(test_rows, recovered_digests),
    )
    for index, row in enumerate(leaked.itertuples()):
        level = logging.WARNING if index < MAX_ERRORS_SHOWN else logging.DEBUG
        log.log(
            level, "%s (%s) shares its audio with %s (%s).", row.id, row.where, row.id_train, row.where_train
        )
    if len(leaked):
        message = (
            f"{len(leaked)} of the {len(test_rows)} utterances of {test_set} are also in training, so its "
            "score would be optimistic. Remove each from one of the two splits; the job's log lists them all."
        )
        if joins_segments:
            message += (
                " Windows span the gaps between segments: split by recording, or set tasks.window_s to 0."
            )
        raise UserError(message)
