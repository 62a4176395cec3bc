"""Each column of an input manifest takes effect, or is reported by name."""

import io
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support.corpus import encode_wav, write_tree
from support.input_manifests import (
    WAVEFORMS,
    encode_delimited,
    encode_json_lines,
    encode_workbook,
    make_lhotse_recording,
    make_lhotse_supervision,
    plan_custom_experiment,
    prepare_split,
    read_shard_waveforms,
)
from voxmake.corpora.formats.number_formats import render_number
from voxmake.corpora.formats.splits import iter_split_rows, read_split
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")


def parse_file(name, content):
    path = Path(name).absolute()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(iter_split_rows(path))


def list_selected_texts(path, language, languages, split="test", splits=("test",), **corpus_settings):
    """Return the texts that planning selects, without converting audio."""
    experiment = plan_custom_experiment(dict.fromkeys(splits, path), languages, language, **corpus_settings)
    options = experiment.data.plan_split(split).manifest.settings["manifest_options"]
    return [row.text for row in iter_split_rows(Path(path), options) if row.audio]


def write_labeled_table(column, values):
    rows = [[f"{index}.wav", f"row{index}", value] for index, value in enumerate(values)]
    Path("a.csv").write_bytes(encode_delimited([["audio", "text", column], *rows]))
    return "a.csv"


def test_each_language_gets_its_own_rows_and_an_unlisted_one_is_reported(workdir, caplog):
    write_tree(workdir, {f"{index}.wav": encode_wav(waveform) for index, waveform in enumerate(WAVEFORMS)})
    splits = {"test": write_labeled_table("lang", ["en", "sw", "fr", ""])}
    for language, expected_text in (("en", "row0"), ("sw", "row1")):
        manifest, rejected = prepare_split(plan_custom_experiment(splits, ["en", "sw"], language))
        assert manifest["text"].tolist() == [expected_text]
        assert rejected["where"].tolist() == ["a.csv:4", "a.csv:5"] and not rejected["is_fault"].any()
        assert "'fr'" in rejected["reason"][0] and "no language" in rejected["reason"][1]
    assert "`languages` does not list '' (1 row), 'fr' (1 row)" in caplog.text


@pytest.mark.parametrize(
    ("column", "values", "languages", "expected_indices"),
    [
        ("language", ["en", "eng", "EN-us", "en_GB", "English", "sw"], ["en", "sw"], [0, 1, 2, 3, 4]),
        ("locale", ["en-US", "en-GB", "en"], ["en-GB", "en-US"], [1, 2]),
        ("source_lang", ["swh", "Swahili", "sw_ke", "hi"], ["sw"], [0, 1, 2]),
        ("lang", ["hi", "ta"], ["tamil", "hindi"], [1]),
        ("lang", ["cmn_hans_cn", "yue", "zh-TW"], ["zh"], [0, 2]),
        ("language", ["Mandarin", "Farsi", "zh-CN"], ["zh", "fa"], [0, 2]),
        ("lang", ["coast", "Inland"], ["inland", "coast"], [1]),
        ("lang", ["en", "", "sw"], ["en"], [0, 1]),
        ("lang", ["en", "sw"], ["multi"], [0, 1]),
        ("lang", ["en", "sw"], ["und"], [0, 1]),
        ("lang", ["nb", "nb"], ["no"], [0, 1]),
        ("lang", ["sw", "sw"], ["mine"], [0, 1]),
    ],
)
def test_rows_are_selected_under_any_name_of_their_language(column, values, languages, expected_indices):
    texts = list_selected_texts(write_labeled_table(column, values), languages[0], languages)
    assert texts == [f"row{index}" for index in expected_indices]


@pytest.mark.parametrize(
    ("values", "languages"), [(["sw"], ["en"]), (["en", "sw"], ["swahli"]), (["coast"], ["inland", "coast"])]
)
def test_a_language_without_rows_is_an_error_unless_the_column_is_ignored(values, languages):
    path = write_labeled_table("lang", values)
    with pytest.raises(UserError, match=f"no rows in the language '{languages[0]}', only '{values[0]}'"):
        list_selected_texts(path, languages[0], languages)
    assert len(list_selected_texts(path, languages[0], languages, columns={"lang": ""})) == len(values)


