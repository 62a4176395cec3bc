"""AN4's test set, and the two models that ESPnet trained on it."""

import io
import re
import tarfile
from functools import cache
from pathlib import Path

import soundfile
from voxmake.evaluation.scoring.errors import compute_error_rate

from support import get_data_path

ESPNET_MODEL_NAMES = ("ebranchformer", "conformer")
EXPERIMENT_DIRECTORY = "exp/asr_train_asr_raw_en_bpe100_sp"


def get_espnet_model_path(name):
    return get_data_path(f"espnet-an4/{name}")


@cache
def read_an4_test_set():
    """Return the waveforms and the transcripts, each by utterance id in the corpus's order."""
    waveforms, texts = {}, {}
    with tarfile.open(get_data_path("an4.tar.gz")) as archive:
        for member in archive:
            if "/an4test_clstk/" in member.name and member.name.endswith(".wav"):
                content = io.BytesIO(archive.extractfile(member).read())
                waveforms[Path(member.name).stem] = soundfile.read(content, dtype="float32")[0]
            elif member.name.endswith("an4_test.transcription"):
                lines = re.findall(r"(.*) \((.*)\)", archive.extractfile(member).read().decode())
                texts = {utterance_id: text for text, utterance_id in lines}
    return {utterance_id: waveforms[utterance_id] for utterance_id in texts}, texts


def read_espnet_transcripts(model_name, search):
    lines = get_data_path(f"espnet-an4/{model_name}.{search}.txt").read_text().splitlines()
    return {utterance_id: " ".join(words) for utterance_id, *words in map(str.split, lines)}


def compute_wer(references, hypotheses):
    return compute_error_rate(
        list(references.values()), [hypotheses.get(utterance_id, "") for utterance_id in references]
    )
