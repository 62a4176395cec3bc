"""Input manifests in each format, and the variations that editors and spreadsheets produce."""

import csv
import datetime
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from support.corpus import encode_wav, make_tone, write_tree
from support.input_manifests import (
    CORPUS,
    HEADER,
    WAVEFORMS,
    encode_delimited,
    encode_json_lines,
    encode_workbook,
    make_formats,
    make_lhotse_recording,
    make_lhotse_supervision,
    plan_custom_experiment,
    prepare_split,
    write_audio_files,
    write_format,
)
from voxmake.audio.recordings import open_segments
from voxmake.audio.segment import AudioSegment
from voxmake.corpora.formats.inputs import find_segments
from voxmake.corpora.formats.splits import iter_split_rows
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")

FORMATS = make_formats()
TABLE = [HEADER, *CORPUS]


def parse_file(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(iter_split_rows(Path(name)))


def test_every_format_gives_the_same_manifest(workdir):
    manifests = {}
    for name, (split, files) in FORMATS.items():
        directory = write_tree(
            write_audio_files(workdir / name), {"long.wav": encode_wav(np.concatenate(WAVEFORMS))}
        )
        manifest, rejected = prepare_split(
            plan_custom_experiment({"test": write_format(directory, split, files)})
        )
        assert rejected.empty, name
        manifests[name] = manifest.drop(columns="where").sort_values("text", ignore_index=True)

    expected = manifests["csv"]
    assert sorted(expected[["id", "text", "speaker"]].to_numpy().tolist()) == [
        [utterance_id, text, speaker] for utterance_id, _, text, speaker in CORPUS
    ]
    assert expected["samples"].tolist() == [4000] * 4 and expected["digest"].is_unique
    for name, manifest in manifests.items():
        # An utterance's offset in its shard depends on the ids before it.
        ignored_columns = {"sidecars": ["speaker"], "nemo-offsets": ["id", "offset"]}.get(name, [])
        assert manifest.drop(columns=ignored_columns).equals(expected.drop(columns=ignored_columns)), name


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"excel", "parquet"}))
def test_windows_line_endings_and_paths_change_no_row(workdir, name):
    def convert_to_windows(content):
        content = content.replace(b"clips/", b"clips\\\\" if b"{" in content else b"clips\\")
        return b"\xef\xbb\xbf" + content.rstrip().replace(b"\n", b"\r\n\r\n")

    def read_rows(files):
        rows = iter_split_rows(write_format(workdir, split, files))
        return [row._replace(location="", recording_location="", segment_location="") for row in rows]

    split, files = FORMATS[name]
    write_audio_files(workdir)
    expected = read_rows(files)
    assert len(expected) == 4
    assert read_rows({file: convert_to_windows(content) for file, content in files.items()}) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"sep=;\n" + encode_delimited(TABLE, ";", lineterminator="\r")),
        ("a.CSV", encode_delimited(TABLE, "|", quoting=csv.QUOTE_ALL)),
        ("a.txt", encode_delimited(TABLE, "\t")),
        ("a.tsv", "\n".join(map("\t".join, TABLE))),
        ("a.csv", encode_delimited([["Audio"], [], ["", "", "", ""], *TABLE, ["", " ", "", ""]])),
        ("a.csv", encode_delimited([["Utterance ID", " File Name", "TRANSCRIPT ", "speaker_id"], *CORPUS])),
        ("a.csv", encode_delimited([["", *HEADER, ""], *(["9", *row, ""] for row in CORPUS)])),
        ("a.csv", encode_delimited([*TABLE[:3], HEADER, *TABLE[3:]])),
        ("a.csv", encode_delimited([HEADER, *([f'="{name}"', *rest] for name, *rest in CORPUS)])),
        ("a.xlsx", encode_workbook(Data=[[], ["My recordings"], [], *([None, *row] for row in TABLE)])),
    ],
    ids=range(10),
)
def test_variations_in_delimiters_headers_and_layout_give_the_same_rows(name, content):
    assert [[row.id, str(row.audio), row.text, row.speaker] for row in parse_file(name, content)] == CORPUS


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_common_voice_is_read_after_being_saved_with_quotes(quoting):
    table = [["client_id", "sentence", "path"], *(["a", text, "a.mp3"] for _, _, text, _ in CORPUS)]
    rows = parse_file("a.tsv", encode_delimited(table, "\t", quoting=quoting))
    assert [(row.text, str(row.audio)) for row in rows] == [(row[2], "clips/a.mp3") for row in CORPUS]


