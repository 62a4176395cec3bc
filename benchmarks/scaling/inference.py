"""Transcribing, aligning and identifying AN4's test utterances, concatenated and repeated.

The recogniser is the small Conformer that ESPnet trained. The multitask model is tiny, with random weights.
"""

import tarfile
from collections.abc import Iterator
from pathlib import Path

from align import write_transcript
from measurement import Measurement
from processes import measure_command
from support.multitask import make_multitask_bundle
from transcribe import concatenate_audio
from voxmake.corpora.readers.an4 import ARCHIVE, LINE_PATTERN
from voxmake.models.ngram.arpa import write_arpa
from voxmake.models.ngram.estimate import estimate_ngrams

MINUTES = (1, 10)


def measure_all(data_directory: Path) -> Iterator[Measurement]:
    texts_by_path = _extract_test_set(data_directory)
    measure_command("voxmake", "import", data_directory / "espnet-an4" / "conformer", "model")
    write_arpa(*estimate_ngrams(map(str.split, texts_by_path.values()), 3), Path("words.arpa"))
    Path("multitask").mkdir()
    make_multitask_bundle(window_s=30).save(Path("multitask"))
    transcribe = ("voxmake", "transcribe", "model", "audio.flac")
    commands = {
        "`voxmake transcribe`, greedy": (*transcribe, "--search", "greedy"),
        "`voxmake transcribe`, joint, SRT": (*transcribe, "--search", "joint", "--format", "srt"),
        "`voxmake transcribe`, n-gram, 5 best": (
            *transcribe,
            *("--search", "prefix", "--arpa", "words.arpa", "--nbest", "5", "--format", "json"),
        ),
        "`voxmake align`": ("voxmake", "align", "model", "audio.flac", "text", "--format", "textgrid"),
        "`.transcribe()`, greedy": _build_api_command("model", "transcribe('audio.flac', search='greedy')"),
        "`.align()`": _build_api_command("model", "align('audio.flac', 'text')"),
        "`.identify()`": _build_api_command("multitask", "identify('audio.flac')"),
    }
    for minutes in MINUTES:
        duration_s = concatenate_audio(list(texts_by_path), Path("audio.flac"), 60 * minutes)
        write_transcript(Path("text"), texts_by_path, duration_s)
        for feature, command in commands.items():
            # This small model can fail to align a line, which the command reports as an error.
            usage = measure_command(*command, may_fail=command[1] == "align")
            yield Measurement(feature, minutes, "minutes", usage)
    for files in (list(texts_by_path)[::10], list(texts_by_path)):
        usage = measure_command("voxmake", "transcribe", "model", *files, "--search", "greedy")
        yield Measurement("`voxmake transcribe`, greedy, files", len(files), "utterances", usage)


def _build_api_command(model: str, call: str) -> tuple[str, ...]:
    return "python", "-c", f"import voxmake; voxmake.load({model!r}).{call}"


def _extract_test_set(data_directory: Path) -> dict[str, str]:
    """Return the transcript of each test utterance, by audio path."""
    with tarfile.open(data_directory / ARCHIVE) as archive:
        archive.extractall("an4", filter="data")
    files = {path.stem: str(path) for path in Path("an4").rglob("*.wav")}
    lines = LINE_PATTERN.finditer(next(Path("an4").rglob("an4_test.transcription")).read_text())
    return {files[line["id"]]: line["text"].strip() for line in lines}
