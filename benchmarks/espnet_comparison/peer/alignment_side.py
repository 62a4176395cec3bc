"""Prints `id start end` by ESPnet's CTC segmentation: alignment_side.py CONFIG WEIGHTS AUDIO TEXT"""

import sys
from pathlib import Path

import numpy as np
import soundfile
from espnet2.bin.asr_align import CTCSegmentation

# One pass over an hour would need over 100 GB for attention, so the audio goes in chunks.
CHUNK_S, FRAME_S = 10, 0.04

config, weights, audio, text = sys.argv[1:]
speech, rate = soundfile.read(audio, dtype="float32")
aligner = CTCSegmentation(config, weights, fs=rate, gratis_blank=True)
hop, size = round(FRAME_S * rate), CHUNK_S * rate
# Subsampling loses a frame of each chunk, which one more frame of audio restores.
chunks = (speech[start : start + size + hop] for start in range(0, len(speech) - 4 * hop, size))
log_probs = np.concatenate([aligner.get_lpz(chunk) for chunk in chunks])
task = aligner.prepare_segmentation_task(Path(text).read_text("utf-8"), log_probs, "joined", len(speech))
task.set(**aligner.get_segments(task))
for name, (start, end, _) in zip(task.utt_ids, task.segments, strict=True):
    print(name, start, end)
