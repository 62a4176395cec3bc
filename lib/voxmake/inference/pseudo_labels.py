"""Transcribes utterances for training, with a confidence by which the transcripts can be ranked."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from voxmake.config.decoding import DecodeSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.chunking import InputRecording
from voxmake.inference.decode import DecodeOptions
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.transcription import iter_transcripts
from voxmake.text.tokenizer import UNKNOWN_ID


class PseudoLabel(NamedTuple):
    row: int  # the index in the `UtteranceSet`
    text: str  # empty if the model recognises no word, or outputs its unknown token
    # The search's score per token. With a language model's score in it, it predicts the errors far better
    # than CTC's probabilities do. It is NaN without `text`.
    confidence: float


def iter_pseudo_labels(
    loaded: LoadedModel, utterances: UtteranceSet, settings: DecodeSettings
) -> Iterator[PseudoLabel]:
    """Yield one label for each utterance."""
    recordings = (
        InputRecording(utterances.ids[row], utterances.read_waveforms([row])[0], is_utterance=True)
        for row in range(len(utterances))
    )
    transcripts = iter_transcripts(loaded, recordings, settings, DecodeOptions(), prompt=None)
    for row, transcript in enumerate(transcripts):
        (tokens,) = loaded.bundle.tokenizer.encode([transcript.text])
        if tokens and UNKNOWN_ID not in tokens:
            # Rounding keeps the ranking independent of the batch and of the thread count.
            yield PseudoLabel(row, transcript.text, round(transcript.alternatives[0].score / len(tokens), 3))
        else:
            yield PseudoLabel(row, "", math.nan)
