"""Short synthetic sentences, which voice activity detection takes for speech."""

import io
import subprocess
from functools import cache

import numpy as np
import soundfile

SAMPLE_RATE = 16000
WORDS = ("river", "yellow", "window", "mountain", "pencil", "orange", "garden", "thunder", "basket", "island")
VOICES = ("m1", "f2", "m3", "f4", "m7")


@cache
def synthesize_sentence(seed):
    """Return the text and the waveform of four words, with a voice, speed and pitch that `seed` selects."""
    rng = np.random.default_rng(seed)
    text = " ".join(rng.choice(WORDS, 4, replace=False))
    options = [
        "-v",
        f"en+{rng.choice(VOICES)}",
        "-s",
        str(130 + 7 * seed % 60),
        "-p",
        str(30 + 11 * seed % 40),
    ]
    wav = subprocess.run(["espeak-ng", *options, "--stdout", text], capture_output=True, check=True).stdout
    samples, sample_rate = soundfile.read(io.BytesIO(wav))
    times = np.arange(len(samples) * SAMPLE_RATE // sample_rate) * sample_rate / SAMPLE_RATE
    waveform = 0.7 * np.interp(times, np.arange(len(samples)), samples)
    return text, (waveform + 0.002 * rng.standard_normal(len(waveform))).astype(np.float32)


def join_sentences(seeds, pause_s=2.5):
    """Return a waveform of the sentences with pauses around each, and each one's start and end in seconds."""
    rng, parts, spans = np.random.default_rng(0), [], []
    for seed in seeds:
        parts.append(0.002 * rng.standard_normal(round(pause_s * SAMPLE_RATE) + seed))
        start = sum(map(len, parts))
        parts.append(synthesize_sentence(seed)[1])
        spans.append((start / SAMPLE_RATE, (start + len(parts[-1])) / SAMPLE_RATE))
    return np.concatenate(parts).astype(np.float32), spans


def encode_with_ffmpeg(waveform, path, *options):
    source = ["-f", "f32le", "-ar", str(SAMPLE_RATE), "-i", "-"]
    subprocess.run(["ffmpeg", "-v", "error", *source, *options, path], input=waveform.tobytes(), check=True)
