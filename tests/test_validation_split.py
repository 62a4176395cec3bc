"""The validation set that `group_validation` holds out of a training split."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpus import encode_wav, write_tree
from support.stages import build_stage, read_tsv_rows
from voxmake.config.loading import Config
from voxmake.data.validation_split import (
    SHARED_PROMPT_COLUMN,
    find_shared_prompts,
    select_tuning_rows,
    select_validation_groups,
)
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.tables import read_table

SAMPLE_RATE = 16000


def make_manifest(utterance_counts, duration_s=10, **columns):
    """Return a manifest with `utterance_counts[index]` utterances of the speaker `s<index>`."""
    speakers = [f"s{index}" for index, count in enumerate(utterance_counts) for _ in range(count)]
    digests = [f"d{index}" for index in range(len(speakers))]
    defaults = {"speaker": speakers, "digest": digests, "text": digests, "recording": digests}
    return pd.DataFrame(defaults | columns).assign(samples=duration_s * SAMPLE_RATE)


def select_groups(manifest):
    return select_validation_groups(manifest, manifest["recording"], SAMPLE_RATE)


def list_shared_values(values, mask):
    return sorted(set(values[mask]) & set(values[~mask]))


@pytest.mark.parametrize(
    ("utterance_counts", "expected_counts"),
    [
        pytest.param([100] * 10, [100], id="one of ten equal speakers"),
        pytest.param([310] * 8 + [150, 50, 48, 47], [47, 48, 50], id="several small ones, and not one large"),
        pytest.param([470] * 4 + [60, 60, 1, 1], [60, 60], id="tiny ones do not use up the quarter"),
        pytest.param([10] * 50, [10] * 4, id="8% of a small corpus"),
        pytest.param([30] * 100, [30] * 5, id="5% of a larger one"),
        pytest.param([200] * 400, [200] * 10, id="2,000 utterances of a very large one"),
    ],
)
def test_whole_speakers_are_held_out(utterance_counts, expected_counts):
    manifest = make_manifest(utterance_counts)
    mask, unit = select_groups(manifest)
    assert unit == "speakers" and not list_shared_values(manifest["speaker"], mask)
    assert sorted(manifest["speaker"][mask].value_counts()) == expected_counts


@pytest.mark.parametrize("utterance_counts", [[1000], [940, 60], [200] * 5, [111] * 9 + [1], [1] * 1000])
def test_recordings_and_then_utterances_replace_speakers_that_do_not_fit(utterance_counts):
    segmented = make_manifest(utterance_counts, recording=[f"r{index % 50}" for index in range(1000)])
    mask, unit = select_groups(segmented)
    assert (unit, mask.sum()) == ("recordings", 60) and not list_shared_values(segmented["recording"], mask)
    mask, unit = select_groups(make_manifest(utterance_counts))
    assert (unit, mask.sum()) == ("utterances", 60)


def test_rows_without_a_speaker_stay_in_training():
    manifest = make_manifest([20] * 20).replace({"speaker": {"s0": ""}})
    mask, unit = select_groups(manifest)
    assert unit == "speakers" and "" not in set(manifest["speaker"][mask])


@pytest.mark.parametrize(
    ("template", "sentence_count", "is_separated"),
    [
        ("this is prompt number {}", 400, True),
        ("这是一个很长的句子编号{}", 400, True),
        ("dial {}", 400, False),
        ("turn on the light in room {}", 40, False),
    ],
)
def test_the_readings_of_a_prompt_stay_together_but_commands_are_all_trained_on(
    template, sentence_count, is_separated
):
    manifest = make_manifest(
        [400] * 3, text=[template.format(index % sentence_count) for index in range(1200)]
    )
    mask, _ = select_groups(manifest)
    assert mask.sum() == 60 and bool(list_shared_values(manifest["text"], mask)) != is_separated


@pytest.mark.parametrize(("unique_count", "expected_count"), [(30, 30), (10, 300)])
def test_tuning_skips_the_prompts_that_training_speakers_read_if_enough_utterances_remain(
    unique_count, expected_count
):
    texts = [
        f"this is prompt number {index if index % 300 < unique_count else index % 300}"
        for index in range(3000)
    ]
    manifest = make_manifest([300] * 10, text=texts)
    mask, _ = select_groups(manifest)
    manifest[SHARED_PROMPT_COLUMN] = find_shared_prompts(manifest["text"], mask)
    tuning_texts = select_tuning_rows(pa.Table.from_pandas(manifest[mask]))["text"].to_pylist()
    assert len(tuning_texts) == expected_count
    assert len(set(tuning_texts) - set(manifest["text"][~mask])) == unique_count


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 60), min_size=2, max_size=40), st.integers(1, 30))
def test_any_corpus_is_split_within_the_limits_and_independently_of_its_order(utterance_counts, duration_s):
    manifest = make_manifest(utterance_counts, duration_s)
    mask, unit = select_groups(manifest)
    assert 0 < mask.sum() <= max(3, 0.1 * len(manifest)) and not mask.all()
    assert select_groups(manifest[::-1]).is_held_out.sort_index().equals(mask)
    if unit == "speakers":
        assert not list_shared_values(manifest["speaker"], mask)
        assert 4 * manifest["speaker"][mask].nunique() <= len(utterance_counts) and mask.mean() >= 0.025


def test_quick_holds_out_a_recording_of_a_segmented_table_and_reports_it(workdir):
    rng = np.random.default_rng(0)
    files = {f"{index}.wav": encode_wav(rng.uniform(-0.3, 0.3, 2 * SAMPLE_RATE)) for index in range(12)}
    lines = [f"{name},{start},{start + 1},do re" for name in files for start in (0, 1)]
    write_tree(workdir, files | {"train.csv": "\n".join(["audio,start,end,text", *lines]).encode()})
    recipe = {"extends": "quick", "corpus": {"splits": {"train": "train.csv"}, "train_parts": 1}}
    experiment = Planner(Config({"recipes": {"mine": recipe}})).get_experiment("mine", "und")

    rows = read_tsv_rows(build_stage(experiment, experiment.evaluation.summary) / "data.tsv")
    assert [(row["utterances"], row["held_out"]) for row in rows] == [("22", ""), ("2", "recordings")]
    train, valid = (
        read_table(build_stage(experiment, experiment.data.plan_split(split).manifest) / "manifest.parquet")
        for split in ("train", "valid")
    )
    assert train.dtypes.equals(valid.dtypes)
    first_line, second_line = sorted(int(location.rpartition(":")[2]) for location in valid["where"])
    assert first_line % 2 == 0 and second_line == first_line + 1
