"""The acoustic_fingerprint stage: describes a shard's utterances, so that copies of them can be found."""

from pathlib import Path

from voxmake.audio.fingerprint import compute_fingerprint
from voxmake.data.fingerprint_table import write_fingerprints
from voxmake.data.leakage import read_shard_locations
from voxmake.data.shards import ShardReader
from voxmake.utils.logs import show_progress


def run(shards: list[Path], sample_rate: int, output_directory: Path) -> None:
    """Fingerprint each utterance that has audio. `shards` has one shard."""
    (shard,) = shards
    rows = read_shard_locations(shard).query("samples > 0").sort_values("offset").assign(shard=0)
    read_waveforms = ShardReader(shards, *(rows[name].to_numpy() for name in ("shard", "offset", "size")))
    fingerprints = [
        compute_fingerprint(read_waveforms([index])[0], sample_rate)
        for index in show_progress(range(len(rows)), "fingerprint", len(rows))
    ]
    write_fingerprints(rows, fingerprints, output_directory)
