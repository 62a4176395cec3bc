"""Sharded training on GPUs, in mixed precision."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.models import make_tiny_model, make_tone_dataset, measure_tone_accuracy
from support.training import StopAtStep, make_trainer
from voxmake.training import loss
from voxmake.training.distributed import DistributedContext
from voxmake.utils import devices

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

EPOCH_COUNT = 6


def create_model():
    return make_tiny_model(normalize="utterance")


def train_and_resume(rank, rank_count, directory, precision, use_compile):
    device = devices.select_device(rank)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "cpu:gloo,cuda:nccl", f"file://{directory}/store", rank=rank, world_size=rank_count
    )
    loss.get_half_dtype = lambda _device: precision
    settings = {"epochs": EPOCH_COUNT, "criterion": "latest", "shard": True, "compile": use_compile}
    for last_step in (20, 1000):
        model = create_model().to(device)
        trainer = make_trainer(
            directory, model, make_tone_dataset(120), DistributedContext(rank, rank_count), **settings
        )
        trainer.train(StopAtStep(trainer, last_step))
        assert trainer.train_step.uses_compiled_blocks == use_compile
        assert bool(list(directory.glob("step-20.shards"))) == (last_step == 20)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("rank_count", "precision", "use_compile"),
    [(1, torch.bfloat16, True), (2, torch.bfloat16, False), (2, torch.float16, False)],
    ids=["one_rank_compiled", "two_ranks_bfloat16", "two_ranks_float16"],
)
def test_a_sharded_model_learns_across_a_checkpoint(tmp_path, rank_count, precision, use_compile):
    if torch.cuda.device_count() < rank_count:
        # NCCL refuses two ranks on one GPU, and gloo crashes in DTensor's all-gather of a CUDA tensor.
        pytest.skip(f"needs {rank_count} GPUs")
    arguments = rank_count, tmp_path, precision, use_compile
    torch.multiprocessing.spawn(train_and_resume, arguments, nprocs=rank_count)
    model = create_model()
    model.load_state_dict(load_file(tmp_path / f"epoch-{EPOCH_COUNT}.safetensors"))
    assert measure_tone_accuracy(model, "greedy") >= 0.7
