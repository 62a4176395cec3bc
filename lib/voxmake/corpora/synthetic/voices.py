"""Synthesizes utterances with eSpeak NG."""

import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from voxmake.audio.ffmpeg import MAX_FILES_PER_PROCESS, encode_files

# The voice variants that occur in training, and those that occur only in test sets.
KNOWN_VOICES = ("m1", "m2", "m3", "m4", "m7", "f1", "f2", "f3", "f5")
UNKNOWN_VOICES = ("m5", "m6", "f4")
NOISY_SNR_RANGE_DB = (20.0, 35.0)
CLEAN_SNR_RANGE_DB = (30.0, 50.0)


class SyntheticUtterance(NamedTuple):
    number: int
    split: str
    text: str
    language: str  # eSpeak NG's name for the language
    voice: str
    seed: int

    @property
    def speaker(self) -> int:
        return (KNOWN_VOICES + UNKNOWN_VOICES).index(self.voice) + 1


def synthesize_utterances(
    utterances: list[SyntheticUtterance], suffix: str, encoding: Mapping[str, str | int], threads: int
) -> list[bytes]:
    """Return each utterance as an audio file of the type `suffix`, with FFmpeg's options `encoding`."""

    def synthesize_batch(batch: list[SyntheticUtterance]) -> list[bytes]:
        with tempfile.TemporaryDirectory() as temp_directory:
            conversions = []
            for index, utterance in enumerate(batch):
                wav_path = Path(temp_directory, f"{index}-raw.wav")
                _synthesize_wav(utterance, wav_path)
                conversions.append((wav_path, Path(temp_directory, f"{index}.{suffix}")))
            encode_files(conversions, encoding)
            return [encoded_path.read_bytes() for _, encoded_path in conversions]

    starts = range(0, len(utterances), MAX_FILES_PER_PROCESS)
    batches = [utterances[start : start + MAX_FILES_PER_PROCESS] for start in starts]
    with ThreadPoolExecutor(threads) as pool:
        return [audio for batch in pool.map(synthesize_batch, batches) for audio in batch]


def _synthesize_wav(utterance: SyntheticUtterance, path: Path) -> None:
    rng = np.random.default_rng(utterance.seed)
    speed, pitch = str(rng.integers(150, 200)), str(rng.integers(35, 65))
    command = [
        "espeak-ng",
        "-b",
        "1",
        "-v",
        f"{utterance.language}+{utterance.voice}",
        "-s",
        speed,
        "-p",
        pitch,
    ]
    subprocess.run([*command, "-w", path, "--stdin"], input=utterance.text.encode(), check=True)
    # Even a clean recording has a noise floor, whereas eSpeak NG writes exact zeros.
    is_noisy = "noisy" in utterance.split or "other" in utterance.split
    snr_db = rng.uniform(*(NOISY_SNR_RANGE_DB if is_noisy else CLEAN_SNR_RANGE_DB))
    speech, sample_rate = soundfile.read(path)
    noise = rng.normal(scale=speech.std() * 10 ** (-snr_db / 20), size=len(speech))
    soundfile.write(path, (speech + noise).clip(-1, 1), sample_rate)
