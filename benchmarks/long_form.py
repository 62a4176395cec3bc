"""Scores whole recordings against their true segments: clean, with gaps, and with noise.

The utterances of a split are joined into one recording for each condition. The baseline decodes each
utterance's samples in that recording whole, as the decode stage does. Create the split with
`voxmake export results/an4/en/test DIRECTORY`.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jiwer
import numpy as np
import soundfile
import torch
import voxmake
from align import TOLERANCE_S
from numpy.typing import NDArray
from torchaudio.functional import resample
from voxmake.inference.recognizer import Recognizer
from voxmake.utils.lines import read_keyed

SAMPLE_RATE = 16000
# A name, or the kind of a noise and its signal-to-noise ratio in decibels.
CONDITIONS = (
    *("clean", "silent-gaps", "quiet-gaps", "tone:5", "hum:10", "music:10", "music:0"),
    *("white:20", "white:10", "white:5", "white:0", "pink:10", "pink:0"),
)
GAP_RANGE_S = (0.2, 2.0)
QUIET_GAP_SNR_DB = 40.0
TONE_HZ, HUM_HZ, HUM_HARMONICS = 7000, 50, 7
MIN_PINK_HZ = 20.0
MUSIC_EXCERPT = slice(20 * SAMPLE_RATE, 50 * SAMPLE_RATE)
# The model recognizes an utterance if its true segment has at most this character error rate.
MAX_RECOGNIZED_CER = 0.5
HEADER = (
    "| Condition | WER, true segments | WER, whole | Difference | Standard error | Lines recognized "
    "| Lines aligned |\n| --- | --- | --- | --- | --- | --- | --- |"
)

Waveform = NDArray[np.float32]


class Recording(NamedTuple):
    waveform: Waveform
    segments: list[slice]


def read_waveform(path: Path | str) -> Waveform:
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample(torch.from_numpy(samples.mean(1)), sample_rate, SAMPLE_RATE).numpy()


def make_noise(kind: str, sample_count: int, music_directory: Path) -> Waveform:
    """Return noise of unit variance."""
    rng, times = np.random.default_rng(0), np.arange(sample_count) / SAMPLE_RATE
    if kind == "white":
        noise = rng.standard_normal(sample_count)
    elif kind == "pink":
        frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE).clip(min=MIN_PINK_HZ)
        noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(sample_count)) / frequencies**0.5, sample_count)
    elif kind == "tone":
        noise = np.sin(2 * np.pi * TONE_HZ * times)
    elif kind == "hum":
        noise = sum(
            np.sin(2 * np.pi * HUM_HZ * order * times) / order for order in range(1, HUM_HARMONICS + 1)
        )
    else:
        paths = sorted(music_directory.glob("*.wav"))
        if not paths:
            raise SystemExit(f"{music_directory} has no WAV file. Set --music.")
        noise = np.resize(
            np.concatenate([read_waveform(path)[MUSIC_EXCERPT] for path in paths]), sample_count
        )
    return (noise / np.std(noise)).astype(np.float32)


def make_recording(waveforms: Sequence[Waveform], condition: str, music_directory: Path) -> Recording:
    rng, speech_rms = np.random.default_rng(0), np.concatenate(waveforms).std()
    gap_rms = speech_rms * 10 ** (-QUIET_GAP_SNR_DB / 20) if condition == "quiet-gaps" else 0.0
    parts, segments, start = [], [], 0
    for waveform in waveforms:
        gap_length = int(rng.uniform(*GAP_RANGE_S) * SAMPLE_RATE) if condition.endswith("-gaps") else 0
        parts += [waveform, gap_rms * rng.standard_normal(gap_length)]
        segments.append(slice(start, start + len(waveform)))
        start += len(waveform) + gap_length
    joined = np.concatenate(parts, dtype=np.float32)
    kind, _, snr_db = condition.partition(":")
    if snr_db:
        joined += make_noise(kind, len(joined), music_directory) * speech_rms * 10 ** (-float(snr_db) / 20)
    return Recording(joined, segments)


def count_aligned_lines(recognizer: Recognizer, recording: Recording, references: Sequence[str]) -> int:
    """The number of lines that `align` puts within their true segment."""
    texts = {str(index): text for index, text in enumerate(references)}
    return sum(
        recording.segments[int(line.id)].start / SAMPLE_RATE - TOLERANCE_S <= line.start
        and line.end <= recording.segments[int(line.id)].stop / SAMPLE_RATE + TOLERANCE_S
        for line in recognizer.align(recording.waveform, texts, rate=SAMPLE_RATE)
    )


def count_errors(references: Sequence[str], text: str) -> NDArray[np.int64]:
    """Align `text` to all of `references` at once, and return the word errors that fall in each."""
    utterance_by_word = np.repeat(range(len(references)), [len(line.split()) for line in references])
    errors = np.zeros(len(references), np.int64)
    for edit in jiwer.process_words(" ".join(references), text).alignments[0]:
        if edit.type == "insert":
            errors[utterance_by_word[max(0, edit.ref_start_idx - 1)]] += edit.hyp_end_idx - edit.hyp_start_idx
        elif edit.type != "equal":
            np.add.at(errors, utterance_by_word[edit.ref_start_idx : edit.ref_end_idx], 1)
    return errors


def measure_recording(
    recognizer: Recognizer, recording: Recording, references: Sequence[str], search: str | None, aligns: bool
) -> list[str]:
    """Return the cells of a table row."""
    options = {"rate": SAMPLE_RATE, "search": search, "words": False}
    utterances = [recording.waveform[segment] for segment in recording.segments]
    hypotheses = [transcript.text for transcript in recognizer.transcribe(utterances, vad=False, **options)]
    word_count = len(" ".join(references).split())
    # Each utterance's contribution to the WER.
    baseline, whole = (
        100 * count_errors(references, text) / word_count
        for text in (" ".join(hypotheses), recognizer.transcribe(recording.waveform, **options).text)
    )
    error_rates = itertools.starmap(jiwer.cer, zip(references, hypotheses, strict=True))
    return [
        f"{baseline.sum():.1f}",
        f"{whole.sum():.1f}",
        f"{whole.sum() - baseline.sum():+.1f}",
        f"{np.std(whole - baseline, ddof=1) * len(references) ** 0.5:.1f}",
        str(sum(error_rate <= MAX_RECOGNIZED_CER for error_rate in error_rates)),
        str(count_aligned_lines(recognizer, recording, references)) if aligns else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("split", type=Path, help="A Kaldi data directory with no segments.")
    parser.add_argument("--every", type=int, default=1, help="Use every Nth utterance.")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    parser.add_argument("--search", choices=["greedy", "prefix", "joint"], help="Default: the bundle's.")
    parser.add_argument("--no-align", dest="aligns", action="store_false")
    parser.add_argument(
        "--music",
        type=Path,
        default=Path("/usr/share/asterisk/moh"),
        help="A directory of WAV files. The default is that of Debian's asterisk-moh-opsound-wav.",
    )
    arguments = parser.parse_args()
    files, texts = (read_keyed(arguments.split / name) for name in ("wav.scp", "text"))
    ids = list(files)[:: arguments.every]
    waveforms = [read_waveform(files[utterance_id].value) for utterance_id in ids]
    references = [texts[utterance_id].value for utterance_id in ids]
    recognizer = voxmake.load(arguments.model)

    print(f"{len(ids)} utterances, {sum(len(text.split()) for text in references)} words\n\n{HEADER}")
    for condition in arguments.conditions:
        recording = make_recording(waveforms, condition, arguments.music)
        cells = measure_recording(recognizer, recording, references, arguments.search, arguments.aligns)
        print(f"| {condition} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
