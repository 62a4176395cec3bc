"""Archives of Kathbath's form: utterances of 3 to 11 s, as mono AAC at 44.1 kHz and 128 kb/s."""

import itertools
import random
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from an4 import read_an4
from voxmake.audio.ffmpeg import encode_files
from voxmake.corpora.readers.kathbath import SPLITS
from voxmake.corpora.synthetic.archives import LAYOUTS, pack_corpus
from voxmake.corpora.synthetic.voices import KNOWN_VOICES, SyntheticUtterance

AN4_RATE = 16000
ENCODING: dict[str, str | int] = {"ar": 44100, "b:a": "128k", "aac_coder": "fast"}
# Encoding is slow, and neither side is faster when a recording repeats.
RECORDING_COUNT = 50
# Of the training set's size, as the published archives have it.
OTHER_SPLIT_FRACTION = 0.03
LETTERS = "ابپتٹثجچحخدڈذرڑزژسشصضطظعغفقکگلمنوہھءیے"
WORD_COUNT, WORDS_PER_SECOND = 5000, 2


def write_kathbath(data_directory: Path, train_count: int, directory: Path) -> None:
    """The audio is AN4's, and the text is made up."""
    rng = random.Random(0)
    words = ["".join(rng.choices(LETTERS, k=rng.randint(2, 7))) for _ in range(WORD_COUNT)]
    zipf = [*itertools.accumulate(1 / rank for rank in range(1, WORD_COUNT + 1))]
    lengths = np.linspace(3, 11, RECORDING_COUNT).tolist()
    recordings = [*zip(lengths, _encode_recordings(data_directory, lengths), strict=True)]
    sizes = dict.fromkeys(SPLITS, round(OTHER_SPLIT_FRACTION * train_count)) | {"train": train_count}
    recorded = []
    for number, split in enumerate(name for name, size in sizes.items() for _ in range(size)):
        seconds, audio = rng.choice(recordings)
        text = " ".join(rng.choices(words, cum_weights=zipf, k=round(WORDS_PER_SECOND * seconds)))
        recorded.append((SyntheticUtterance(number, split, text, "ur", rng.choice(KNOWN_VOICES), 0), audio))
    directory.mkdir()
    pack_corpus(LAYOUTS["kathbath"], recorded, directory)


def _encode_recordings(data_directory: Path, lengths: list[float]) -> list[bytes]:
    speech = np.concatenate([utterance.waveform for utterance in read_an4(data_directory)])
    cuts = np.split(speech, (np.cumsum(lengths) * AN4_RATE).astype(int))[:-1]
    with tempfile.TemporaryDirectory() as temp_directory:
        pairs = [
            (Path(temp_directory, f"{index}.wav"), Path(temp_directory, f"{index}.m4a"))
            for index in range(len(cuts))
        ]
        for cut, (wav, _) in zip(cuts, pairs, strict=True):
            soundfile.write(wav, cut, AN4_RATE)
        encode_files(pairs, ENCODING)
        return [encoded.read_bytes() for _, encoded in pairs]
