"""Measures how reliably acoustic fingerprints find degraded copies of clips within one long recording.

All clips are indexed, and every third is put into the recording. A match elsewhere is counted as false,
although a corpus may really have a clip twice.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from voxmake.audio.fingerprint import HOP_S, compute_fingerprint
from voxmake.audio.fingerprint_index import FingerprintIndex
from voxmake.audio.recordings import open_segments
from voxmake.audio.segment import AudioSegment
from voxmake.corpora.formats.inputs import find_segments
from voxmake.data.utterances import Waveform

SAMPLE_RATE = 16000
COPY_STRIDE = 3
MAX_OFFSET_S = 0.2
# FFmpeg's options, by the name of the file that it writes.
ENCODINGS = {
    "mp3-32k.mp3": "-ar 22050 -b:a 32k",
    "mulaw-8kHz.wav": "-ar 8000 -c:a pcm_mulaw",
    "opus-12k.opus": "-b:a 12k -compression_level 0",
    "gsm.gsm": "-ar 8000",
}


def read_waveforms(segments: list[AudioSegment]) -> list[Waveform]:
    return [audio[:] for _, audio in open_segments(segments, SAMPLE_RATE)]


def reencode_waveform(waveform: Waveform, file_name: str) -> Waveform:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, file_name)
        source = ["-f", "f32le", "-ar", str(SAMPLE_RATE), "-i", "-"]
        command = ["ffmpeg", "-v", "error", *source, *ENCODINGS[file_name].split(), path]
        subprocess.run(command, input=waveform.tobytes(), check=True)
        return read_waveforms([AudioSegment(file_name, path)])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="a directory or a table of clips")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth clip")
    arguments = parser.parse_args()
    clips = read_waveforms(find_segments([arguments.clips])[:: arguments.stride])
    fingerprints = [compute_fingerprint(clip, SAMPLE_RATE) for clip in clips]
    index = FingerprintIndex([item.codes for item in fingerprints], [item.anchors for item in fingerprints])

    copies = clips[::COPY_STRIDE]
    recording = np.concatenate([0.5 * clip / np.abs(clip).max() for clip in copies])
    durations_s = np.array(list(map(len, copies))) / SAMPLE_RATE
    starts_s = dict(zip(range(0, len(clips), COPY_STRIDE), durations_s.cumsum() - durations_s, strict=True))
    noise = np.random.default_rng(0).standard_normal(len(recording), np.float32)
    print(
        f"{len(clips)} clips indexed; {len(copies)} copied, of {np.median(durations_s):.1f} s in the median."
    )
    for name in (*ENCODINGS, "noise-15dB"):
        degraded = (
            reencode_waveform(recording, name)
            if name in ENCODINGS
            else recording + 10 ** (-15 / 20) * recording.std() * noise
        )
        start_time = time.process_time()
        matches = index.find_matches(compute_fingerprint(degraded, SAMPLE_RATE))
        cpu_s = time.process_time() - start_time
        found, false = set(), set()
        for clip_index, start_hop, _ in matches:
            is_correct = abs(start_hop * HOP_S - starts_s.get(clip_index, np.inf)) < MAX_OFFSET_S
            (found if is_correct else false).add(clip_index)
        missed_s = [len(clips[clip_index]) / SAMPLE_RATE for clip_index in starts_s.keys() - found]
        print(
            f"{name}: {len(missed_s)} missed, of up to {max(missed_s, default=0):.1f} s; {len(false)} clips "
            f"matched elsewhere; {3600 * cpu_s / durations_s.sum():.1f} s of CPU time for an hour."
        )


if __name__ == "__main__":
    main()
