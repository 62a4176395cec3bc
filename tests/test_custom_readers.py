"""Readers that users add: subclasses of other readers, and archives of every supported format."""

import io
import re
import sys
import zipfile

import numpy as np
import pytest
import soundfile
from support import ROOT
from support.corpus import encode_wav, make_tar, make_tone, write_tree
from support.input_manifests import prepare_split, read_shard_waveforms
from support.server import serve_files
from support.stages import plan_experiment
from voxmake.corpora import readers
from voxmake.corpora.reader import Reader
from voxmake.pipeline.stages import download
from voxmake.utils.archive import InvalidArchiveError, validate_archive

FILES = {
    "an4/wav/an4test_clstk/a-b-c.wav": encode_wav(make_tone(0.3)),
    "an4/etc/an4_test.transcription": b"YES (a-b-c)\n",
}
READER_SOURCE = """
from voxmake.corpora.readers.an4 import An4

class Base(An4):
    test_sets = ("other",)

class Derived(Base):
    hours = {"de": 1}
"""


def make_zip(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file_content in files.items():
            archive.writestr(name, file_content)
    return content.getvalue()


def test_a_reader_may_subclass_another(tmp_path, monkeypatch):
    (tmp_path / "derived.py").write_text(READER_SOURCE)
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path)])
    reader = readers._load_reader("derived")
    del sys.modules["voxmake.corpora.readers.derived"]
    assert (reader.hours, reader.test_sets, reader.speaker("a-b-c")) == ({"de": 1}, ("other",), "b")


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tgz", "w:gz"), ("a.tar.xz", "w:xz"), ("a.tar.bz2", "w:bz2"), ("a.zip", None)]
)
def test_an_archive_of_any_format_is_downloaded_and_read(workdir, monkeypatch, name, mode):
    monkeypatch.setattr("voxmake.corpora.readers.an4.ARCHIVE", name)
    with serve_files({name: make_tar(FILES, mode) if mode else make_zip(FILES)}) as server:
        experiment = plan_experiment(f"{server.url}/{name}", "an4", "en")
        experiment.data.plan_split("test")
        stage = next(stage for stage in experiment.store.stages.values() if stage.rule_name == "download")
        download.run(stage.settings["url"], workdir / stage.path)
    wildcard_constraint = re.search(r'stage=r?"(.*)"', (ROOT / "rules/data.smk").read_text())[1]
    assert re.fullmatch(wildcard_constraint, stage.name)
    assert prepare_split(experiment)[0]["samples"].tolist() == [4800]


def test_the_audio_of_a_reader_is_inspected_unless_it_opts_out(workdir, monkeypatch):
    tone, stereo = make_tone(0.3), io.BytesIO()
    soundfile.write(stereo, np.stack([tone, -tone], 1), 16000, format="WAV")
    audio = {"plain": encode_wav(tone), "opposite": stereo.getvalue(), "silent": encode_wav(0 * tone)}
    files = {f"an4/wav/an4test_clstk/{name}-b-c.wav": content for name, content in audio.items()}
    transcripts = "".join(f"{name} ({name}-b-c)\n" for name in audio).encode()
    source = write_tree(workdir / "corpus", files | {"an4/etc/an4_test.transcription": transcripts})
    as_published, _ = prepare_split(plan_experiment(source, "an4", "en"))

    monkeypatch.setattr(readers.READERS["an4"], "inspects_audio", Reader.inspects_audio)
    experiment = plan_experiment(source, "an4", "en")
    inspected, rejected = prepare_split(experiment)
    assert rejected["id"].tolist() == ["silent-b-c"]
    np.testing.assert_allclose(read_shard_waveforms(experiment)["opposite"], tone, atol=1e-3)
    # The digests name the training run.
    assert inspected["text"][inspected["digest"] == as_published["digest"]].tolist() == ["plain"]


def test_a_corrupt_bzip2_archive_is_invalid(tmp_path):
    content = bytearray(make_tar({"a": bytes(range(256)) * 8000, **FILES}, "w:bz2"))
    content[-20] ^= 0xFF
    (tmp_path / "a.tar.bz2").write_bytes(content)
    with pytest.raises(InvalidArchiveError):
        validate_archive(tmp_path / "a.tar.bz2")
