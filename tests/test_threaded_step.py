"""Data parallelism over a CPU's threads."""

import multiprocessing
import threading

import pytest
import torch
from support.models import TINY_MODEL, make_tiny_model
from support.training import (
    AUGMENT,
    StopAtStep,
    assert_same_weights,
    make_deterministic_model,
    make_trainer,
    record_gradients,
)


@pytest.fixture(autouse=True)
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def make_model(block="separable_conv"):
    return make_tiny_model(encoder=TINY_MODEL["encoder"] | {"block": block, "conv_kernel": 7}, decoder=None)


def record_threads(model):
    """Return the set that will hold the name of each thread that runs the model."""
    names = set()
    model.encoder.register_forward_hook(lambda *_: names.add(threading.current_thread().name))
    return names


@pytest.mark.parametrize("thread_count", [2, 3])
def test_threads_compute_the_gradients_and_metrics_of_one_thread(tmp_path, thread_count):
    results = []
    for count in (1, thread_count):
        torch.set_num_threads(count)
        trainer = make_trainer(tmp_path / str(count), make_deterministic_model(), epochs=1, max_steps=2)
        names = record_threads(trainer.model)
        results.append((record_gradients(trainer), trainer.state.epochs[0].valid_loss))

    assert any(name.startswith("voxmake-step") for name in names)
    assert torch.get_num_threads() == thread_count
    torch.testing.assert_close(results[1][0][0], results[0][0][0], rtol=1e-3, atol=1e-4)
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-3)


@pytest.mark.parametrize("block", ["separable_conv", "e_branchformer"], ids=["threads", "attention dropout"])
def test_a_resumed_run_with_dropout_and_augmentation_ends_with_identical_weights(tmp_path, block):
    torch.set_num_threads(2)
    settings = {"augment": AUGMENT | {"noise": 0.5, "time_stretch": 0.1}, "batch_multiple": 2, "max_steps": 6}
    whole, first, second = (make_trainer(tmp_path / name, make_model(block), **settings) for name in "abb")
    whole.train()
    first.train(StopAtStep(first, 3))
    second.train()
    assert_same_weights(second.model, whole.model)


def test_an_error_in_a_thread_reaches_the_caller_and_restores_the_thread_count(tmp_path):
    torch.set_num_threads(2)
    trainer = make_trainer(tmp_path, make_model())

    def fail_after_first_step(*_):
        if trainer.state.step:
            raise ValueError("injected")

    trainer.model.encoder.register_forward_hook(fail_after_first_step)
    with pytest.raises(ValueError, match="injected"):
        trainer.train()
    assert torch.get_num_threads() == 2


def train_while_indexing_a_parameter(directory):
    torch.set_num_threads(2)
    trainer = make_trainer(directory, make_model(), batch_multiple=2)
    weight = trainer.model.encoder.norm.weight

    def use_parameter(*_):
        for _ in range(2000):
            weight.unsqueeze(0)
            weight[0]

    trainer.model.encoder.register_forward_pre_hook(use_parameter)
    trainer.train()


@pytest.mark.slow
def test_threads_that_index_a_parameter_do_not_deadlock(tmp_path):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=train_while_indexing_a_parameter, args=(tmp_path,))
    process.start()
    process.join(timeout=120)
    process.kill()
    assert process.exitcode == 0
