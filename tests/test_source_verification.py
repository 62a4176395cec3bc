"""A job stores nothing unless it has read the planned data, and never stores a failure of the machine."""

import errno
import os
import shutil
import unicodedata
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from support.bundles import save_random_bundle
from support.changing_inputs import SPLITS, add_file, move_away, replace_content, write_inputs
from support.corpus import encode_wav, make_kathbath_archives, make_kathbath_files, make_tone, write_tree
from support.input_manifests import plan_custom_experiment, prepare_split
from support.jobs import list_stored_outputs, run_job
from support.stages import plan_experiment
from voxmake.config.data import PhonemeSettings
from voxmake.pipeline.planning import audio_index, downloads
from voxmake.pipeline.planning.external_data import PlannedData
from voxmake.pipeline.planning.sources import create_phoneme_source
from voxmake.utils import fingerprint
from voxmake.utils.errors import UserError
from voxmake.utils.file_monitor import FileMonitor, SourceChangedError

pytestmark = pytest.mark.usefixtures("workdir")

TRAIN_DIRECTORY = "kb_data_clean_m4a/hindi/train"
WAV = encode_wav(make_tone(0.3))


def find_stage(experiment, rule_name):
    return next(stage for stage in experiment.store.stages.values() if stage.rule_name == rule_name)


def plan_conversion():
    experiment = plan_custom_experiment({"test": SPLITS["test"]})
    experiment.data.plan_split("test")
    return find_stage(experiment, "convert")


def prepare_test_set(path=SPLITS["test"], **corpus_settings):
    return prepare_split(plan_custom_experiment({"test": path}, **corpus_settings))


@pytest.mark.parametrize(
    ("rule_name", "source", "changed_file"),
    [
        ("index", "packed", "packed/clean/train_audio.tar"),
        ("convert", "packed", "packed/clean/train_audio.tar"),
        ("manifest", "packed", "packed/clean/transcripts_n2w.tar"),
        ("convert", "tree", f"tree/{TRAIN_DIRECTORY}/audio/103-0-f.m4a"),
        ("manifest", "tree", f"tree/{TRAIN_DIRECTORY}/transcription_n2w.txt"),
        ("phonemize", "tree", "words.dict"),
        ("lm_text", "tree", "extra.txt"),
        ("ngram", "tree", "words.arpa"),
        ("pretrained", "tree", "pretrained/model.safetensors"),
    ],
)
def test_each_source_is_verified_before_and_after_its_job(workdir, rule_name, source, changed_file):
    files = make_kathbath_files()
    write_tree(workdir / source, make_kathbath_archives(files) if source == "packed" else files)
    write_tree(workdir, dict.fromkeys(["words.dict", "extra.txt", "words.arpa"], b"a b\n"))
    experiment = plan_experiment(
        workdir / source,
        model={"from": str(save_random_bundle(workdir / "pretrained"))},
        phonemes={"dictionary": "words.dict"},
        lm={"text": ["extra.txt"], "ngram": {"arpa": "words.arpa"}, "transformer": {}},
    )
    experiment.data.plan_split("train")
    assert experiment.model.bundle
    planned_data = PlannedData.model_validate(find_stage(experiment, rule_name).settings["planned_data"])
    path = workdir / changed_file
    edited = path.read_bytes()[::-1]

    with planned_data.verify_unchanged():
        (workdir / "unrelated").touch()
    message = f"since this run was planned.*{path.name}.*Run the same command again"
    with (
        replace_content(path, edited),
        pytest.raises(UserError, match=message),
        planned_data.verify_unchanged(),
    ):
        pytest.fail("The job started.")
    message = f"{path.name} changed while"
    with (
        pytest.raises(UserError, match=message),
        planned_data.verify_unchanged(),
        replace_content(path, edited),
    ):
        pass


def test_clips_that_move_away_after_planning_are_not_stored_as_missing(workdir, capsys):
    write_inputs(workdir)
    stage = plan_conversion()
    with move_away(workdir / "data/clips/test1.wav", workdir / "moved"):
        assert run_job(stage, "--threads", 1) == 1
    assert "test1.wav" in capsys.readouterr().err
    assert not list_stored_outputs("convert")
    assert run_job(stage, "--threads", 1) == 0
    assert prepare_test_set()[1]["id"].tolist() == ["test3"]


@contextmanager
def swap_directory(workdir):
    with move_away(workdir / "data", workdir / "old"), move_away(workdir / "other", workdir / "data"):
        yield


@contextmanager
def retarget_link(workdir):
    for target in ("other", "data"):
        (workdir / "link").unlink()
        (workdir / "link").symlink_to(target)
    yield


