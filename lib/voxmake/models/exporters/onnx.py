"""Exports a model's CTC path, from samples to log-probabilities, as one ONNX graph."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from voxmake.config.upstream_architectures import ParakeetArchitecture, W2vBertArchitecture
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.utils.errors import UserError

# The Protocol Buffers size limit, less a margin for the graph.
MAX_WEIGHT_BYTES = 2_000_000_000


class _CtcPath(nn.Module):
    def __init__(self, model: AsrModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded, encoder_lengths = self.model.encode(audio, lengths)
        return self.model.compute_ctc_log_probs(encoded), encoder_lengths


def write_onnx(bundle: Bundle, path: Path) -> None:
    """Write a graph from `audio` (B, N) and `lengths` (B,) to `log_probs` (B, T, V) and `frames` (B,)."""
    model = bundle.model
    _check_exportable(model)
    sample_rate = model.sample_rate
    example_inputs = torch.zeros(3, 2 * sample_rate), torch.tensor([2, 1, 1]) * sample_rate
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _CtcPath(model).eval(),
            example_inputs,
            input_names=["audio", "lengths"],
            output_names=["log_probs", "frames"],
            dynamic_shapes=({0: "batch", 1: "samples"}, {0: "batch"}),
            verbose=False,
        )
    assert program
    tokens = ["", "⁇", *bundle.tokenizer.get_vocabulary(), ""]
    program.model.metadata_props.update(
        sample_rate=str(sample_rate), tokens=json.dumps(tokens, ensure_ascii=False)
    )
    # The exporter records each node's source lines, which include local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path, external_data=False)


def _check_exportable(model: AsrModel) -> None:
    model.settings.require_ctc("Exporting ONNX")
    if not find_spec("onnxscript"):
        raise UserError("Exporting ONNX needs two more packages: pip install onnx onnxscript")
    if model.settings.multitask:
        raise UserError(
            "A multitask model cannot be exported. Share its bundle, such as with `voxmake push`."
        )
    info = model.settings.upstream and model.settings.upstream.fetched
    if info and isinstance(info.architecture, W2vBertArchitecture | ParakeetArchitecture):
        raise UserError(
            "PyTorch cannot export w2v-BERT or Parakeet to ONNX for audio of any length. "
            "Use --format transformers, or share the bundle."
        )
    unused_heads = [head for head in model.get_heads().values() if head is not model.ctc]
    if _count_bytes(model) - sum(map(_count_bytes, unused_heads)) > MAX_WEIGHT_BYTES:
        raise UserError("One ONNX file holds at most 2 GB, and this model is larger.")


def _count_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
