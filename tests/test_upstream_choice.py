"""How `quick-pretrained` chooses its encoder, and why a choice outlives the machine that made it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from voxmake.config.loading import Config
from voxmake.config.upstream_choice import Machine, UpstreamRequest, choose_upstream
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.upstream_chooser import CHOICES_DIRECTORY, UpstreamChooser, detect_machine
from voxmake.utils.errors import UserError

LAPTOP, GPU = Machine(core_count=2), Machine(core_count=8, gpu_memory_gb=24)
SMALL, BASE, TINY = (f"openai/whisper-{size}" for size in ("small", "base", "tiny"))
W2V_BERT = "facebook/w2v-bert-2.0"


def choose(hours, minutes, machine, layer_count=None, finetunes=None):
    """Return the chosen name and layer count, and the minutes of a frozen encoder's head or None."""
    overrides = choose_upstream(UpstreamRequest(minutes, layer_count, 1, finetunes), hours, machine).overrides
    return *overrides["model"]["upstream"].values(), overrides.get("train", {}).get("minutes")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1, 14, LAPTOP), (SMALL, 10, 9.55)),
        ((5, 30, LAPTOP), (SMALL, 8, 12.2)),
        ((10, 30, LAPTOP), (BASE, 6, 18.0)),
        ((500, 30, LAPTOP), (TINY, 4, 12.0)),
        ((1, 30, GPU), (W2V_BERT, 24, None)),
        ((50, 30, GPU), (SMALL, 10, 28.8)),
        ((1, 30, GPU._replace(gpu_memory_gb=6)), (SMALL, 10, 30.0)),
        ((1, 30, GPU, None, False), (SMALL, 10, 30.0)),
        ((1, 30, LAPTOP, None, True), (TINY, 4, None)),
        ((500, 30, LAPTOP, 7), (SMALL, 7, 12.0)),
    ],
)
def test_the_costliest_affordable_encoder_is_chosen(arguments, expected):
    assert choose(*arguments) == expected


@given(st.floats(0, 1000, allow_subnormal=False), st.floats(0.1, 1000), st.integers(1, 64))
def test_a_head_gets_at_least_two_fifths_of_the_budget(hours, minutes, core_count):
    assert 0.398 * minutes <= choose(hours, minutes, Machine(core_count))[2] <= 1.005 * minutes


def write_table(row_count, duration_s=600):
    """The recording is not read, as each row has its times."""
    Path("talk.wav").touch()
    rows = [f"talk.wav,{index * duration_s},{(index + 1) * duration_s},a b" for index in range(row_count)]
    Path("train.csv").write_text("\n".join(["audio,start,end,text", *rows]))


def plan(machine, is_dry_run=False, **changes):
    recipe = {"extends": "quick-pretrained", "corpus": {"splits": {"train": "train.csv"}}, **changes}
    planner = Planner(Config({"recipes": {"mine": recipe}}), UpstreamChooser(lambda: machine))
    experiment = planner.get_experiment("mine", "und")
    if not is_dry_run:
        planner.upstream_chooser.record_choices()
    return experiment


def test_a_recorded_choice_holds_on_any_machine_until_the_corpus_or_the_budget_changes(workdir, capsys):
    write_table(12)
    assert plan(GPU, is_dry_run=True).recipe.train.lora
    assert not CHOICES_DIRECTORY.exists()
    first = plan(LAPTOP)
    message = capsys.readouterr().err.splitlines()[-1]
    assert all(part in message for part in ("120 minutes of audio, 2 cores", SMALL, "970 MB", "Apache-2.0"))
    assert plan(GPU).model.bundle.path == first.model.bundle.path
    assert plan(GPU, train={"seed": 1}).model.features == first.model.features
    assert plan(LAPTOP, train={"minutes": 40}).model.features == first.model.features
    write_table(13)
    assert plan(GPU).recipe.model == first.recipe.model
    write_table(60)
    assert plan(LAPTOP).recipe.model.upstream.name == BASE
    write_table(12)
    assert plan(GPU).model.bundle.path == first.model.bundle.path
    shutil.rmtree(CHOICES_DIRECTORY)
    assert plan(GPU).recipe.model.finetunes_upstream


def test_a_choice_keeps_the_settings_that_the_recipe_gives(workdir):
    write_table(6)
    assert plan(GPU, train={"batch_s": 7}).recipe.train.batch_s == 7
    with_head = plan(GPU, model={"encoder": {"blocks": 2}}).recipe.model
    assert (with_head.encoder.blocks, with_head.finetunes_upstream) == (2, False)
    with_lora = plan(LAPTOP, train={"lora": {"rank": 4}}).recipe
    assert (with_lora.train.lora.rank, with_lora.model.finetunes_upstream) == (4, True)
    assert plan(GPU, model={"upstream": {"name": "you/encoder"}}).recipe.model.upstream.name == "you/encoder"
    with pytest.raises(UserError, match="auto needs `adapt`"):
        plan(GPU, adapt=False, tokens={"type": "char"})


def test_the_duration_of_whole_files_is_measured(workdir):
    for name in "ab":
        soundfile.write(f"{name}.flac", np.zeros(9 * 22050), 22050)
    Path("train.csv").write_text("audio,text\na.flac,a\nb.flac,b\n")
    assert plan(LAPTOP).data.estimate_training_hours() == pytest.approx(18 / 3600, rel=0.01)


def test_the_smallest_visible_gpu_is_detected(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert detect_machine(3) == Machine(3)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 24576; echo 16384\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert detect_machine(3) == Machine(3, 16)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_machine(3) == Machine(3)