@pytest.mark.parametrize(
    "change",
    [
        swap_directory,
        retarget_link,
        lambda workdir: add_file(workdir / "data/clips/missing.wav", WAV),
        lambda workdir: replace_content(workdir / "target.wav", WAV[::-1]),
    ],
)
def test_an_undone_change_is_detected_though_the_listed_files_are_untouched(workdir, change):
    write_tree(workdir, dict.fromkeys(["data/clips/a.wav", "other/clips/a.wav", "target.wav"], WAV))
    (workdir / "link").symlink_to("data")
    (workdir / "data/clips/b.wav").symlink_to(workdir / "target.wav")
    monitor = FileMonitor(workdir / "link/clips" / name for name in ("a.wav", "b.wav", "missing.wav"))
    write_tree(workdir, {"data/notes.txt": b"", "results/a": b""})
    monitor.check_unchanged()
    with change(workdir):
        pass
    with pytest.raises(SourceChangedError):
        monitor.check_unchanged()


def test_a_digest_is_not_cached_for_a_file_that_changes_while_it_is_hashed(workdir, monkeypatch):
    path, compute_file_digest = write_tree(workdir, {"a": b"one"}) / "a", fingerprint.compute_file_digest

    def hash_edited_file(path):
        with replace_content(path, b"two"):
            return compute_file_digest(path)

    monkeypatch.setattr(fingerprint, "compute_file_digest", hash_edited_file)
    with pytest.raises(SourceChangedError):
        fingerprint.compute_cached_digests([path], workdir / "cache.json")
    assert not (workdir / "cache.json").exists()


def test_an_index_is_not_cached_for_a_table_that_changes_while_it_is_parsed(workdir, monkeypatch):
    table, write_segments = write_inputs(workdir) / SPLITS["test"], audio_index._write_segments

    def parse_edited_table(*arguments):
        with replace_content(table, b"id,audio,text\nx,clips/test0.wav,a"):
            return write_segments(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SourceChangedError):
        patch.setattr(audio_index, "_write_segments", parse_edited_table)
        audio_index.AudioIndex.from_manifest(table)
    assert audio_index.AudioIndex.from_manifest(table).segment_count == 4


def test_a_file_with_a_decomposed_name_is_found_once_it_arrives(workdir):
    write_tree(workdir, {"a.csv": "audio,text\na.wav,a\ncafé.wav,b".encode(), "a.wav": WAV})
    assert len(prepare_test_set("a.csv")[1]) == 1
    write_tree(workdir, {unicodedata.normalize("NFD", "café.wav"): WAV})
    assert prepare_test_set("a.csv")[1].empty


def test_creating_the_store_is_no_change_to_a_split_in_the_working_directory(workdir):
    write_tree(workdir, {"a.wav": WAV, "a.txt": b"a"})
    assert len(prepare_test_set(workdir)[0]) == 1


def install_ffmpeg_wrapper(workdir, monkeypatch, condition, failure):
    script = f'#!/bin/sh\ncase "$*" in {condition}) {failure};; esac\nexec {shutil.which("ffmpeg")} "$@"\n'
    (write_tree(workdir / "bin", {"ffmpeg": script.encode()}) / "ffmpeg").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workdir / 'bin'}{os.pathsep}{os.environ['PATH']}")


def test_a_failed_read_by_ffmpeg_is_retried(workdir, monkeypatch):
    write_inputs(workdir)
    install_ffmpeg_wrapper(workdir, monkeypatch, "*test1.wav*", "echo 'a: Input/output error' >&2; exit 1")
    assert prepare_test_set()[1]["id"].tolist() == ["test3"]


@pytest.mark.parametrize(
    ("condition", "failure"),
    [
        ("*", "echo 'No such filter' >&2; exit 1"),
        ("*", "kill -XCPU $$"),
        ("*test1.wav*|*copy.wav*", "echo 'a: Cannot allocate memory' >&2; exit 1"),
        ("*test1.wav*|*copy.wav*", "echo 'a: Stale file handle' >&2; exit 1"),
    ],
)
def test_a_failure_of_ffmpeg_itself_stores_nothing(workdir, monkeypatch, condition, failure):
    write_inputs(workdir)
    install_ffmpeg_wrapper(workdir, monkeypatch, condition, failure)
    assert run_job(plan_conversion(), "--threads", 1) == 1
    assert not list_stored_outputs("convert")


