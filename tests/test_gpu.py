"""Training and decoding on a GPU, from arrays in memory."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.models import (
    decode_best_tokens,
    make_noise,
    make_peaked_model,
    make_tiny_model,
    make_tone_dataset,
    measure_tone_accuracy,
)
from support.multitask import make_multitask_bundle, make_multitask_tone_dataset
from support.training import (
    AUGMENT,
    MUON,
    StopAtStep,
    make_deterministic_model,
    make_lm_trainer,
    make_trainer,
    record_gradients,
)
from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.training import TrainSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.recognizer import Recognizer
from voxmake.models.nn.lm import LanguageModel
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.distributed import DistributedContext
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer
from voxmake.utils import devices

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
fast_only = pytest.mark.parametrize("uses_fast_paths", ["1"], ids=["fast"], indirect=True)


@pytest.fixture
def gpu(uses_fast_paths):
    return devices.select_device()


@pytest.mark.parametrize("search", ["greedy", "joint"])
@pytest.mark.parametrize("batch_s", [0.01, 100])
def test_gpu_search_gives_the_cpu_tokens(gpu, search, batch_s):
    model, utterances = (
        make_peaked_model(12, seed=0),
        UtteranceSet.from_arrays(make_noise(0.04, 0.07, 0.3, 0.9, 2, 3)),
    )
    settings = DecodeSettings(search=search, beam=4, batch_s=batch_s)
    on_cpu = decode_best_tokens(model, utterances, settings)
    assert decode_best_tokens(model.to(gpu), utterances, settings) == on_cpu


@pytest.mark.parametrize(("frames", "labels"), [(20, 6), (300, 100), (750, 350)])
def test_the_triton_ctc_loss_matches_pytorch(gpu, frames, labels):
    from support.kernel_checks import check_ctc_kernel

    check_ctc_kernel(gpu, frames, labels)


@fast_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("check_name", "sizes"),
    [
        ("check_depthwise_conv", (512, 31)),
        ("check_depthwise_conv", (112, 5)),
        ("check_first_conv", (256, 80, 301)),
        ("check_first_conv", (8, 64)),
        ("check_relative_attention", (4, 64, (750, 64, 65, 1))),
        ("check_relative_attention", (4, 36)),
    ],
)
def test_a_triton_kernel_matches_pytorch(gpu, check_name, sizes, dtype):
    from voxmake.models.nn.kernels import checks

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        getattr(checks, check_name)(gpu, dtype, *sizes)


@fast_only
def test_fused_attention_drops_the_same_weights_in_both_passes(gpu):
    from support.kernel_checks import check_attention_dropout

    check_attention_dropout(gpu, torch.float16)


@fast_only
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_replayed_steps_give_the_weights_of_eager_steps(tmp_path, gpu, monkeypatch, optimizer):
    settings = {"epochs": 3, "mixed_precision": False, "optimizer": MUON | {"type": optimizer, "eps": 1e-2}}
    eager, replayed = (
        make_trainer(tmp_path / name, make_deterministic_model().to(gpu), **settings)
        for name in ("eager", "replayed")
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        replayed.train()
        monkeypatch.setenv("VOXMAKE_FAST_GPU", "0")
        eager.train()
    assert len(replayed.train_step.static_step.graphs) >= 2
    torch.testing.assert_close(replayed.model.state_dict(), eager.model.state_dict(), atol=2e-3, rtol=0)


@fast_only
@pytest.mark.parametrize("defect", ["synchronization", "stale value"])
def test_a_pass_that_cannot_be_replayed_falls_back_with_a_message(tmp_path, gpu, caplog, defect):
    model = make_tiny_model().to(gpu)

    def inject_defect(_module, _inputs, output):
        if defect == "synchronization":
            return output + 0 * output.sum().item()
        return output * (2 if torch.cuda.is_current_stream_capturing() else 1)

    model.encoder.norm.register_forward_hook(inject_defect)
    training = make_trainer(tmp_path, model)
    assert len(training.train().epochs) == 2
    assert training.train_step.static_step is None
    assert "Training without CUDA graphs" in caplog.text


@fast_only
def test_a_language_model_and_a_profiled_run_work_with_cuda_graphs(tmp_path, gpu):
    model = LanguageModel(TransformerLmSettings(blocks=1, heads=2, ffn_units=16, width=16, embedding=8), 8)
    training = make_lm_trainer(tmp_path, model.to(gpu), [[2, 3, 4, 5]] * 400, profile=True)
    assert training.train().epochs[-1].valid_accuracy == 100
    assert len(training.train_step.static_step.graphs) == 2
    assert "cudaGraphLaunch" in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("compiles", [False, True])
def test_a_gpu_computes_the_gradient_that_a_cpu_does(tmp_path, gpu, compiles, uses_fast_paths):
    settings = {
        "utterances": make_tone_dataset(7),
        "epochs": 1,
        "batch_s": 100,
        "mixed_precision": False,
        "compile": compiles,
    }
    (on_cpu,) = record_gradients(make_trainer(tmp_path / "cpu", make_deterministic_model(), **settings))
    training = make_trainer(tmp_path / "gpu", make_deterministic_model().to(gpu), **settings)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        (on_gpu,) = record_gradients(training)
    assert (training.train_step.static_step is not None) == uses_fast_paths
    assert training.train_step.uses_compiled_blocks == compiles
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize(
    ("major_capability", "optimizer", "block"),
    [(9, "adam", "e_branchformer"), (9, "muon", "conformer"), (7, "muon", "e_branchformer")],
    ids=["bfloat16", "bfloat16 conformer", "float16"],
)
def test_mixed_precision_learns_without_host_synchronization(
    tmp_path, gpu, uses_fast_paths, monkeypatch, major_capability, optimizer, block
):
    monkeypatch.setattr(devices, "_get_major_capability", lambda device: major_capability)
    model = make_tiny_model(normalize="utterance", block=block).to(gpu)
    augment = {"speeds": [0.98, 1, 1.02], "time_warp": 2, "time_masks": 1, "gain": 0.1}
    training = make_trainer(
        tmp_path,
        model,
        make_tone_dataset(80),
        epochs=12,
        optimizer=MUON | {"type": optimizer},
        augment=augment,
    )
    update = training.train_step.update

    def update_without_waiting(batches, utterances, step, factor):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        try:
            return update(batches, utterances, step, factor)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    training.train_step.update = update_without_waiting
    progress = training.train()
    if uses_fast_paths:
        assert len(training.train_step.static_step.graphs) > 0
    loaded = make_tiny_model(normalize="utterance", block=block)
    loaded.load_state_dict(
        CheckpointManager(tmp_path).average_weights([progress.get_best_epochs("loss", 1)[0].epoch])
    )
    assert measure_tone_accuracy(loaded, "joint") >= 0.8


def test_a_run_moves_between_a_gpu_and_a_cpu(tmp_path, gpu):
    for step, device in ((3, gpu), (6, "cpu"), (100, gpu)):
        training = make_trainer(tmp_path, make_tiny_model().to(device), augment=AUGMENT, epochs=4)
        epochs = training.train(StopAtStep(training, step)).epochs
    assert epochs[3].valid_loss < epochs[0].valid_loss


def test_loader_workers_survive_sigterm(tmp_path, gpu):
    utterances, trainer_id = make_tone_dataset(200), os.getpid()

    def signal_and_read(indices):
        if os.getpid() != trainer_id and 0 in indices:
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(trainer_id, signal.SIGTERM)
        return utterances.read_waveforms(indices)

    make_trainer(
        tmp_path, make_tiny_model().to(gpu), replace(utterances, read_waveforms=signal_and_read)
    ).train()
    assert CheckpointManager(tmp_path).get_latest_step() > 0


def test_a_batch_too_large_for_the_gpu_is_split(tmp_path, gpu):
    utterances = UtteranceSet.from_arrays(make_noise(*[20] * 60), [[2, 3, 4]] * 60)
    training = make_trainer(tmp_path, make_tiny_model().to(gpu), utterances, batch_s=1200)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 500e6
    torch.cuda.set_per_process_memory_fraction(
        limit_bytes / torch.cuda.get_device_properties(gpu).total_memory
    )
    try:
        assert training.train().step == 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert training.train_step.max_micro_batch_cost < 1200 * 16000


def train_as_rank(rank, directory, block):
    # NCCL refuses two ranks on one GPU, so with one GPU the gradients travel over gloo.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.device_count() > 1 else "gloo"
    device = devices.select_device(rank % torch.cuda.device_count())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=2)
    model = make_tiny_model(normalize="utterance", block=block).to(device)
    training = make_trainer(
        directory,
        model,
        make_tone_dataset(80),
        DistributedContext(rank, 2),
        epochs=12,
        compile=block == "conformer",
    )
    training.train()
    assert (training.train_step.static_step is None) == (block == "conformer")
    torch.save(model.cpu().state_dict(), directory / f"rank-{rank}")


@pytest.mark.parametrize("block", ["conformer", "e_branchformer"], ids=["compiled", "replayed"])
def test_two_ranks_learn_the_same_weights(tmp_path, monkeypatch, block):
    monkeypatch.setenv("VOXMAKE_FAST_GPU", "0" if block == "conformer" else "1")
    torch.multiprocessing.spawn(train_as_rank, (tmp_path, block), nprocs=2)
    first, second = (torch.load(tmp_path / f"rank-{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    model = make_tiny_model(normalize="utterance", block=block)
    model.load_state_dict(first)
    assert measure_tone_accuracy(model, "joint") >= 0.8


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_multitask_model_learns_on_a_gpu_and_transcribes_as_on_a_cpu(tmp_path, gpu, recomputes):
    bundle = make_multitask_bundle(window_s=1.6, dropout=0, attention_dropout=0)
    settings = TrainSettings(
        epochs=6, batch_s=16, optimizer=MUON | {"lr": 0.002}, activation_checkpointing=recomputes
    )
    utterances, valid = make_multitask_tone_dataset(160), make_multitask_tone_dataset(8, seed=1)
    data = create_speech_data(bundle.model.to(gpu), utterances, valid, settings)
    first, *_, last = Trainer(bundle.model, data, settings, CheckpointManager(tmp_path)).train().epochs
    assert last.valid_loss < 0.7 * first.valid_loss

    recordings = [*valid.read_waveforms([0, 1]), np.concatenate(valid.read_waveforms(range(8)))]
    bundle.model.eval()
    for search in ("greedy", "prefix"):
        on_gpu, on_cpu = (
            Recognizer(bundle, device).transcribe(recordings, task="st_deu", search=search)
            for device in (gpu, torch.device("cpu"))
        )
        assert [transcript.text for transcript in on_gpu] == [transcript.text for transcript in on_cpu]
