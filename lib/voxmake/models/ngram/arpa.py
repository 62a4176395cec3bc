"""Reads and writes ARPA files. Their logarithms are to base 10, and those in memory are natural."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from voxmake.models.ngram.arpa_file import open_arpa
from voxmake.models.ngram.model import EOS_WORD, SPECIAL_WORDS, MissingContextError, NgramLevel, NgramModel
from voxmake.utils.errors import UserError

# An n-gram takes about 100 bytes of memory during reading.
MAX_NGRAM_COUNT = 200_000_000
LN_10 = math.log(10)
# KenLM's log-probability for <unk> if a file has none.
MIN_LOG10_PROB = -100.0
WRITE_CHUNK_LINES = 1000
COUNT_PATTERN = re.compile(rb"ngram\s+(\d+)\s*=\s*(\d+)", re.IGNORECASE)


def read_arpa(path: Path) -> NgramModel:
    """Read an ARPA file, which may be compressed. Raises UserError if it is missing or invalid."""
    return build_model(*read_arpa_levels(path), path)


def read_arpa_levels(path: Path) -> tuple[list[str], list[NgramLevel]]:
    """Return the vocabulary, which starts with `SPECIAL_WORDS`, and the n-grams of each order."""
    with _convert_errors(path), open_arpa(path) as file:
        return _parse_arpa(file, path)


def build_model(vocabulary: Sequence[str], levels: Sequence[NgramLevel], path: Path) -> NgramModel:
    """Build the automaton for the result of `read_arpa_levels`. Errors name `path`."""
    with _convert_errors(path):
        try:
            return NgramModel.from_levels(vocabulary, levels)
        except MissingContextError:
            # Pruning can remove a context. Few files need this, and it is slow for a large one.
            return NgramModel.from_levels(vocabulary, _add_missing_contexts(levels))


def write_arpa(vocabulary: Sequence[str], levels: Sequence[NgramLevel], path: Path) -> None:
    """Write the result of `estimate_ngrams` to `path`."""
    words = np.array(vocabulary, object)
    with path.open("w", encoding="utf-8") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {order}={len(level.words)}\n" for order, level in enumerate(levels, start=1))
        for order, level in enumerate(levels, start=1):
            file.write(f"\n\\{order}-grams:\n")
            has_backoffs = order < len(levels)
            line_format = "%.7g\t" + " ".join(["%s"] * order) + ("\t%.7g\n" if has_backoffs else "\n")
            for start in range(0, len(level.words), WRITE_CHUNK_LINES):
                rows = slice(start, start + WRITE_CHUNK_LINES)
                columns = [level.log_probs[rows] / LN_10, words[level.words[rows]]]
                if has_backoffs:
                    columns.append(level.backoffs[rows] / LN_10)
                cells = np.column_stack(columns)
                file.write(line_format * len(cells) % tuple(cells.flat))
        file.write("\n\\end\\\n")


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} has the word {error.object!r}, which is not UTF-8. Save it as UTF-8."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} is not a valid ARPA file: {error}. Generate it again.") from None


def _parse_arpa(file: BufferedIOBase, path: Path) -> tuple[list[str], list[NgramLevel]]:
    # Imported here, so that decoding without an ARPA file does not import Arrow.
    from voxmake.models.ngram.arpa_lines import iter_blocks, parse_block

    counts, last_line_number = _read_header(file, path)
    if sum(counts) > MAX_NGRAM_COUNT:
        raise UserError(
            f"{path} has {sum(counts):,} n-grams, and the limit is {MAX_NGRAM_COUNT:,}. Prune it."
        )
    word_ids = {word.encode(): word_id for word_id, word in enumerate(SPECIAL_WORDS)}
    chunks: dict[int, list[NgramLevel]] = {order: [] for order in range(1, len(counts) + 1)}
    for block in iter_blocks(file, last_line_number + 1, len(counts)):
        chunks[block.order].append(parse_block(block, word_ids, path))
    levels = [_merge_chunks(chunks.pop(order), order, count) for order, count in enumerate(counts, start=1)]
    if len(np.unique(levels[0].words)) < counts[0]:
        raise ValueError("one of its 1-grams is listed twice")
    vocabulary = [word.decode() for word in word_ids]
    for word_id, word in enumerate(SPECIAL_WORDS):
        if word_id in levels[0].words:
            continue
        if word.upper() in vocabulary:
            _merge_word(vocabulary, levels, vocabulary.index(word.upper()), word_id)
        else:
            # A model without </s> does not score the end of a sentence.
            log10_prob = 0.0 if word_id == EOS_WORD else MIN_LOG10_PROB
            levels[0] = levels[0].with_ngrams([word_id], log10_prob * LN_10)
    return vocabulary, levels


def _read_header(file: BufferedIOBase, path: Path) -> tuple[list[int], int]:
    """Read through the unigrams' heading. Returns the n-gram count of each order, and that line's number."""
    counts: list[int] = []
    follows_data_mark = False
    for line_number, line in enumerate(map(bytes.strip, file), start=1):
        if not line:
            continue
        if follows_data_mark and (match := COUNT_PATTERN.fullmatch(line)):
            counts.append(int(match[2]))
        elif counts:
            return counts, line_number
        else:
            # A preamble may mention the mark too, as the CMU toolkit's does.
            follows_data_mark = line.lower().endswith(b"\\data\\")
    if counts:
        raise ValueError("it ends after its header")
    raise UserError(f"{path} is not an ARPA file: it has no \\data\\ line that `ngram 1=COUNT` follows.")


def _merge_chunks(chunks: list[NgramLevel], order: int, expected_count: int) -> NgramLevel:
    """Concatenate the chunks of one order, and convert their logarithms to natural ones."""
    count = sum(len(chunk.words) for chunk in chunks)
    if count != expected_count:
        raise ValueError(f"its header counts {expected_count} {order}-grams, and it has {count}")
    empty_chunk = np.zeros((0, order), np.int32), *np.zeros((2, 0), np.float32)
    words, *log10_columns = map(np.concatenate, zip(empty_chunk, *chunks, strict=True))
    log_probs, backoffs = (LN_10 * column.clip(min=MIN_LOG10_PROB) for column in log10_columns)
    if not (np.isfinite(log_probs).all() and np.isfinite(backoffs).all()):
        raise ValueError(f"one of its {order}-grams has a weight that is not finite")
    return NgramLevel(words, log_probs, backoffs)


def _merge_word(vocabulary: list[str], levels: Sequence[NgramLevel], source_id: int, target_id: int) -> None:
    """Remove the word `source_id` and replace it with the lower `target_id`, in place."""
    del vocabulary[source_id]
    for level in levels:
        level.words[level.words == source_id] = target_id
        level.words[level.words > source_id] -= 1


def _add_missing_contexts(levels: Sequence[NgramLevel]) -> list[NgramLevel]:
    """Add each context that is not an n-gram itself, with NaN for the probability that back-off gives it."""
    completed = list(levels)
    for order in range(len(levels) - 1, 1, -1):
        level, row_type = completed[order - 1], np.dtype((np.void, 4 * order))
        contexts = np.ascontiguousarray(completed[order].words[:, :-1])
        missing_rows = np.setdiff1d(contexts.view(row_type), level.words.view(row_type))
        completed[order - 1] = level.with_ngrams(missing_rows.view(np.int32), math.nan)
    return completed
