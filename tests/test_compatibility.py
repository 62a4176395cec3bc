"""What users have stored must stay valid. If a test here fails, their trained models would be orphaned."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import voxmake
from pyarrow import feather
from support.bundles import save_random_bundle
from support.models import make_noise
from voxmake.config.resolved import read_resolved_config
from voxmake.config.training import OptimizerSettings
from voxmake.data.arrow_dataset import read_examples
from voxmake.data.stored_utterances import open_utterances
from voxmake.evaluation.results.files import read_splits
from voxmake.evaluation.results.result import PublishedResult
from voxmake.pipeline.planning.run_record import RunRecord
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.optimizer import Optimizer
from voxmake.utils.tables import read_arrow_table

# Files as voxmake wrote them. Add to these when a format changes, and never regenerate them.
RELEASED_DIRECTORY = Path(__file__).with_name("released")


def test_a_bundle_of_format_1_opens(tmp_path):
    directory = save_random_bundle(tmp_path / "model")
    expected = voxmake.load(directory).transcribe(make_noise(1)[0], vad=False)
    shutil.copy(RELEASED_DIRECTORY / "settings-1.json", directory / "settings.json")
    assert expected.text and voxmake.load(directory).transcribe(make_noise(1)[0], vad=False) == expected


def transcribe_with_bundle(directory):
    transcript = voxmake.load(directory / "bundle").transcribe(make_noise(1)[0], vad=False)
    return transcript.text, round(transcript.alternatives[0].score, 2)


def read_shard(directory):
    utterances = open_utterances(
        read_arrow_table(directory / "shard/clips.parquet").append_column("shard", [[0]]),
        [directory / "shard"],
    )
    return utterances.ids[0], len(utterances.read_waveforms([0])[0])


def resume_checkpoint(directory):
    model = voxmake.load(RELEASED_DIRECTORY / "bundle").model
    optimizer = Optimizer(model, OptimizerSettings(type="muon"))
    return CheckpointManager(directory / "run").resume(directory / "run/step-2.pt", model, optimizer).step


READERS = {
    "bundle/settings.json": (transcribe_with_bundle, ("abcbca ⁇ bcbca ⁇ bcb", -27.48)),
    "shard/clips.parquet": (read_shard, ("one", 1600)),
    "labels/examples.arrow": (
        lambda directory: read_examples(directory / "labels")["labels"].to_pylist(),
        [[2, 3]],
    ),
    "run/step-2.pt": (resume_checkpoint, 2),
    "run/finished.json": (
        lambda directory: CheckpointManager(directory / "run").read_final_state().epochs[0].step,
        2,
    ),
    "run/chosen.json": (lambda directory: read_resolved_config(directory / "run").train.max_steps, 2),
    "en/.plan.json": (
        lambda directory: RunRecord.read(directory / "en").requested_paths,
        {"results/store/score/one"},
    ),
    "en/test/.recipe.json": (
        lambda directory: PublishedResult.from_directory(directory / "en").read_settings("test")[
            "corpus.name"
        ],
        "an4",
    ),
    "en/test/.resolved.json": (
        lambda directory: PublishedResult.from_directory(directory / "en").read_settings("test")[
            "decode.beam"
        ],
        7,
    ),
    "en/test/utterances.parquet": (
        lambda directory: PublishedResult.from_directory(directory / "en").read_utterances("test")["steps"][
            0
        ],
        "CS",
    ),
    "en/.splits.json": (lambda directory: read_splits(directory / "en")["rate"], 16000),
}


def overwrite_with_future_format(path):
    future_content = {"format": 99, "unknown_key": True}
    if path.suffix == ".parquet":
        table = pd.read_parquet(path)
        table.attrs = future_content
        table.to_parquet(path)
    elif path.suffix == ".arrow":
        feather.write_feather(feather.read_table(path).replace_schema_metadata({"format": "99"}), path)
    elif path.suffix == ".pt":
        torch.save({"progress": json.dumps(future_content)}, path)
    else:
        path.write_text(json.dumps(future_content))


@pytest.mark.parametrize("name", READERS)
def test_each_released_format_loads_and_a_future_version_is_rejected(name, tmp_path):
    read, expected = READERS[name]
    directory = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "copy")
    assert read(directory) == expected
    overwrite_with_future_format(directory / name)
    with pytest.raises(voxmake.UserError, match=f"{name} has format version 99"):
        read(directory)
