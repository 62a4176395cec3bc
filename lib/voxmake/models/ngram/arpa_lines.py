"""Parses the n-gram lines of an ARPA file in blocks with Arrow, as Python is too slow for millions."""

from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from voxmake.models.ngram.model import NgramLevel
from voxmake.utils.errors import UserError

BLOCK_BYTES = 8_000_000


class LineBlock(NamedTuple):
    """Consecutive n-gram lines of one order."""

    order: int
    line_numbers: NDArray[np.int64]
    lines: pa.Array


def iter_blocks(file: BufferedIOBase, line_number: int, max_order: int) -> Iterator[LineBlock]:
    """Read `file` from its position after the unigrams' heading, which is at line `line_number`."""
    first_order = 1
    while first_order <= max_order:
        raw_lines = file.readlines(BLOCK_BYTES)
        if not raw_lines:
            return
        lines = pc.ascii_trim_whitespace(pa.array(raw_lines, pa.large_binary()).view(pa.large_string()))
        is_heading = np.asarray(pc.starts_with(lines, "\\"))
        is_entry = ~is_heading & (np.asarray(pc.binary_length(lines)) > 0)
        orders = first_order + is_heading.cumsum()
        for order in range(first_order, min(orders[-1], max_order) + 1):
            rows = np.flatnonzero(is_entry & (orders == order))
            yield LineBlock(order, line_number + rows, lines.take(rows))
        first_order = int(orders[-1])
        line_number += len(raw_lines)


def parse_block(block: LineBlock, word_ids: dict[bytes, int], path: Path) -> NgramLevel:
    """Return the block's n-grams, with base-10 logarithms. Unigrams add their words to `word_ids`."""
    order, line_numbers, lines = block
    with suppress(ValueError, KeyError):
        return _parse_lines(lines, order, word_ids)
    if len(lines) > 1:
        # Bisect: the half that holds the first invalid line raises the error.
        middle = len(lines) // 2
        for half in (slice(middle), slice(middle, None)):
            parse_block(LineBlock(order, line_numbers[half], lines[half]), word_ids, path)
    raise UserError(
        f"{path}:{line_numbers[0]} must hold a log-probability, {order} of the unigrams' words, and "
        "optionally a back-off weight. Correct the line."
    )


def _parse_lines(lines: pa.Array, order: int, word_ids: dict[bytes, int]) -> NgramLevel:
    fields = pc.ascii_split_whitespace(lines)
    cells, line_starts, cell_counts = fields.values, np.asarray(fields.offsets)[:-1], np.diff(fields.offsets)
    has_backoff = cell_counts == order + 2
    if not (has_backoff | (cell_counts == order + 1)).all():
        raise ValueError("a line has the wrong number of fields")
    words = cells.take((line_starts[:, None] + np.arange(1, order + 1)).ravel()).dictionary_encode()
    distinct_words = words.dictionary.view(pa.large_binary()).to_pylist()
    if order == 1:
        distinct_ids = [word_ids.setdefault(word, len(word_ids)) for word in distinct_words]
    else:
        distinct_ids = [word_ids[word] for word in distinct_words]
    ngrams = np.array(distinct_ids, np.int32)[np.asarray(words.indices)].reshape(-1, order)
    log_probs, backoffs = np.zeros((2, len(lines)), np.float32)
    log_probs[:] = cells.take(line_starts).cast(pa.float64())
    backoffs[has_backoff] = cells.take(line_starts[has_backoff] + order + 1).cast(pa.float64())
    return NgramLevel(ngrams, log_probs, backoffs)
