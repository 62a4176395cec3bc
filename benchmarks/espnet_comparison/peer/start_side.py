"""The shortest script that transcribes with ESPnet: start_side.py CONFIG WEIGHTS AUDIO BEAM CTC_WEIGHT"""

import sys
from pathlib import Path

import soundfile
from espnet2.bin.asr_inference import Speech2Text

config, weights, audio, beam, ctc_weight = sys.argv[1:]
recognizer = Speech2Text(config, weights, beam_size=int(beam), ctc_weight=float(ctc_weight))
print(Path(audio).stem, recognizer(soundfile.read(audio, dtype="float32")[0])[0][0], flush=True)
