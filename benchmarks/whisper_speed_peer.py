"""faster-whisper's side of whisper_speed.py, which runs it in an environment that need not have voxmake.

It prints the texts and the elapsed seconds as JSON.
"""

import json
import sys
import time

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel

WARM_UP_SAMPLES = 48000


def main() -> None:
    model_name, waveforms_path, language, batch_size, thread_count = sys.argv[1:]
    pipeline = BatchedInferencePipeline(
        WhisperModel(model_name, "cpu", compute_type="int8", cpu_threads=int(thread_count))
    )
    waveforms = list(np.load(waveforms_path).values())

    def transcribe(waveform: np.ndarray) -> str:
        segments, _ = pipeline.transcribe(
            waveform, language=language, beam_size=1, batch_size=int(batch_size)
        )
        return " ".join(segment.text for segment in segments)

    transcribe(waveforms[0][:WARM_UP_SAMPLES])
    start_time = time.perf_counter()
    texts = list(map(transcribe, waveforms))
    print(json.dumps([texts, time.perf_counter() - start_time]))


if __name__ == "__main__":
    main()
