"""The long-form path: chunking, batching, ordering and its bounds on memory."""

import itertools
import math
import weakref

import numpy as np
import pytest
import torch
from support.inference import CPU, make_joint_bundle
from support.models import SAMPLE_RATE, make_noise
from support.multitask import make_multitask_bundle
from voxmake.audio.recordings import AudioError
from voxmake.config.decoding import DecodeSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.chunking import InputRecording, create_chunker
from voxmake.inference.encoder_outputs import (
    EncodedBatch,
    group_by_recording,
    iter_chunk_results,
    iter_encoder_outputs,
)
from voxmake.inference.label_check import iter_label_scores
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.options import SearchOverrides
from voxmake.inference.recognizer import Recognizer

BUNDLE_FACTORIES = [make_joint_bundle, make_multitask_bundle]


def make_bursts(burst_count):
    """Two-second bursts of noise, each followed by a pause of 0.6 s."""
    burst, pause = make_noise(2, 0.6)
    return np.tile(np.concatenate([burst, pause / 1000]), burst_count)


def iter_outputs(make_bundle, recordings, **settings):
    loaded = LoadedModel.from_bundle(make_bundle(), CPU)
    chunker = create_chunker(loaded.model, DecodeSettings(vad=False, **settings), loaded.create_prompt())
    return iter_encoder_outputs(recordings, chunker, EncodedBatch.split_rows)


@pytest.mark.parametrize("make_bundle", BUNDLE_FACTORIES)
def test_every_recording_comes_out_once_and_in_order(make_bundle):
    audio_by_id = {
        "unreadable": AudioError("no samples"),
        "long": make_bursts(4),
        "short": make_noise(0.5)[0],
        "silent": np.zeros(6 * SAMPLE_RATE, np.float32),
        "last": AudioError("no samples"),
    }
    outputs = iter_outputs(
        make_bundle, itertools.starmap(InputRecording, audio_by_id.items()), whole_s=5, batch_s=8
    )

    chunk_lists = [
        [chunk for chunk, _ in results] for results in group_by_recording(iter_chunk_results(outputs))
    ]

    assert [{chunk.recording.id for chunk in chunks} for chunks in chunk_lists] == [
        {key} for key in audio_by_id
    ]
    assert [bool(chunks[0].recording.error) for chunks in chunk_lists] == [True, False, False, False, True]
    start_times = [chunk.start_s for chunk in chunk_lists[1]]
    assert len(start_times) >= 4 and start_times == sorted(start_times)


@pytest.mark.parametrize(("make_bundle", "group_size"), [(make_joint_bundle, 8), (make_multitask_bundle, 1)])
def test_only_one_group_of_an_endless_stream_is_in_memory(make_bundle, group_size):
    references = []

    class TrackedAudio:
        def __len__(self):
            return SAMPLE_RATE

        def __getitem__(self, samples):
            live_counts.append(sum(reference() is not None for reference in references))
            waveform = np.full(SAMPLE_RATE, 0.1, np.float32)
            references.append(weakref.ref(waveform))
            return waveform

    live_counts = []
    recordings = (InputRecording(str(index), TrackedAudio()) for index in itertools.count())
    outputs = iter_outputs(make_bundle, recordings, batch_s=2)

    results = list(itertools.islice(group_by_recording(iter_chunk_results(outputs)), 24))

    assert len(results) == len(references) == 24
    assert max(live_counts) <= group_size


@pytest.mark.parametrize("make_bundle", BUNDLE_FACTORIES)
def test_an_utterance_set_is_read_one_batch_at_a_time_and_never_split(make_bundle):
    waveforms, read_rows = [make_bursts(3), *make_noise(1, 3, 2)], []

    def read_waveforms(rows):
        read_rows.extend(rows)
        return [waveforms[row] for row in rows]

    utterances = UtteranceSet(list("abcd"), np.array(list(map(len, waveforms))), read_waveforms)
    positions = []
    for chunks, _ in iter_outputs(make_bundle, utterances, whole_s=5, batch_s=4):
        positions += [chunk.position for chunk in chunks]
        assert positions == read_rows

    assert sorted(positions) == [0, 1, 2, 3]


def test_a_silent_recording_has_an_empty_transcript_and_no_warning(caplog):
    recognizer = Recognizer(make_joint_bundle(), CPU)
    silent, too_short = recognizer.transcribe([np.zeros(6 * SAMPLE_RATE), *make_noise(0.04)], whole_s=5)
    assert (silent.text, silent.duration, silent.alternatives) == ("", 6, [("", 0)])
    assert too_short.text == ""
    assert [record.getMessage().partition(",")[0] for record in caplog.records] == ["1 lasts 40 ms"]


@pytest.mark.parametrize("make_bundle", BUNDLE_FACTORIES)
def test_the_label_check_scores_a_reference_by_its_distance_from_the_hypothesis(make_bundle):
    bundle = make_bundle()
    with torch.no_grad():
        bundle.model.ctc.bias[[1, -1]] = -100  # no text encodes to the unknown token or to EOS
    loaded, utterances = LoadedModel.from_bundle(bundle, CPU), UtteranceSet.from_arrays(make_noise(1, 2, 0.5))
    initial = sorted(iter_label_scores(loaded, utterances, ["a"] * 3))
    references = [initial[0].hypothesis, "a b " * 200, "a b c d a"]

    matching, too_long, different = sorted(iter_label_scores(loaded, utterances, references))

    assert matching == (0, 0, initial[0].hypothesis)
    assert too_long.score == math.inf
    assert 0 < different.score < math.inf


def test_the_typed_search_options_are_the_decode_settings():
    assert SearchOverrides.__optional_keys__ == DecodeSettings.model_fields.keys() - {"tune"}
