"""AN4's utterances in memory."""

import io
import tarfile
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple

import soundfile
from voxmake.corpora.readers.an4 import ARCHIVE, LINE_PATTERN
from voxmake.data.utterances import Waveform


class An4Utterance(NamedTuple):
    id: str
    speaker: str
    split: str  # train or test
    waveform: Waveform
    text: str


@cache
def read_an4(data_directory: Path) -> list[An4Utterance]:
    audio, lines = {}, []
    with tarfile.open(data_directory / ARCHIVE) as archive:
        for member in archive:
            name = PurePath(member.name)
            if name.suffix in (".wav", ".transcription") and (file := archive.extractfile(member)):
                if name.suffix == ".wav":
                    audio[name.stem] = soundfile.read(io.BytesIO(file.read()), dtype="float32")[0]
                else:
                    lines += [
                        (name.stem.removeprefix("an4_"), match)
                        for match in LINE_PATTERN.finditer(file.read().decode())
                    ]
    return [
        An4Utterance(line["id"], line["id"].split("-")[1], split, audio[line["id"]], line["text"].strip())
        for split, line in lines
    ]