def test_typed_spreadsheet_cells_are_converted_or_rejected():
    cells = [
        [7, "a.wav", 42, datetime.time(0, 1, 30, 500_000), datetime.timedelta(seconds=100)],
        [8.0, "b.wav", True, "1:30,5", "0:01:40"],
        ["9", "c.wav", 1.5, "90,5", "100 s"],
        ["date", "d.wav", datetime.date(2020, 5, 5), 0, 1],
        ["error", "e.wav", "#N/A", 0, 1],
    ]
    content = encode_workbook(Data=[[], ["id", "audio", "text", "Start (s)", "End time"], *cells])
    date_row, error_row, *rows = parse_file("a.xlsx", content)
    assert [(row.id, row.text, row.start, row.end) for row in rows] == [
        (utterance_id, text, 90.5, 100) for utterance_id, text in (("7", "42"), ("8", "TRUE"), ("9", "1.5"))
    ]
    assert (date_row.location, error_row.location) == ("a.xlsx:6", "a.xlsx:7")
    assert "stored as a date" in date_row.error.reason and "error #N/A" in error_row.error.reason


def test_an_ambiguous_time_is_an_error():
    assert parse_file("a.csv", "audio;text;end\na.wav;a;1,234")[0].end == 1.234
    assert parse_file("a.csv", 'audio,text,end\na.wav,a,"1,234.5"')[0].end == 1234.5
    assert "1.234 or 1234" in parse_file("a.csv", 'audio,text,end\na.wav,a,"1,234"')[0].error.reason
    assert "no stretch" in parse_file("a.csv", "audio,text,start,end\na.wav,a,n/a,2")[0].error.reason
    (row,) = parse_file("a.csv", "audio,text,start_ms,duration_ms\na.wav,a,1500,250")
    assert (row.start, row.end) == (1.5, 1.75)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "audio,sentence,transcript\n",
            "'sentence', 'transcript' could be the text.*corpus.columns",
        ),
        ("a.csv", "audio,text,Text\n", "could be the text column"),
        ("a.csv", "audio,frase\n", "no column named `text`, only 'audio', 'frase'.*corpus.columns"),
        ("a.csv", "a.wav,hello\n", "no header"),
        ("a.csv", "audio,text\na.wav,café".encode("cp1252"), "line 2, is not UTF-8. Save"),
        ("a.xlsx", encode_workbook(One=TABLE, Two=TABLE), "'One', 'Two' lists audio.*corpus.sheets"),
        ("a.xlsx", "audio,text\n", "cannot be read as a spreadsheet"),
        ("a.doc", "", "not in a supported table format"),
    ],
    ids=range(8),
)
def test_an_ambiguous_file_is_rejected_with_its_cause_and_a_hint(name, content, message):
    with pytest.raises(UserError, match=message):
        parse_file(name, content)


def test_settings_select_the_columns_and_the_sheet(workdir):
    rows = [["Ton", "sentence", "Satz", "start"], ["a.wav", "no", "ja", "Monday"]]
    write_tree(workdir, {"a.xlsx": encode_workbook(One=TABLE, Two=rows), "a.wav": encode_wav(make_tone(0.2))})
    columns = {"audio": "ton", "text": "Satz", "start": ""}
    manifest, _ = prepare_split(
        plan_custom_experiment({"test": "a.xlsx"}, columns=columns, sheets={"test": "Two"})
    )
    assert manifest[["id", "text", "samples"]].to_numpy().tolist() == [["a", "ja", 3200]]


def test_generated_ids_never_collide():
    segments = ["a/1.wav,,", "b/1.wav,,", "b/1.mp3,,", "b/2.wav,,", "x y.wav,,", "x_y.wav,,"]
    segments += ["c.wav,0,1", "c.wav,0,2", "c.wav,1,2"]
    rows = parse_file("a.csv", "text,audio,start,end\n" + "".join(f"a,{segment}\n" for segment in segments))
    assert [row.id for row in rows] == [
        *("a/1.wav", "b/1.wav", "b/1.mp3", "2", "x_y.wav", "x_y.wav-2"),
        *("c.wav-00000000-00001000", "c.wav-00000000-00002000", "c-00001000"),
    ]


