"""Validates and converts the arguments that the ESPnet-compatible classes share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from voxmake.audio.recordings import Audio, AudioError, convert_array
from voxmake.config.decoding import Precision
from voxmake.inference.inputs import AudioArray
from voxmake.models.bundle import Bundle
from voxmake.models.importers.espnet.convert import read_pack
from voxmake.models.importers.espnet.pack import EspnetPack
from voxmake.utils.errors import UserError

OptionalPath = str | Path | None

PRECISION_BY_DTYPE: dict[str, Precision] = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# ESPnet's other arguments, with the one value of each that is implemented.
SUPPORTED_VALUES = {
    "ngram_file": None,
    "transducer_conf": None,
    "batch_size": 1,
    "normalize_length": False,
    "streaming": False,
    "time_sync": False,
    "quantize_asr_model": False,
    "quantize_s2t_model": False,
    "quantize_lm": False,
    "partial_ar": False,
    "predict_time": False,
}
# These configure an n-gram, which is rejected, or approximate a CTC score that is computed exactly here.
IGNORED_ARGUMENTS = ("ngram_weight", "ngram_scorer", "ctc_window_margin")


class Hypothesis(NamedTuple):
    """The fields of ESPnet's `Hypothesis` that are implemented."""

    yseq: Tensor  # (L + 2,): the token ids, between the start and end tokens
    score: Tensor  # a scalar


def check_arguments(
    arguments: Mapping[str, object], dtype: str, nbest: int, ignored: Sequence[str] = ()
) -> None:
    """Raise UserError that names every argument whose value is not implemented."""
    unsupported = [
        f"{name}={value!r}"
        for name, value in arguments.items()
        if name not in (*IGNORED_ARGUMENTS, *ignored)
        and (name not in SUPPORTED_VALUES or SUPPORTED_VALUES[name] != value)
    ]
    if dtype not in PRECISION_BY_DTYPE:
        unsupported.append(f"dtype={dtype!r}")
    if nbest < 1:
        unsupported.append(f"nbest={nbest}")
    if unsupported:
        raise UserError(f"voxmake's Speech2Text does not implement {', '.join(unsupported)}.")


def resolve_bundle(
    train_config: OptionalPath | Bundle,
    model_file: OptionalPath,
    bpemodel: OptionalPath = None,
    lm_train_config: OptionalPath = None,
    lm_file: OptionalPath = None,
) -> Bundle:
    """Read the files of an ESPnet model. `from_pretrained` passes a bundle as `train_config` instead."""
    if isinstance(train_config, Bundle):
        if any((model_file, bpemodel, lm_train_config, lm_file)):
            raise UserError("from_pretrained takes all files from the model. Do not name any other file.")
        train_config.settings.model.require_ctc("ESPnet's interface")
        return train_config
    if not (train_config and model_file):
        raise UserError("Name the model's train_config and its model_file, or use from_pretrained.")
    if bool(lm_train_config) != bool(lm_file):
        raise UserError("lm_train_config and lm_file go together. Name both, or neither.")
    config_path, weights_path = Path(train_config), Path(model_file)
    sentencepiece_path = (
        Path(bpemodel) if bpemodel else EspnetPack.from_files(config_path, weights_path).sentencepiece_model
    )
    lm_config_path, lm_weights_path = (Path(path) if path else None for path in (lm_train_config, lm_file))
    return read_pack(
        EspnetPack(config_path, weights_path, sentencepiece_path, lm_config_path, lm_weights_path)
    )


def convert_speech(speech: AudioArray, sample_rate: int) -> Audio:
    """Mono fp32 samples. Raises UserError if `speech` is not valid audio."""
    audio = convert_array(speech, sample_rate, sample_rate)
    if isinstance(audio, AudioError):
        raise UserError(f"speech: {audio.message}.")
    return audio
