"""Properties of the parsers: what is written is read back, and corrupt input gives only clear errors."""

import csv
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.input_manifests import (
    encode_delimited,
    encode_json_lines,
    encode_parquet,
    make_formats,
    write_format,
)
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import RowError
from voxmake.corpora.formats.splits import iter_supervisions
from voxmake.corpora.formats.times import parse_time_range
from voxmake.utils.errors import UserError

FORMATS = make_formats()
# For tests whose examples write and read files.
FEW_EXAMPLES = settings(max_examples=20)
SPECIAL_STRINGS = st.sampled_from([*"\"',;|\t\n\\=#", " ", "NA", "null", "007", "é", "क़", "\u2028", "\x85"])
TEXTS = st.lists(SPECIAL_STRINGS | st.text("abc", min_size=1), max_size=6).map("".join)
NOISE = st.binary(max_size=4) | st.sampled_from(
    [
        *(bytes([byte]) for byte in b'"\n\r\t,;|{}[]:\\/ -0\0'),
        b"1e999",
        b"null",
        b"\\ud800",
        b"[" * 2000,
        b"9" * 5000,
    ]
)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_subnormal=False)
    | st.sampled_from(["", "\0", "\ud800", "~x", "a|", ".."]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "id"]), inner),
    max_leaves=3,
)


def read_supervisions(split, files):
    with tempfile.TemporaryDirectory() as directory:
        return list(
            iter_supervisions(
                write_format(Path(directory), split, files), ManifestOptions(), has_tasks=True, is_test=True
            )
        )


def assert_parsed_or_rejected(split, files):
    try:
        supervisions = read_supervisions(split, files)
    except UserError as error:
        assert tempfile.gettempdir() in str(error)  # The message names the file.
        return
    for supervision in supervisions:
        assert json.dumps(supervision, ensure_ascii=False).encode()
        assert bool(supervision.error) == bool(supervision.hint)
        assert supervision.error or supervision.id.split() == [supervision.id]


@given(st.lists(TEXTS, max_size=5), st.sampled_from(",;|\t"), st.sampled_from(["\n", "\r\n"]), st.booleans())
@FEW_EXAMPLES
def test_any_text_round_trips_through_any_table_format(texts, delimiter, line_terminator, quotes_all):
    records = [{"audio": f"{index}.wav", "text": text} for index, text in enumerate(["first", *texts])]
    rows = [["audio", "text"], *(record.values() for record in records)]
    quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
    files = {
        "a.csv": encode_delimited(rows, delimiter, lineterminator=line_terminator, quoting=quoting),
        "a.jsonl": encode_json_lines(records),
        "a.parquet": encode_parquet(records),
    }
    expected = [(str(index), record["text"].split(), "") for index, record in enumerate(records)]
    for name, content in files.items():
        supervisions = read_supervisions(name, {name: content})
        assert [(item.id, item.text.split(), item.error) for item in supervisions] == expected


@given(st.lists(st.text('a" ', max_size=4), min_size=1), st.sampled_from(",\t"), st.sampled_from([1, -1]))
@example(['"a', 'a"'], ",", 1)
@example(['"a', 'a"'], ",", -1)
def test_unbalanced_quotes_never_merge_rows(texts, delimiter, column_order):
    rows = [("audio", "text"), *((f"{index}.wav", text) for index, text in enumerate(texts))]
    content = "\n".join(delimiter.join(row[::column_order]) for row in rows)
    assert len(read_supervisions("a.csv", {"a.csv": content.encode()})) == len(texts)


@given(st.integers(1, 99 * 3600_000), st.text("0123456789:.,-e sm", max_size=12))
def test_a_time_has_the_same_value_in_every_notation(ms, noise):
    clock = f"{ms // 3600_000}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02},{ms % 1000:03}"
    for notation in (clock, f"{ms / 1000}", f"{ms / 1000:,.3f}", f"{ms} ms"):
        assert parse_time_range("", notation) == (0, ms / 1000)
    try:
        start, end = parse_time_range(noise, noise[::-1])
    except RowError as error:
        assert error.hint
    else:
        assert start >= 0 and (end is None or end > start)


@pytest.mark.parametrize(
    "name", ["csv", "tsv", "json", "nemo-offsets", "segments", "lhotse", "cuts", "parquet"]
)
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1, allow_subnormal=False), st.integers(0, 8), NOISE), min_size=1, max_size=4
    )
)
@FEW_EXAMPLES
def test_corrupt_bytes_give_only_clear_errors(name, edits):
    split, files = FORMATS[name]
    corrupt_files = dict(files)
    for relative_position, deleted_count, noise in edits:
        file = sorted(files)[deleted_count % len(files)]
        content = corrupt_files[file]
        start = int(relative_position * len(content))
        end = start + (len(noise) if name == "parquet" else deleted_count)
        corrupt_files[file] = content[:start] + noise + content[end:]
    assert_parsed_or_rejected(split, corrupt_files)


@pytest.mark.parametrize("name", ["nemo-offsets", "lhotse", "cuts"])
@given(data=st.data())
@FEW_EXAMPLES
def test_fields_of_any_type_give_only_clear_errors(name, data):
    def mutate_field(value):
        if not (value and isinstance(value, dict | list)) or not data.draw(st.integers(0, 4)):
            return data.draw(JSON_VALUES)
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = mutate_field(value[key])
        return value

    split, files = FORMATS[name]
    mutated_files = {
        file: encode_json_lines(mutate_field(json.loads(line)) for line in content.splitlines())
        for file, content in files.items()
    }
    assert_parsed_or_rejected(split, mutated_files)
