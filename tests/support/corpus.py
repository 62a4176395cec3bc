"""Small corpora in Kathbath's layout, built without voxmake's code."""

import io
import subprocess
import tarfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

WORDS = ["किताब", "घर", "पानी", "नया", "है", "मेरा"]
# The recording condition and the directory that each archive contains.
AUDIO_ARCHIVES = {
    "clean/train_audio.tar": ("clean", "train"),
    "clean/valid_audio.tar": ("clean", "valid"),
    "clean/testkn_audio.tar": ("clean", "test_known"),
    "clean/testunk_audio.tar": ("clean", "test"),
    "noisy/testkn_audio.tar": ("noisy", "test_known"),
    "noisy/testunk_audio.tar": ("noisy", "test"),
}


def make_tone(seconds, hertz=440, sample_rate=16000):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * sample_rate)) / sample_rate)


def encode_wav(samples, sample_rate=16000, subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, samples, sample_rate, subtype, format="WAV")
    return file.getvalue()


@cache
def make_m4a(seconds, hertz=440):
    """Return a tone as AAC at 44.1 kHz with the index at the end of the file, as in Kathbath."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "tone.m4a")
        source = f"sine=frequency={hertz}:sample_rate=44100:duration={seconds}"
        subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", source, path], check=True)
        return path.read_bytes()


def make_split_files(directory, utterances):
    """Return a split's files, from {file name: (audio, text)}. None omits the file or the transcript line."""
    files = {
        f"{directory}/audio/{name}": audio for name, (audio, _) in utterances.items() if audio is not None
    }
    lines = [f"{name}\t{text}\n" for name, (_, text) in utterances.items() if text is not None]
    return files | {f"{directory}/transcription_n2w.txt": "".join(lines).encode()}


def make_valid_utterances(count, seconds=1.0):
    return {
        f"{100 + index}-{index % 3}-f.m4a": (
            make_m4a(seconds, 300 + 100 * (index % 3)),
            f"{WORDS[index % 6]}\u00a0है",
        )
        for index in range(count)
    }


def make_kathbath_files(languages=("hindi",)):
    """The clean and noisy sets have the same file names, and differ in duration."""
    files = {}
    for language in languages:
        for condition, split in AUDIO_ARCHIVES.values():
            utterances = make_valid_utterances(
                8 if split == "train" else 2, 1.0 if condition == "clean" else 0.7
            )
            files |= make_split_files(f"kb_data_{condition}_m4a/{language}/{split}", utterances)
    return files


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def make_tar(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def make_kathbath_archives(files):
    """Pack `files` into the eight published archives."""
    archives = {}
    for archive, (condition, split) in AUDIO_ARCHIVES.items():
        names = [name for name in files if name.startswith(f"kb_data_{condition}_")]
        archives[archive] = make_tar({name: files[name] for name in names if f"/{split}/audio/" in name})
        archives[f"{condition}/transcripts_n2w.tar"] = make_tar(
            {name: files[name] for name in names if name.endswith(".txt")}
        )
    return archives