def test_kaldi_and_lhotse_rows_are_selected_by_language(workdir):
    cuts = [
        {
            "recording": make_lhotse_recording(name, f"{name}.wav"),
            "supervisions": [make_lhotse_supervision(name, name, name, language=language)],
        }
        for name, language in (("a", "English"), ("b", "Swahili"))
    ]
    kaldi = {"k/wav.scp": b"a a.wav\nb b.wav", "k/text": b"a a\nb b", "k/utt2lang": b"a en\nb sw"}
    write_tree(workdir, {"cuts.jsonl": encode_json_lines(cuts), **kaldi})
    for path in ("cuts.jsonl", "k"):
        assert list_selected_texts(path, "sw", ["en", "sw"]) == ["b"]
        assert list_selected_texts(path, "sw", ["en", "sw"], columns={"lang": ""}) == ["a", "b"]


def test_a_split_column_divides_one_table(caplog):
    path = write_labeled_table("split", ["train-a", "dev", "Test", "train-b", "", "test-hard"])
    splits = ("train", "valid", "test", "test-hard")
    assert [list_selected_texts(path, "en", ["en"], split, splits) for split in splits] == [
        ["row0", "row3"],
        ["row1"],
        ["row2"],
        ["row5"],
    ]
    assert "rows with the split '' (1 row)" in caplog.text
    with pytest.raises(UserError, match=r"no rows for corpus.splits.final.*'dev' \(1 row\)"):
        list_selected_texts(path, "en", ["en"], "final", ["final"])


def test_a_file_with_the_parts_of_one_split_is_read_whole_under_any_name():
    path = write_labeled_table("subset", ["test-clean", "test-other"])
    assert list_selected_texts(path, "en", ["en"], "final", ["final"]) == ["row0", "row1"]


def test_columns_that_select_nothing_change_no_hash():
    paths = set()
    for header, cells in (("", ""), (",split,language_code,notes,start_date", ",dev,eng,1,2020-01-01")):
        Path("a.csv").write_text(f"audio,text{header}\na.wav,a{cells}\nb.wav,b{cells}")
        paths.add(plan_custom_experiment({"test": "a.csv"}).data.plan_split("test").manifest.path)
    assert len(paths) == 1


CALL_MANIFESTS = {
    "a.csv": {"a.csv": b"audio,text,channel\ncall.wav,left,0\ncall.wav,right,1.0"},
    "a.json": {
        "a.json": encode_json_lines(
            {"audio_filepath": "call.wav", "text": text, "channel_selector": selector}
            for text, selector in (("left", 0), ("right", [1]))
        )
    },
    "segments": {
        "segments/wav.scp": b"call call.wav",
        "segments/segments": b"a call 0 0.25 0\nb call 0 0.25 1",
        "segments/text": b"a left\nb right",
    },
    "sides": {
        "sides/wav.scp": b"call-A call.wav\ncall-B call.wav",
        "sides/reco2file_and_channel": b"call-A call A\ncall-B call B",
        "sides/text": b"call-A left\ncall-B right",
    },
}


@pytest.mark.parametrize("split", CALL_MANIFESTS)
def test_each_row_of_a_call_gets_its_own_channel(workdir, split):
    write_tree(workdir, {"call.wav": encode_wav(np.stack(WAVEFORMS[:2], 1)), **CALL_MANIFESTS[split]})
    waveforms = read_shard_waveforms(plan_custom_experiment({"test": split}))
    np.testing.assert_allclose([waveforms["left"], waveforms["right"]], WAVEFORMS[:2], atol=1e-4)
    assert [segment.channel for segment in read_split(Path(split))] == [0, 1]