@pytest.mark.parametrize("error_number", [errno.EIO, errno.ESTALE, errno.EACCES, errno.EMFILE])
@pytest.mark.parametrize(("owner", "function_name"), [(os, "stat"), (Path, "open")])
@pytest.mark.parametrize("file_name", ["b.wav", "b.txt"])
def test_an_unreadable_file_is_not_a_rejection(
    workdir, monkeypatch, error_number, owner, function_name, file_name
):
    table = b"audio,text_filepath\na.wav,a.txt\nb.wav,b.txt"
    write_tree(workdir, {"a.csv": table, "a.wav": WAV, "b.wav": WAV, "a.txt": b"a", "b.txt": b"b"})
    function = getattr(owner, function_name)

    def fail_on_file(path, *arguments, **keywords):
        if str(path).endswith(file_name):
            raise OSError(error_number, os.strerror(error_number))
        return function(path, *arguments, **keywords)

    monkeypatch.setattr(owner, function_name, fail_on_file)
    with pytest.raises(UserError, match=f"{file_name} cannot be read .{os.strerror(error_number)}"):
        prepare_test_set("a.csv")


def test_a_failed_command_is_converted_again_once_it_succeeds(workdir, monkeypatch):
    commands = b'a cat a.wav |\nb test -n "$IS_SERVER_UP" && cat a.wav |\nc cat c.wav |\n'
    write_tree(workdir, {"k/wav.scp": commands, "k/text": b"a a\nb b\nc c\n", "a.wav": WAV})

    def list_sample_counts():
        return prepare_test_set("k", allow_commands=True)[0].sort_values("id")["samples"].tolist()

    assert list_sample_counts() == list_sample_counts() == [4800, 0, 0]
    assert len(list_stored_outputs("shard")) == 1
    monkeypatch.setenv("IS_SERVER_UP", "1")
    assert list_sample_counts() == [4800, 4800, 0]
    for duration_s in (0.1, 0.2):
        write_tree(workdir, {"c.wav": encode_wav(make_tone(duration_s))})
        assert list_sample_counts() == [4800, 4800, 16000 * duration_s]


@pytest.mark.parametrize(
    "command",
    [
        "cat <a.wav",
        "cat a.wav|cat",
        "dd if=a.wav",
        "cat $AUDIO_ROOT/a.wav",
        "cat ~/a.wav",
        'sh -c "cat a.wav"',
    ],
)
def test_a_command_runs_again_after_a_change_to_a_file_that_it_names_in_any_form(
    workdir, monkeypatch, command
):
    for name in ("AUDIO_ROOT", "HOME"):
        monkeypatch.setenv(name, str(workdir))
    write_tree(workdir, {"k/wav.scp": f"a {command} |\n".encode(), "k/text": b"a a\n"})
    for duration_s in (0.1, 0.2):
        write_tree(workdir, {"a.wav": encode_wav(make_tone(duration_s))})
        assert prepare_test_set("k", allow_commands=True)[0]["samples"].tolist() == [16000 * duration_s]


def test_an_edit_to_a_phoneme_module_changes_its_fingerprint_and_planning_does_not_import_it(workdir):
    fingerprints = set()
    for body in (b"raise SystemExit(1)", b"raise SystemExit(2)"):
        write_tree(workdir, {"rules/__init__.py": b"raise SystemExit", "rules/g2p.py": body})
        fingerprints.add(create_phoneme_source(PhonemeSettings(function="rules.g2p:convert")).fingerprint)
    assert len(fingerprints) == 2
    for installed_function in ("string:capwords", "regex:escape", "missing.module:convert"):
        assert not create_phoneme_source(PhonemeSettings(function=installed_function)).files


def test_a_stage_keeps_the_first_hub_commit_that_it_could_load(monkeypatch):
    commits = iter(["corrupt", "first", "second"])
    monkeypatch.setattr(downloads, "open_model", lambda *_: nullcontext((Path(next(commits)), None)))
    with pytest.raises(UserError), downloads.pin_hub_revision("owner/name@main", "a"):
        raise UserError("The weights are missing.")
    actual = []
    for stage_name in "aab":
        with downloads.pin_hub_revision("owner/name@main", stage_name) as pinned_id:
            actual.append(pinned_id)
    assert actual == ["owner/name@first", "owner/name@first", "owner/name@second"]


def test_a_full_disk_gives_one_message(workdir, monkeypatch, capsys):
    write_inputs(workdir)
    monkeypatch.setattr("voxmake.audio.convert.get_utterance_path", lambda *arguments: Path("/dev/full"))
    for name in ("job.log", "job.events.jsonl"):
        (workdir / name).symlink_to("/dev/full")
    assert run_job(plan_conversion(), "--threads", 1, "--log", "job.log") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: No space left on device. Free some space in")
    assert not list_stored_outputs("convert")
