"""The weights that the demo recipe trains.

Weights are bit-exact only for one CPU type, thread count and set of library versions. So a short training,
in which rounding errors stay small, is compared with a tolerance, and the full demo exactly where the
platform is the recorded one.
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from voxmake.pipeline.planning.planner import Planner

from support.snapshots.corpus import TABLE_CORPUS
from support.snapshots.hashes import make_config
from support.stages import build_stage, read_tsv_rows

# The demo's model, optimizer and augmentation, for 12 steps on audio that needs no eSpeak NG or resampling.
SHORT_DEMO_RECIPE = {
    "extends": "demo",
    "corpus": TABLE_CORPUS | {"synthesis": None, "train_parts": 1},
    "tokens": {"type": "char"},
    "train": {"epochs": 3, "batch_s": 7, "optimizer": {"warmup_steps": 4}},
}
PROJECTION_COUNT = 8


def train_short_demo():
    """Return the averaged weights. The user's corpus must be in the working directory."""
    experiment = Planner(make_config(short=SHORT_DEMO_RECIPE)).get_experiment("short", "urdu")
    return load_file(build_stage(experiment, experiment.model.bundle) / "model.safetensors")


def project_weights(weights):
    """Map each top-level module or block to the dot products of its weights with fixed unit vectors.

    The difference between two projections estimates the root-mean-square difference between the weights.
    """
    tensors_by_module = {}
    for name, tensor in sorted(weights.items()):
        module = ".".join(name.split(".")[: 3 if ".blocks." in name else 1])
        tensors_by_module.setdefault(module, []).append(tensor.double().flatten())
    projections = {}
    for module, tensors in tensors_by_module.items():
        vector = torch.cat(tensors)
        generator = torch.Generator().manual_seed(0)
        signs = 2 * torch.randint(2, (PROJECTION_COUNT, len(vector)), generator=generator) - 1
        products = signs.double() @ vector / len(vector) ** 0.5
        projections[module] = [round(product, 7) for product in products.tolist()]
    return projections


def describe_platform():
    """Name what decides the rounding of the full demo, including its synthetic audio."""
    versions = [
        subprocess.check_output(command, text=True).split()[index]
        for command, index in ((["espeak-ng", "--version"], 3), (["ffmpeg", "-version"], 2))
    ]
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu_type = re.findall(r"^(?:vendor_id|cpu family)\s*: (.*)", cpu_info, re.MULTILINE)[:2]
    return " ".join([*cpu_type, torch.backends.cpu.get_cpu_capability(), torch.__version__, *versions])


def summarize_demo(results_directory):
    """Describe the outcome of the full demo, which was trained with one thread."""
    experiment_directory = results_directory / "demo" / "urdu"
    digest = hashlib.sha256()
    for name, tensor in sorted(load_file(experiment_directory / "model" / "model.safetensors").items()):
        digest.update(name.encode() + tensor.numpy().tobytes())
    return {
        "platform": describe_platform(),
        "run_name": (experiment_directory / "training").resolve().name,
        "weights_sha256": digest.hexdigest(),
        "wer": {row["testset"]: float(row["err"]) for row in read_tsv_rows(experiment_directory / "wer.tsv")},
    }
