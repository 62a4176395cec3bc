"""Importing, exporting and uploading models, and downloading archives.

The weights are random, and the servers are on loopback.
"""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from jobs import plan_jobs, write_config
from measurement import Measurement
from processes import measure_baseline, measure_command
from support.hub import serve_hub
from support.server import serve_files
from support.upstreams import save_tiny_upstream
from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TextSettings
from voxmake.config.model import ModelSettings
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.tokenizer import Tokenizer

# The parameter count grows with the square of d_model, so about tenfold.
D_MODELS = (96, 320)
ARCHIVE_MB = (20, 200)


def measure_all(data_directory: Path) -> Iterator[Measurement]:
    for d_model in D_MODELS:
        yield from _measure_commands(Path(f"bundle{d_model}"), d_model)
        yield from _measure_rules(Path(f"transformers{d_model}"), d_model)
    yield from map(_measure_download, ARCHIVE_MB)


def _measure_model_command(feature: str, model_directory: Path, *command: object) -> Measurement:
    return Measurement(feature, _get_weights_mb(model_directory), "MB", measure_command("voxmake", *command))


def _get_weights_mb(model: Path) -> int:
    return round(sum(path.stat().st_size for path in model.glob("*.safetensors")) / 1e6)


def _measure_commands(directory: Path, d_model: int) -> Iterator[Measurement]:
    encoder = {"blocks": 2, "width": d_model, "ffn_units": 4 * d_model, "cgmlp_units": 4 * d_model}
    settings = ModelSettings.model_validate({"encoder": encoder, "decoder": None, "normalize": "utterance"})
    tokenizer = Tokenizer.from_vocabulary(list("abcdef"), "char")
    asr_model = AsrModel(settings, len(tokenizer))
    model = directory / "model"
    model.mkdir(parents=True)
    Bundle(BundleSettings(text=TextSettings(), model=settings), tokenizer, asr_model).save(model)
    yield _measure_model_command("`voxmake export`, ESPnet", model, "export", model, directory / "pack")
    yield _measure_model_command(
        "`voxmake import`", model, "import", directory / "pack", directory / "imported"
    )
    yield _measure_model_command("`voxmake export`, ONNX", model, "export", model, directory / "model.onnx")
    with serve_hub(directory.resolve() / "hf_home") as hub, patch.dict(os.environ, hub.env):
        yield _measure_model_command("`voxmake push`", model, "push", model, "someone/model")


def _measure_rules(directory: Path, d_model: int) -> Iterator[Measurement]:
    save_tiny_upstream(directory, with_head=True, hidden_size=d_model, intermediate_size=8 * d_model)
    write_config(
        recipes={
            "scored": {"extends": "demo", "model": {"from": directory}, "tokens": None, "train": None},
            "frozen": {
                "extends": "demo",
                "model": {"upstream": {"name": directory}, "normalize": "utterance"},
            },
        }
    )
    for job in plan_jobs("results/scored/urdu/model", "results/frozen/urdu/model"):
        if job.rule_name in ("pretrained", "upstream"):
            yield Measurement(f"Rule `{job.rule_name}`", _get_weights_mb(directory), "MB", job.measure())


def _measure_download(megabytes: int) -> Measurement:
    content, member = io.BytesIO(), tarfile.TarInfo("audio.m4a")
    member.size = 100_000
    with tarfile.open(fileobj=content, mode="w") as archive:
        for _ in range(megabytes * 10**6 // member.size):
            archive.addfile(member, io.BytesIO(os.urandom(member.size)))
    name = f"{megabytes}.tar"
    with serve_files({name: content.getvalue()}) as server:
        url = f"{server.url}/{name}"
        usage = measure_command(
            "python", "-m", "voxmake.pipeline.stages", "download", "--url", url, "--archive", name
        )
        return Measurement(
            "Rule `download`",
            megabytes,
            "MB",
            usage,
            {"curl": measure_baseline("curl", "-o", "curl-output", url)},
        )
