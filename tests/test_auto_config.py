"""The settings that `adapt` chooses from the corpus, the machine and the time budget."""

import numpy as np
import pytest
from voxmake.config.loading import Config
from voxmake.config.resolved import ResolvedConfig
from voxmake.config.unused import find_unused_keys, flatten_settings
from voxmake.training.auto_config import adapt_config
from voxmake.training.auto_model import CorpusProfile


def choose_config(
    hours=1, minutes=10, speed=500, token_counts=(100,), is_pretrained=False, threads=1, **overrides
):
    """Utterances last 10 s. `speed` is the smallest model's seconds of audio per second."""
    recipe = Config({"recipes": {"mine": {"extends": "quick", **overrides}}}).get_recipe("mine", "und")
    requested = ResolvedConfig(model=recipe.model, train=recipe.train.model_copy(update={"minutes": minutes}))
    corpus = CorpusProfile(3600 * hours, np.full(len(token_counts), 160_000), np.array(token_counts))

    def measure_throughput(candidate, _duration_s):
        encoder, batch_s = candidate.model.encoder, candidate.train.batch_s
        return batch_s / speed * encoder.blocks / 5 * encoder.width / 128, batch_s

    explicit_keys = recipe.get_explicit_keys("model", "train")
    return adapt_config(requested, explicit_keys, corpus, is_pretrained, measure_throughput, threads)


def test_the_model_grows_with_both_the_corpus_and_the_budget():
    widths = np.array(
        [
            [choose_config(hours, minutes).model.encoder.width for minutes in (5, 60, 6000)]
            for hours in (0.3, 7)
        ]
    )
    assert widths.tolist() == [[112, 112, 112], [128, 192, 192]]
    assert choose_config(0.3, 1).model.encoder.block == "context_conv"
    assert choose_config(50, 600, speed=20_000).model.encoder.block == "e_branchformer"


@pytest.mark.parametrize("explicit", [{}, {"epochs": 5}, {"epochs": 100}, {"epoch_steps": 1000}])
def test_the_steps_fill_the_budget(explicit):
    train = choose_config(train=explicit).train
    assert 0.85 * 600 < train.max_steps * train.batch_s / 500 <= 600
    assert train.epochs * train.epoch_steps >= train.max_steps


def test_a_longer_schedule_that_the_user_fixes_has_no_time_budget():
    assert choose_config(train={"epochs": 50, "epoch_steps": 1000}).train.minutes == 10
    assert choose_config(train={"epochs": 50, "epoch_steps": 1000, "max_steps": 50_000}).train.minutes is None


def test_regularization_grows_with_the_iterations_over_the_corpus():
    configs = [choose_config(minutes=minutes) for minutes in (0.5, 2, 30)]
    assert [config.train.augment.frequency_masks for config in configs] == [1, 2, 3]
    assert [len(config.train.augment.speeds) for config in configs] == [1, 1, 3]
    assert [bool(config.model.encoder.intermediate_ctc) for config in configs] == [False, False, True]


@pytest.mark.parametrize(
    ("token_counts", "minutes", "expected_frame_ms"),
    [([20] * 50, 30, 80), ([20] * 50 + [120], 30, 40), ([70], 30, 40), ([140], 30, 30), ([140], 1, 40)],
)
def test_the_frame_rate_follows_the_token_rate_and_loses_no_utterance(
    token_counts, minutes, expected_frame_ms
):
    config = choose_config(minutes=minutes, token_counts=token_counts)
    assert config.model.framing.samples_per_frame == 16 * expected_frame_ms


def test_speeds_are_not_chosen_if_an_utterance_would_become_too_short():
    assert choose_config(minutes=30, token_counts=[70] * 50 + [220]).train.augment.speeds == (1.0,)


def test_a_batch_divides_among_the_threads_unless_that_makes_it_far_larger():
    assert [choose_config(threads=count).train.batch_multiple for count in (1, 2, 64)] == [1, 2, 9]
    assert choose_config(threads=2, train={"batch_s": 12}).train.batch_multiple == 1


@pytest.mark.parametrize(
    "encoder", [{"width": 256}, {"cgmlp_kernel": 5}, {"heads": 2}, {"block": "conformer"}, {"blocks": 1}]
)
def test_explicit_settings_are_kept_and_have_an_effect(encoder):
    config = choose_config(minutes=30, model={"encoder": encoder}, train={"optimizer": {"lr": 0.002}})
    values = flatten_settings(config.model_dump())
    explicit = flatten_settings(encoder, "model.encoder.") | {"train.optimizer.lr": 0.002}
    assert {key: values[key] for key in explicit} == explicit
    assert not find_unused_keys(explicit, values)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "speech"),
        ({"model": {"normalize_over": "all"}}, "all"),
        ({"model": {"normalize": "global"}}, "all"),
        ({"model": {"upstream": {"name": "owner/model"}}}, "all"),
        ({"is_pretrained": True}, "all"),
    ],
)
def test_a_new_log_mel_model_is_normalized_over_speech(overrides, expected):
    assert choose_config(**overrides).model.normalize_over == expected