def test_a_list_of_channels_is_averaged(workdir):
    records = [
        {"audio_filepath": "array.wav", "text": text, "channel_selector": selector}
        for text, selector in (("outer", [0, 2]), ("all", "average"))
    ]
    audio = encode_wav(np.stack(WAVEFORMS[:3], 1))
    write_tree(workdir, {"array.wav": audio, "a.json": encode_json_lines(records)})
    waveforms = read_shard_waveforms(plan_custom_experiment({"test": "a.json"}))
    np.testing.assert_allclose(waveforms["outer"], np.mean(WAVEFORMS[:3:2], 0), atol=1e-4)
    np.testing.assert_allclose(waveforms["all"], np.mean(WAVEFORMS[:3], 0), atol=1e-4)


def test_sides_that_have_their_own_files_select_no_channel(workdir):
    write_tree(workdir, CALL_MANIFESTS["sides"] | {"sides/wav.scp": b"call-A a.wav\ncall-B b.wav"})
    assert [row.channel for row in iter_split_rows(workdir / "sides")] == [None, None]


@pytest.mark.parametrize("value", ["agent", "ch1", "-1", "0.5", "64", "[]"])
def test_an_invalid_channel_is_an_error(value):
    (row,) = parse_file("a.csv", f"audio,text,channel\na.wav,a,{value}")
    assert not row.audio and f"the channel '{value}'" in row.error.reason


def test_a_channel_column_of_broadcasters_selects_nothing(caplog):
    table = "audio,text,start,channel\na.wav,a,0,\nb.wav,b,0,Channel 4\nb.wav,c,1,Channel 4\nc.wav,d,0,5"
    rows = parse_file("a.csv", table)
    assert [(row.channel, row.error) for row in rows] == [(None, None)] * 4
    assert "names such as 'Channel 4', so it selects no audio channel" in caplog.text
    assert len(read_split(Path("a.csv"))) == 4


@pytest.mark.parametrize("second_row", ["a.wav,b,guest", "b.wav,b,right", "b.wav,b,0"])
def test_names_that_distinguish_audio_channels_are_an_error(second_row):
    with pytest.raises(UserError, match=r"a\.csv:3: the channel '\w+' seems to select an audio channel"):
        parse_file("a.csv", f"audio,text,channel\na.wav,a,host\n{second_row}")


# 601 s and 662.52 s. At 29.97 frames per second, those are the frames 18,012 and 19,856.
ELAN_TIMES = {
    "hh:mm:ss.ms": ("00:10:01.000", "00:11:02.520"),
    "ss.msec": ("601.0", "662.52"),
    "ss.ms": ("601.0", "662.52"),
    "msec": ("601000", "662520"),
    "PAL": ("00:10:01:00", "00:11:02:13"),
    "PAL-50fps": ("00:10:01:00", "00:11:02:26"),
    "NTSC": ("00:10:01:00", "00:11:02:16"),
}


@pytest.mark.parametrize("formats", [*([name] for name in ELAN_TIMES), ["NTSC", "hh:mm:ss.ms", "ss.msec"]])
def test_elan_times_are_read_in_each_format(formats):
    header = [f"{name} Time - {time_format}" for name in ("Begin", "End") for time_format in formats]
    cells = [ELAN_TIMES[time_format][index] for index in (0, 1) for time_format in formats]
    (row,) = parse_file("a.txt", encode_delimited([[*header, "audio", "text"], [*cells, "a.wav", "a"]], "\t"))
    assert (row.start, row.end) == pytest.approx((601, 662.52), abs=0.017 if formats == ["NTSC"] else 1e-6)


def test_an_offset_is_the_end_if_there_is_an_onset():
    (row,) = parse_file("a.csv", "audio,text,onset_ms,offset_ms\na.wav,a,1000,2500")
    assert (row.start, row.end) == (1, 2.5)


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("from,to", "1.5,2", "'from' looks like the start and 'to' looks like the end"),
        ("segStart", "1.5", "'segStart' looks like the start"),
        ("start_sample,end_sample", "0,16000", "'start_sample' looks like the start"),
        ("start,length", "1,2", "'length' looks like the duration"),
        ("Begin Time - hh:mm:ss:ff", "00:00:01:10", "looks like the start"),
        ("mulai,selesai", "00:00:01.500,00:00:02.000", "'mulai' looks like the start and 'selesai'"),
        ("mic_channel", "1", "'mic_channel' looks like the channel"),
    ],
)
def test_an_unread_time_or_channel_is_an_error(header, cells, message):
    with pytest.raises(UserError, match=f"{message}.*corpus.columns"):
        parse_file("a.csv", f"audio,text,{header}\na.wav,a,{cells}")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("recording_start", "1614850000"),
        ("from,to", "15551234567,15557654321"),
        ("verse_start,verse_end", "1,3"),
        ("age_of_onset", "45"),
        ("tv_channel,n_channel", "4,1"),
        ("time", "2021-03-04"),
        ("lang_code,language_tag", "en,en"),
    ],
)
def test_metadata_that_resembles_a_role_does_not_stop_a_run(header, cells):
    (row,) = parse_file("a.csv", f"audio,text,{header}\na.wav,a,{cells}")
    assert row.audio and row.is_whole_recording and row.channel is None


