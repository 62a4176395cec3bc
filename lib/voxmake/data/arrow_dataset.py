"""A training or validation set on disk. It is memory-mapped, so all of a node's processes share it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from voxmake.data.manifest import ROW_CHUNK_SIZE
from voxmake.utils.files import check_format

EXAMPLES_FILE = "examples.arrow"
FORMAT = 1
STORED = ["id", "speaker", "samples", "shard", "offset", "size", "labels"]
# Where the recipe has tasks or weights:
TASK_LABELS = ("transcript_labels", "prompt_labels")
ORIGINS = ("corpus", "lang", "task")
# In a round of pseudo-labelling: the expected number of draws in one iteration over the set.
WEIGHT = "weight"


def write_examples(table: pa.Table, directory: Path) -> None:
    """Store a manifest with `labels`, and a location-independent digest of its audio and labels."""
    content = hashlib.sha256()
    more = [name for name in (*TASK_LABELS, *ORIGINS, WEIGHT) if name in table.column_names]
    for rows in table.select(["digest", "text", "labels"]).to_batches(ROW_CHUNK_SIZE):
        columns = rows["digest"].to_pylist(), rows["text"].to_pylist(), rows["labels"].to_numpy(False)
        for digest, text, labels in zip(*columns, strict=True):
            content.update(f"{digest} {text} {len(labels)}\n".encode() + labels.astype("<i4").tobytes())
    # One chunk per column, which can be viewed as an array without a copy.
    table = table.select([*STORED, *more]).combine_chunks()
    for name in more:
        column = table[name].combine_chunks()
        if name in ORIGINS:
            column = column.dictionary_encode()
            table = table.set_column(table.column_names.index(name), name, column)
            content.update(repr(column.dictionary.to_pylist()).encode() + column.indices.to_numpy().tobytes())
        elif name == WEIGHT:
            content.update(column.to_numpy().data)
        else:
            content.update(column.value_lengths().to_numpy().data)
            content.update(column.flatten().to_numpy().data)
    table = table.replace_schema_metadata({"format": str(FORMAT), "content": content.hexdigest()})
    with pa.ipc.new_file(directory / EXAMPLES_FILE, table.schema) as file:
        file.write_table(table)


def read_examples(directory: Path) -> pa.Table:
    table = pa.ipc.open_file(pa.memory_map(str(directory / EXAMPLES_FILE))).read_all()
    check_format(directory / EXAMPLES_FILE, int(table.schema.metadata[b"format"]), FORMAT)
    return table


def content_digest(directory: Path) -> str:
    return read_examples(directory).schema.metadata[b"content"].decode()


@dataclass(frozen=True)
class MappedColumn:
    values: Sequence[Any]

    def __getitem__(self, index: int) -> Any:
        return self.values[index].as_py()
