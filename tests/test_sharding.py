"""With `train.shard`, training over gloo takes the steps that one process takes."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support.models import TINY_MODEL, make_tiny_model, make_tone_dataset
from support.multitask import MULTITASK_MODEL, make_multitask_bundle, make_multitask_tone_dataset
from support.ranks import run_on_ranks
from support.training import MUON, make_deterministic_model
from support.upstreams import save_tiny_upstream
from voxmake.config.model import ModelSettings
from voxmake.config.training import TrainSettings
from voxmake.models.importers.huggingface import read_upstream
from voxmake.models.nn.asr_model import AsrModel
from voxmake.training import sharding
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.distributed import DistributedContext
from voxmake.training.finetune import freeze_modules
from voxmake.training.sampler import DistributedBatchSampler
from voxmake.training.shards import gather_shards, get_local_shard
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer
from voxmake.utils.errors import UserError

# A large `eps` keeps Adam from amplifying the rounding errors of gradients near zero.
ADAM = {"type": "adamw", "lr": 0.01, "eps": 1e-2, "warmup_steps": 1, "weight_decay": 0.1, "clip_norm": 1}
MUON_WITH_LARGE_EPS = MUON | {"eps": 1e-2}
SETTINGS = {"epochs": 1, "batch_s": 4, "optimizer": ADAM}


def create_trainer(directory, model, distributed=None, make_utterances=make_tone_dataset, **overrides):
    settings = TrainSettings(**SETTINGS | {"shard": distributed is not None} | overrides)
    data = create_speech_data(model, make_utterances(9), make_utterances(6, seed=1), settings)
    return Trainer(model, data, settings, CheckpointManager(directory), distributed)


def train_and_get_results(directory, create_model, distributed=None, **overrides):
    trainer = create_trainer(directory, create_model(), distributed, **overrides)
    (epoch,) = trainer.train().epochs
    return load_file(directory / "epoch-1.safetensors"), epoch.model_dump(exclude={"seconds"})


def disable_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def create_one_block_model(block="e_branchformer"):
    encoder = TINY_MODEL["encoder"] | {"block": block, "blocks": 1, "attention_dropout": 0}
    return disable_dropout(make_tiny_model(encoder=encoder, decoder=None))


def create_multitask_model():
    encoder = MULTITASK_MODEL["encoder"] | {"attention_dropout": 0}
    return disable_dropout(make_multitask_bundle(window_s=1, **encoder).model)


def create_partly_frozen_model():
    model = make_deterministic_model()
    del model.decoder.blocks[1]
    freeze_modules(model, ["encoder.subsampling", "encoder.blocks.0", "decoder.blocks.0.ffn"])
    return model


def assert_sharded_training_is_equal(directory, rank_count, cases, local_world_size=None):
    def train_cases(distributed=None):
        if distributed and local_world_size:
            sharding.MIN_SHARD_COUNT = local_world_size
            distributed = replace(distributed, local_world_size=local_world_size)
        return {
            name: train_and_get_results(
                directory / f"{name}-{bool(distributed)}", create_model, distributed, **overrides
            )
            for name, (create_model, overrides) in cases.items()
        }

    expected = train_cases()
    for actual in run_on_ranks(rank_count, directory / "ranks", train_cases):
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def test_sharded_training_equals_training_in_one_process(tmp_path):
    # Three ranks divide no parameter evenly.
    cases = {
        "partly_frozen": (create_partly_frozen_model, {"activation_checkpointing": True, "pass_s": 1.5}),
        "batch_norm": (partial(create_one_block_model, "conformer"), {"optimizer": MUON_WITH_LARGE_EPS}),
        "multitask": (create_multitask_model, {"make_utterances": make_multitask_tone_dataset, "batch_s": 5}),
    }
    assert_sharded_training_is_equal(tmp_path, 3, cases)


def test_ranks_with_unequal_micro_batch_counts_train_and_validate_as_one_process_does(tmp_path):
    overrides = {"batch_s": 5, "buckets": 2, "pass_s": 1}
    micro_batch_counts = defaultdict(list)
    for rank in range(2):
        trainer = create_trainer(tmp_path, create_one_block_model(), DistributedContext(rank, 2), **overrides)
        for plan, batches, _ in trainer.iter_steps():
            micro_batch_counts[plan.split, rank].append(len(trainer.train_step.split_micro_batches(batches)))
    assert all(
        micro_batch_counts[split, 0] != micro_batch_counts[split, 1] for split in ("train", "valid")
    ), micro_batch_counts
    assert_sharded_training_is_equal(tmp_path, 2, {"unequal": (create_one_block_model, overrides)})


def test_sharding_within_nodes_equals_training_in_one_process(tmp_path):
    overrides = {"optimizer": MUON_WITH_LARGE_EPS, "pass_s": 1, "save_every_s": 1e-9}
    cases = {"muon": (create_one_block_model, overrides)}
    assert_sharded_training_is_equal(tmp_path, 4, cases, local_world_size=2)


@pytest.mark.xdist_group("transformers")
def test_sharded_training_of_upstreams_equals_training_in_one_process(tmp_path):
    model_info, upstream = read_upstream(
        save_tiny_upstream(tmp_path / "upstream", "wavlm", num_hidden_layers=2), None, None
    )
    weights = upstream.state_dict()

    def create_model(encoder):
        torch.manual_seed(0)
        encoder |= {"dropout": 0, "attention_dropout": 0}
        settings = ModelSettings(
            upstream={"fetched": model_info}, encoder=encoder, decoder=None, normalize="none"
        )
        model = AsrModel(settings, 8)
        model.load_upstream(weights)
        return disable_dropout(model)

    cases = {
        "fine_tuned": (partial(create_model, {"block": "upstream"}), {}),
        "frozen": (partial(create_model, TINY_MODEL["encoder"] | {"blocks": 1}), {}),
    }
    assert_sharded_training_is_equal(tmp_path, 2, cases)


@pytest.mark.parametrize(
    ("rank_count", "local_world_size", "expected"),
    [(2, None, 2), (8, 8, 8), (64, 4, 4), (16, 8, 8), (8, 1, 4), (12, 3, 6), (6, 2, 6), (2, 1, 2)],
)
def test_a_model_is_sharded_over_the_fewest_nodes_that_have_four_ranks(
    rank_count, local_world_size, expected
):
    assert sharding.get_shard_count(DistributedContext(0, rank_count, local_world_size)) == expected


def test_each_rank_holds_its_fraction_of_the_parameters_and_moments(tmp_path):
    def count_local_elements(distributed):
        trainer = create_trainer(tmp_path / "run", create_one_block_model(), distributed)
        trainer.prepare()
        (adam,) = trainer.train_step.optimizer.optimizers
        moments = [state[name] for state in adam.state.values() for name in ("exp_avg", "exp_avg_sq")]
        return sum(get_local_shard(tensor).numel() for tensor in [*trainer.model.parameters(), *moments])

    parameter_count = sum(parameter.numel() for parameter in create_one_block_model().parameters())
    assert run_on_ranks(2, tmp_path / "ranks", count_local_elements) == [3 * parameter_count // 2] * 2


def test_an_overflow_in_one_ranks_shard_skips_the_step_and_lowers_the_loss_scale_on_all(tmp_path):
    def step_with_overflow(distributed):
        trainer = create_trainer(tmp_path / "run", create_one_block_model(), distributed, optimizer=MUON)
        trainer.train_step.optimizer.scaler = torch.amp.GradScaler("cpu")
        trainer.prepare()
        optimizer = trainer.train_step.optimizer
        step_optimizer, initial_scale = optimizer.step, optimizer.scaler.get_scale()

        def overflow_and_step(*arguments):
            if distributed.rank == 1:
                get_local_shard(trainer.model.ctc.weight.grad).detach().fill_(math.inf)
            return step_optimizer(*arguments)

        optimizer.step = overflow_and_step
        plan, batches, _ = next(trainer.iter_steps())
        is_finite = trainer.train_step.update(batches, plan.example_count, 1, 1.0).wait().is_finite
        weights = {name: gather_shards(tensor) for name, tensor in trainer.model.state_dict().items()}
        return is_finite, optimizer.scaler.get_scale() / initial_scale, weights

    for actual in run_on_ranks(2, tmp_path / "ranks", step_with_overflow):
        torch.testing.assert_close(
            actual, (False, 0.5, create_one_block_model().state_dict()), atol=0, rtol=0
        )


def test_the_micro_batch_size_is_found_before_sharding_and_a_later_oom_error_names_it(tmp_path):
    def train_with_limited_memory(distributed):
        # As on a GPU, the trial uses a full batch.
        DistributedBatchSampler.get_longest_example = lambda sampler: sampler.get_worst_case_batches()[0]
        trainer = create_trainer(tmp_path / "run", create_one_block_model(), distributed, batch_s=8)
        max_rows = 3 if distributed.rank else 100

        def check_memory(_module, inputs):
            if len(inputs[0]) > max_rows:
                raise torch.OutOfMemoryError

        trainer.model.ctc.register_forward_pre_hook(check_memory)
        trainer.prepare()
        pass_s, max_rows = trainer.train_step.max_micro_batch_cost / trainer.model.sample_rate, 1
        with pytest.raises(UserError, match=r"Set train\.pass_s to \d+ and run again"):
            trainer.run_step(*next(trainer.iter_steps())[:2])
        return pass_s

    # Nine utterances of 0.8 s are halved twice.
    assert run_on_ranks(2, tmp_path / "ranks", train_with_limited_memory) == [pytest.approx(3 * 0.8)] * 2
