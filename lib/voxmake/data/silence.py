"""Finds the utterances of a shard that have no signal, which no transcript of words can describe."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from voxmake.data.shards import read_byte_ranges

# Between the lowest and the highest 16-bit sample. It allows for dither, and is 84 dB below full scale.
MAX_SILENT_RANGE = 4
# FLAC needs at most this many bytes for such samples, so a larger utterance is not decoded.
MAX_SILENT_BYTES_PER_SAMPLE = 0.45
MAX_FLAC_HEADER_BYTES = 256
BLOCK_SAMPLES = 1 << 14


def find_silent_utterances(utterances: pd.DataFrame, shard_directory: Path) -> pd.Series:
    """Return whether each row of the shard's table of `utterances` is silent."""
    max_sizes = MAX_FLAC_HEADER_BYTES + MAX_SILENT_BYTES_PER_SAMPLE * utterances["samples"]
    candidates = utterances[(utterances["samples"] > 0) & (utterances["size"] <= max_sizes)]
    flacs = read_byte_ranges(shard_directory, zip(candidates["offset"], candidates["size"], strict=True))
    is_silent = pd.Series(list(map(_is_silent, flacs)), candidates.index, bool)
    return is_silent.reindex(utterances.index, fill_value=False)


def _is_silent(flac: bytes) -> bool:
    lowest, highest = np.iinfo(np.int16).max, np.iinfo(np.int16).min
    for block in soundfile.blocks(io.BytesIO(flac), BLOCK_SAMPLES, dtype="int16"):
        lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
        if highest - lowest > MAX_SILENT_RANGE:
            return False
    return True