def test_a_file_name_with_decomposed_accents_is_found():
    path = Path(unicodedata.normalize("NFD", "café.wav"))
    path.touch()
    assert parse_file("a.csv", "audio,text\ncafé.wav,a")[0].audio == path


def test_an_id_matches_across_files_in_any_unicode_normalization(workdir):
    write_tree(workdir, {"wav.scp": "café a.wav".encode(), "text": "cafe\u0301 oui".encode()})
    assert [(row.id, row.text) for row in iter_split_rows(workdir)] == [("café", "oui")]


def test_a_directory_reports_unpaired_files_and_transcription_reads_all_its_audio(workdir):
    files = {"a.wav": b"", "a.TXT": b"one\r\ntwo", "b.wav": b"", "b.wav.txt": b"three", "c.wav": b""}
    directory = write_tree(workdir / "clips", files | {"d.txt": b"four", "README.txt": b"", "._a.wav": b""})
    assert [(row.id, row.text, bool(row.error)) for row in iter_split_rows(directory)] == [
        ("a", "one two", False),
        ("b", "three", False),
        ("c", None, True),
        ("d.txt", "four", True),
    ]
    (directory / "metadata.csv").write_text("file_name,text\na.wav,one\n")
    assert [segment.id for segment in find_segments([directory])] == ["a", "b", "c"]


def test_the_results_directory_is_not_read_as_part_of_the_corpus(workdir):
    write_tree(workdir, {"a.wav": b"", "a.txt": b"one", "results/mine/en/test/hyp.txt": b"a one"})
    assert [row.id for row in iter_split_rows(workdir)] == ["a"]


def test_an_audiofolder_may_list_all_its_splits_at_its_root(workdir):
    records = [{"file_name": f"{split}/1.wav", "text": split} for split in ("train", "test")]
    write_tree(workdir, {"metadata.jsonl": encode_json_lines(records), "test/1.wav": b""})
    assert [row.text for row in iter_split_rows(workdir / "test")] == ["test"]


def test_nemo_text_fallbacks_are_read_and_editing_a_text_file_changes_the_hash(workdir):
    records = [{"text": "one"}, {"normalized_text": "two"}, {"text_filepath": "3.txt"}]
    content = encode_json_lines(
        {"audio_filepath": f"{index}.wav", **record} for index, record in enumerate(records)
    )
    paths = []
    for text in ("old", "three"):
        write_tree(workdir, {"a.json": content, "3.txt": text.encode()})
        paths += [
            plan_custom_experiment({"test": "a.json"}).data.plan_split("test").manifest.path for _ in range(2)
        ]
    assert paths[0] == paths[1] != paths[2] == paths[3]
    assert [row.text for row in iter_split_rows(Path("a.json"))] == ["one", "two", "three"]


def test_a_missing_channel_is_an_error(workdir):
    path = workdir / "mono.wav"
    path.write_bytes(encode_wav(make_tone(1)))
    ((_, error),) = open_segments([AudioSegment("one", path, channel=1)], 16000)
    assert "no signal on channel 1" in error.message


def test_lhotse_selects_each_supervisions_channel_and_rejects_distorted_recordings(workdir):
    call = make_lhotse_recording("call", "call.wav", channels=(0, 1))
    coded = {**call, "id": "coded", "transforms": [{"name": "Narrowband"}]}
    supervisions = [
        make_lhotse_supervision(f"side{channel}", "call", "a", channel=channel) for channel in (0, 1)
    ]
    supervisions += [make_lhotse_supervision(name, name, "a") for name in ("coded", "lost")]
    files = {
        "recordings.jsonl": encode_json_lines([call, coded]),
        "supervisions.jsonl": encode_json_lines(supervisions),
    }
    write_audio_files(workdir)
    write_tree(
        workdir, {"call.wav": encode_wav(np.stack(WAVEFORMS[:2], 1)), "a.csv": encode_delimited(TABLE)}
    )
    manifest, rejected = prepare_split(
        plan_custom_experiment({"test": write_tree(workdir / "manifests", files)})
    )
    mono_manifest, _ = prepare_split(plan_custom_experiment({"test": "a.csv"}))

    assert manifest["digest"].tolist() == ["", "", *mono_manifest["digest"][:2]]
    assert "transformed by Narrowband" in rejected["reason"][0] and "no recording" in rejected["reason"][1]
