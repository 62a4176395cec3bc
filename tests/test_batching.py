"""Samplers, datasets, collate functions and the batch types."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import SAMPLE_RATE, make_noise, make_tiny_model, make_tone_dataset
from support.training import collate_utterances, make_text_dataset, read_batch
from torchaudio.functional import resample
from voxmake.data.batching import BucketingSampler, RankBatch, get_rank_batches
from voxmake.data.feature_cache import CachedFeatureDataset, create_log_mel_split
from voxmake.data.lm_dataset import create_text_split
from voxmake.data.shards import AUDIO_FILE, ShardReader, write_shard
from voxmake.data.speech_dataset import create_waveform_split
from voxmake.data.utterances import UtteranceSet
from voxmake.utils.errors import UserError

LENGTHS = st.lists(st.integers(1, 120), min_size=1, max_size=80).map(np.array)


@given(lengths=LENGTHS, bucket_count=st.integers(1, 3))
def test_an_epoch_has_each_example_once_within_the_maximum_cost(lengths, bucket_count):
    steps = BucketingSampler(lengths).plan_steps(100 * bucket_count, bucket_count, np.random.default_rng(0))
    batches = [batch for step in steps for batch in step]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= 100 for batch in batches)
    assert all(len(step) == bucket_count for step in steps[:-1])


@given(
    lengths=LENGTHS,
    bucket_count=st.integers(1, 6),
    world_size=st.integers(1, 9),
    sync_batch_norm=st.booleans(),
)
def test_ranks_divide_a_step_into_equally_many_batches(lengths, bucket_count, world_size, sync_batch_norm):
    step, *_ = BucketingSampler(lengths).plan_steps(
        300 * bucket_count, bucket_count, np.random.default_rng(0)
    )
    batches_by_rank = [
        get_rank_batches(step, lengths, rank, world_size, sync_batch_norm) for rank in range(world_size)
    ]
    indices = np.concatenate([batch.indices for batches in batches_by_rank for batch in batches])
    assert sorted(indices) == sorted(np.concatenate(step))
    assert len({len(batches) for batches in batches_by_rank}) == 1
    assert batches_by_rank[0]
    if sync_batch_norm:
        shapes = {
            tuple((batch.row_count, batch.padded_length) for batch in batches) for batches in batches_by_rank
        }
        assert len(shapes) == 1


def test_speed_perturbation_changes_length_and_pitch():
    tone = np.sin(2 * np.pi * 1000 * np.arange(SAMPLE_RATE) / SAMPLE_RATE).astype(np.float32)
    batch = read_batch(create_waveform_split(UtteranceSet.from_arrays([tone], [[2]]), [0.9, 1.0, 1.1]))
    assert batch.lengths.tolist() == [17778, 16000, 14546]
    assert torch.fft.rfft(batch.audio, SAMPLE_RATE).abs().argmax(1).tolist() == [900, 1000, 1100]


def test_speed_perturbation_of_a_batch_equals_that_of_each_utterance():
    waveforms = make_noise(0.3, 0.5, 0.41)
    utterances = UtteranceSet.from_arrays(waveforms, [[2]] * 3)
    batch = read_batch(create_waveform_split(utterances, [0.9, 1.1], length_multiple=640), empty_rows=1)
    for row in range(6):
        expected = resample(torch.from_numpy(waveforms[row % 3]), (9, 11)[row // 3], 10)
        torch.testing.assert_close(batch.audio[row, : batch.lengths[row]], expected)


def test_a_batch_of_a_large_set_takes_few_reads():
    rng = np.random.default_rng(0)
    lengths = np.sort(rng.integers(3 * SAMPLE_RATE, 11 * SAMPLE_RATE, 90_000))
    shard_indices, offsets = rng.integers(8, size=90_000), np.zeros_like(lengths)
    for shard_index in range(8):
        is_in_shard = shard_indices == shard_index
        offsets[is_in_shard] = lengths[is_in_shard].cumsum() - lengths[is_in_shard]
    reader = ShardReader([], shard_indices, offsets, lengths)
    steps = BucketingSampler(lengths).plan_steps(2160 * SAMPLE_RATE, 4, rng)
    batches = [batch for step in steps[:50] for batch in step]
    reads = [read for batch in batches for read in reader.plan_reads(batch)]
    assert sum(map(len, batches)) > 2.5 * len(reads)
    assert sum(read.end - read.start for read in reads) < 1.1 * lengths[np.concatenate(batches)].sum()


def test_a_shard_reader_keeps_the_requested_order_and_names_a_corrupt_shard(tmp_path):
    paths = [tmp_path / f"{index}.wav" for index in range(5)]
    for path, waveform in zip(paths, make_noise(0.1, 0.2, 20, 0.4, 0.5), strict=True):
        soundfile.write(path, waveform, SAMPLE_RATE)
    reader = ShardReader([tmp_path], np.zeros(5), *np.array(write_shard(paths, tmp_path / AUDIO_FILE)).T)
    for index, waveform in zip([4, 0, 4, 1], reader([4, 0, 4, 1]), strict=True):
        assert (waveform == soundfile.read(paths[index])[0]).all()
    (tmp_path / AUDIO_FILE).write_bytes(b"")
    with pytest.raises(UserError, match=r"audio\.tar is corrupt"):
        reader([0])


def test_cached_log_mels_equal_the_frontends_and_read_the_audio_once():
    source, read_indices = make_tone_dataset(3), []

    def record_and_read(indices):
        read_indices.extend(indices)
        return source.read_waveforms(indices)

    frontend, speeds = make_tiny_model().frontend, [0.9, 1.1]
    dataset = CachedFeatureDataset(replace(source, read_waveforms=record_and_read), speeds, frontend)
    uncached = read_batch(create_waveform_split(source, speeds), empty_rows=1)
    expected, _ = frontend(uncached.audio, uncached.lengths)
    for _ in range(2):
        actual = read_batch(create_log_mel_split(dataset), empty_rows=1).log_mels
        torch.testing.assert_close(actual[:6], expected[:6], atol=0.01, rtol=0)
    assert len(read_indices) == 6


def test_a_text_batch_has_no_audio_and_costs_the_tokens_to_predict():
    split = create_text_split(make_text_dataset([[2, 3], [4], [5, 6, 7]]))
    # The padded length is that of the longest sentence on any rank.
    batch = split.read_batch(RankBatch(np.array([0, 1]), row_count=3, padded_length=4))
    assert {name: tensor.tolist() for name, tensor in batch.get_tensors().items()} == {
        "lengths": [3, 2, 0],
        "labels": [[2, 3], [4, 0], [0, 0]],
        "label_lengths": [2, 1, 0],
    }
    assert [micro_batch.ids for micro_batch in batch.split(max_cost=8)] == [["sentence-0"], ["sentence-1"]]


def test_a_flattened_batch_is_rebuilt_from_other_tensors():
    batch = collate_utterances(make_tone_dataset(3), empty_rows=1)
    spec, tensors = batch.flatten()
    rebuilt = spec.unflatten(tensor + 1 for tensor in tensors)
    assert (type(rebuilt), rebuilt.ids, rebuilt.row_cost) == (type(batch), batch.ids, batch.row_cost)
    assert rebuilt.cached_features is None
    torch.testing.assert_close(
        rebuilt.get_tensors(), batch.map_tensors(lambda tensor: tensor + 1).get_tensors()
    )


@given(lengths=LENGTHS, row_multiple=st.integers(2, 5))
def test_every_batch_but_one_has_a_multiple_of_rows(lengths, row_multiple):
    steps = BucketingSampler(lengths).plan_steps(300, 1, np.random.default_rng(0), row_multiple)
    batches = [batch for (batch,) in steps]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert sum(bool(len(batch) % row_multiple) for batch in batches) <= 1
    assert all(len(batch) <= row_multiple or len(batch) * lengths[batch].max() <= 300 for batch in batches)
