"""Linked subdirectories are read, and `corpus.columns` either takes effect or is rejected."""

import errno
import os
from pathlib import Path

import pytest
from support.corpus import encode_wav, make_tone, write_tree
from support.input_manifests import (
    encode_json_lines,
    make_formats,
    plan_custom_experiment,
    prepare_split,
    write_audio_files,
    write_format,
)
from voxmake.corpora.formats.inputs import find_segments
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.splits import iter_split_rows
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")


def write_utterance(directory, name):
    write_tree(Path(directory), {f"{name}.wav": encode_wav(make_tone(0.2)), f"{name}.txt": name.encode()})


def test_a_linked_subdirectory_is_read_once_and_a_link_to_an_ancestor_is_not_followed(workdir):
    for directory, name in (("corpus/own", "a"), ("disk/speaker", "b"), ("unrelated", "c")):
        write_utterance(directory, name)
    targets = {"corpus/alias": "corpus/own", "corpus/linked": "disk/speaker", "corpus/up": "."}
    for link, target in (targets | {"disk/speaker/cycle": "corpus"}).items():
        Path(link).symlink_to(workdir / target)
    assert [str(segment.path) for segment in find_segments(["corpus"])] == [
        "corpus/linked/b.wav",
        "corpus/own/a.wav",
    ]
    manifest, rejected = prepare_split(plan_custom_experiment({"test": "corpus"}))
    assert manifest["text"].tolist() == ["a", "b"] and rejected.empty


def test_linked_results_are_no_part_of_a_corpus_in_the_working_directory(workdir, tmp_path_factory):
    write_utterance(".", "a")
    Path("results").symlink_to(tmp_path_factory.mktemp("scratch"))
    write_utterance("results", "b")
    assert [row.text for row in iter_split_rows(workdir)] == ["a"]


def test_an_unreadable_subdirectory_is_an_error(monkeypatch):
    for directory in ("corpus", "corpus/lost+found", "corpus/private"):
        write_utterance(directory, "a")
    scan_directory = os.scandir

    def scan_only_corpus(path):
        if Path(path).name != "corpus":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scan_directory(path)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="corpus/private cannot be read"):
        patch.setattr(os, "scandir", scan_only_corpus)
        find_segments(["corpus"])


@pytest.mark.parametrize("format_name", ["kaldi", "lhotse", "sidecars"])
def test_columns_are_rejected_unless_some_split_is_a_table(workdir, format_name):
    formats = make_formats()
    write_audio_files(workdir)
    path, table_path = (write_format(workdir, *formats[name]) for name in (format_name, "csv"))
    for columns in ({"text": "text"}, {"speaker": "", "lang": ""}):
        with pytest.raises(UserError, match=rf"corpus.columns.{next(iter(columns))} has no effect"):
            plan_custom_experiment({"test": path}, columns=columns).data.plan_split("test")
        plan_custom_experiment({"train": table_path, "test": path}, columns=columns).data.plan_split("test")
    plan_custom_experiment({"test": path}, columns={"lang": "", "split": ""}).data.plan_split("test")


def test_normalized_text_replaces_a_missing_text_whichever_other_columns_are_set(workdir):
    records = [{"audio_filepath": "a.wav", "text": "a"}, {"audio_filepath": "b.wav", "normalized_text": "b"}]
    write_tree(workdir, {"a.json": encode_json_lines(records)})
    rows = iter_split_rows(workdir / "a.json", ManifestOptions(columns=(("lang", ""),)))
    assert [row.text for row in rows] == ["a", "b"]