def test_an_unread_column_that_may_be_metadata_gives_a_warning(caplog):
    (row,) = parse_file("a.csv", "audio,text,source_start,beginner,weekend,channel_id\na.wav,a,12.5,1,1,UCx7")
    assert row.is_whole_recording and row.channel is None
    assert len(caplog.records) == 1 and "'source_start' looks like the start" in caplog.text


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (7, "000", "007"),
        (0.5, "0%", "50%"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (0.5, "#.00", ".50"),
        (1234567.8, "#,##0_);[Red](#,##0)", "1,234,568"),
        (12, '"clip_"0000".wav"', "clip_0012.wav"),
        (5, '0"%"', "5%"),
        (-5, "0.0", "-5.0"),
        (7, "[$-409]000", "007"),
        (5, "0 [$€-407]", "5 €"),
        (0.5, "# ?/?", None),
        (1500, "0.00E+00", None),
        (1500, "0,", None),
    ],
)
def test_a_number_is_rendered_as_excel_shows_it(value, format_code, expected):
    assert render_number(value, format_code) == expected


def test_xlsx_cells_are_read_as_shown_or_named():
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for cells in ([], ["id", "audio", "text", "start"], [7, "a.wav", 0.5, 1.26], [8, "b.wav", 0.5, 0]):
        workbook.active.append([None, *cells])
    for address, format_code in {"B3": "000", "D3": "0%", "E3": "0.0", "D4": "# ?/?"}.items():
        workbook.active[address].number_format = format_code
    workbook.save(content)
    fraction_row, row = parse_file("a.xlsx", content.getvalue())
    assert (row.id, row.text, row.start) == ("007", "50%", 1.26)
    assert fraction_row.text is None and "the text in cell D4" in fraction_row.error.reason


def test_a_number_whose_format_cannot_be_read_is_named(caplog):
    # As for an .xls file, Calamine reads the values and openpyxl fails.
    source = zipfile.ZipFile(io.BytesIO(encode_workbook(Data=[["id", "audio", "text"], [7, "a.wav", "a"]])))
    content = io.BytesIO()
    with source, zipfile.ZipFile(content, "w") as archive:
        for name in set(source.namelist()) - {"[Content_Types].xml"}:
            archive.writestr(name, source.read(name))
    (row,) = parse_file("a.xlsx", content.getvalue())
    assert row.id == "7" and "the id in cell A2 is read as the number 7" in caplog.text


def test_ods_cells_are_read_as_shown():
    def format_cell(text, attributes='office:value-type="string"'):
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    padding = '<table:table-cell table:number-columns-repeated="2"/>'
    header = "".join(map(format_cell, ("audio", "id", "speaker", "text")))
    cells = format_cell("a.wav")
    cells += format_cell(
        "007", 'office:value-type="float" office:value="7" table:number-columns-repeated="2"'
    )
    cells += format_cell("50%", 'office:value-type="percentage" office:value="0.5"')
    rows = f'<table:table-row table:number-rows-repeated="3">{padding}</table:table-row>'
    rows += "".join(f"<table:table-row>{padding}{row}</table:table-row>" for row in (header, cells))
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Data">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    (row,) = parse_file("a.ods", content.getvalue())
    assert (row.id, row.speaker, row.text) == ("007", "007", "50%")
