"""Translates between ESPnet's ASR and LM training configs and voxmake's model settings.

Each option that can change a transcript is either translated, or must have a value that voxmake implements.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from voxmake.config.base import convert_validation_error
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.model import ModelSettings
from voxmake.models.importers.espnet.option_mapping import (
    IGNORED,
    ConfigReader,
    Option,
    build_section,
    require_value,
)
from voxmake.utils.errors import UserError

# By `ModelSettings.normalize`.
ESPNET_NORMALIZERS = {
    "global": "global_mvn",
    "utterance": "utterance_mvn",
    "utterance_variance": "utterance_mvn",
    "none": None,
}

DEFAULT_MAX_POSITIONS = 5000

TOP_LEVEL_OPTIONS = {
    "input_size": require_value(None),
    "frontend": require_value("default"),
    "normalize": Option("utterance_mvn", None, ("global_mvn", "utterance_mvn", None)),
    "preencoder": require_value(None),
    "encoder": Option("rnn", None, ("e_branchformer", "conformer")),
    "postencoder": require_value(None),
    "model": require_value("espnet"),
    "token_type": Option("bpe", None, ("bpe", "char", "word")),
    "speech_volume_normalize": require_value(None),
    **dict.fromkeys(("use_adapter", "use_lora", "use_lang_prompt", "use_nlp_prompt"), require_value(False)),
}
FRONTEND_OPTIONS = {
    "fs": Option(16000, "sample_rate"),
    "n_fft": Option(512, "n_fft"),
    "win_length": Option(None, "window"),
    "hop_length": Option(128, "hop"),
    "n_mels": Option(80, "n_mels"),
    "window": require_value("hann"),
    "fmin": require_value(None, None, 0),
    # `_read_frontend` checks these two.
    **dict.fromkeys(("fmax", "frontend_conf"), IGNORED),
    **dict.fromkeys(("center", "onesided", "apply_stft"), require_value(True)),
    **dict.fromkeys(("normalized", "htk"), require_value(False)),
}
NORMALIZER_OPTIONS: dict[str | None, dict[str, Option]] = {
    # The weights hold the statistics, and `read_pack` resets those that `norm_means` and `norm_vars` disable.
    "global_mvn": dict.fromkeys(("stats_file", "eps", "norm_means", "norm_vars"), IGNORED),
    "utterance_mvn": {
        "norm_means": Option(True, "normalizes_mean"),
        "norm_vars": Option(False, "normalizes_variance"),
        "eps": require_value(1e-20),
    },
    None: {},
}
TRANSFORMER_OPTIONS = {
    "attention_heads": Option(4, "heads"),
    "linear_units": Option(2048, "ffn_units"),
    "dropout_rate": Option(0.1, "dropout"),
    "qk_norm": require_value(False),
    **dict.fromkeys(
        (
            "positional_dropout_rate",
            "layer_drop_rate",
            "use_flash_attn",
            "use_sdpa",
            "gradient_checkpoint_layers",
        ),
        IGNORED,
    ),
}
_COMMON_ENCODER_OPTIONS = {
    **TRANSFORMER_OPTIONS,
    "output_size": Option(256, "width"),
    "attention_dropout_rate": Option(0.0, "attention_dropout"),
    "input_layer": Option("conv2d", "subsampling", {"conv2d2": 2, "conv2d": 4, "conv2d8": 8}),
    "pos_enc_layer_type": require_value("rel_pos", "rel_pos", "legacy_rel_pos"),
    "positionwise_layer_type": require_value("linear"),
    "max_pos_emb_len": IGNORED,  # `parse_model_settings` checks it
    **dict.fromkeys(("zero_triu", "interctc_use_conditioning"), require_value(False)),
    **dict.fromkeys(("padding_idx", "interctc_layer_idx"), IGNORED),
}
_RELATIVE_ATTENTION = require_value("rel_selfattn", "rel_selfattn", "legacy_rel_selfattn")
ENCODER_OPTIONS = {
    "e_branchformer": {
        **_COMMON_ENCODER_OPTIONS,
        "num_blocks": Option(12, "blocks"),
        "rel_pos_type": Option("latest", "positions", ("latest", "legacy")),
        "cgmlp_linear_units": Option(2048, "cgmlp_units"),
        "cgmlp_conv_kernel": Option(31, "cgmlp_kernel"),
        "merge_conv_kernel": Option(3, "merge_kernel"),
        "attention_layer_type": _RELATIVE_ATTENTION,
        "use_linear_after_conv": require_value(False),
        "gate_activation": require_value("identity"),
        "ffn_activation_type": require_value("swish"),
        **dict.fromkeys(("use_ffn", "macaron_ffn"), require_value(False, True)),
    },
    "conformer": {
        **_COMMON_ENCODER_OPTIONS,
        "num_blocks": Option(6, "blocks"),
        "rel_pos_type": Option("legacy", "positions", ("latest", "legacy")),
        "cnn_module_kernel": Option(31, "conv_kernel"),
        "selfattention_layer_type": _RELATIVE_ATTENTION,
        "activation_type": require_value("swish"),
        "macaron_style": require_value(False, True),
        **dict.fromkeys(("use_cnn_module", "normalize_before"), require_value(True)),
        **dict.fromkeys(("concat_after", "ctc_trim"), require_value(False)),
        **dict.fromkeys(("positionwise_conv_kernel_size", "stochastic_depth_rate"), IGNORED),
    },
}
DECODER_OPTIONS = {
    **TRANSFORMER_OPTIONS,
    "num_blocks": Option(6, "blocks"),
    "self_attention_dropout_rate": Option(0.0, "attention_dropout"),
    "src_attention_dropout_rate": IGNORED,
    "input_layer": require_value("embed"),
    "concat_after": require_value(False),
    **dict.fromkeys(("use_output_layer", "normalize_before"), require_value(True)),
}
MODEL_OPTIONS = {
    "ctc_weight": Option(0.5, "ctc_weight"),
    "sym_blank": require_value("<blank>"),
    "lang_token_id": require_value(-1),
    "transducer_multi_blank_durations": require_value([], [], None),
    **dict.fromkeys(("sym_sos", "sym_eos"), require_value("<sos/eos>")),
    **dict.fromkeys(
        (
            "aux_ctc",
            "sym_space",
            "interctc_weight",
            "ignore_id",
            "lsm_weight",
            "length_normalized_loss",
            "report_cer",
            "report_wer",
            "transducer_multi_blank_sigma",
            "autocast_frontend",
            "extract_feats_in_collect_stats",
        ),
        IGNORED,
    ),
}
CTC_OPTIONS = {
    "ctc_type": require_value("builtin", "builtin", "builtin2", "warpctc", "brctc"),
    **dict.fromkeys(
        (
            "dropout_rate",
            "reduce",
            "ignore_nan_grad",
            "zero_infinity",
            "brctc_risk_strategy",
            "brctc_group_strategy",
            "brctc_risk_factor",
        ),
        IGNORED,
    ),
}


LM_OPTIONS = {
    "pos_enc": require_value(None),
    "embed_unit": Option(128, "embedding"),
    "att_unit": Option(256, "width"),
    "head": Option(2, "heads"),
    "unit": Option(1024, "ffn_units"),
    "layer": Option(4, "blocks"),
    "dropout_rate": Option(0.1, "dropout"),
    "attention_dropout_rate": Option(0.1, "attention_dropout"),
    "positional_dropout_rate": IGNORED,
}


def parse_lm_settings(config: Mapping[str, Any], location: Path | str) -> TransformerLmSettings:
    """Translate the config of an ESPnet Transformer LM. Errors name `location`."""
    reader = ConfigReader(config, location)
    reader.translate_values({"lm": config.get("lm", "seq_rnn")}, {"lm": require_value("transformer")})
    reader.raise_if_unsupported()
    settings = reader.read_section("lm_conf", LM_OPTIONS)
    reader.raise_if_unsupported()
    try:
        return TransformerLmSettings.from_stored(settings)
    except ValidationError as error:
        raise convert_validation_error(error, str(location)) from None


def build_espnet_lm_config(settings: TransformerLmSettings) -> dict[str, Any]:
    """Return the keys of an ESPnet LM config that define the architecture."""
    lm_section = build_section(settings.model_dump(), LM_OPTIONS)
    return {"lm": "transformer", "lm_conf": lm_section, "model_conf": {}, "init": None}


def parse_model_settings(config: Mapping[str, Any], location: Path | str) -> ModelSettings:
    """Translate the config of an ESPnet ASR model. Errors name `location`."""
    reader = ConfigReader(config, location)
    reader.check_top_level(TOP_LEVEL_OPTIONS)
    reader.raise_if_unsupported()
    encoder = reader.read_section("encoder_conf", ENCODER_OPTIONS[config["encoder"]])
    max_positions = (config.get("encoder_conf") or {}).get("max_pos_emb_len", DEFAULT_MAX_POSITIONS)
    # Legacy positions count down from this length. For the others it only sizes a table.
    if encoder.get("positions") == "legacy" and max_positions != DEFAULT_MAX_POSITIONS:
        reader.unsupported.append(f"encoder_conf.max_pos_emb_len: {max_positions!r}")
    reader.read_section("ctc_conf", CTC_OPTIONS)
    ctc_weight = reader.read_section("model_conf", MODEL_OPTIONS)["ctc_weight"]
    # ESPnet discards the decoder of a CTC-only model, unless it is a transducer.
    decoder_name = config.get("decoder") if ctc_weight != 1 or config.get("decoder") == "transducer" else None
    decoder = reader.read_section("decoder_conf", DECODER_OPTIONS) if decoder_name == "transformer" else None
    if decoder_name and not decoder:
        reader.unsupported.append(f"decoder: {decoder_name!r}")
    if ctc_weight == 0:
        reader.unsupported.append("model_conf.ctc_weight: 0 (a model without CTC)")
    return complete_model_settings(
        {"encoder": encoder | {"block": config["encoder"]}, "decoder": decoder}, reader
    )


def complete_model_settings(values: dict[str, Any], reader: ConfigReader) -> ModelSettings:
    """Add the config's front end and normalization to `values`, and validate the result."""
    frontend, normalization = _read_frontend(reader), _read_normalization(reader)
    reader.raise_if_unsupported()
    try:
        return ModelSettings.from_stored(values | {"frontend": frontend, "normalize": normalization})
    except ValidationError as error:
        raise convert_validation_error(error, str(reader.location)) from None


def _read_frontend(reader: ConfigReader) -> dict[str, Any]:
    frontend = reader.read_section("frontend_conf", FRONTEND_OPTIONS)
    sample_rate = frontend["sample_rate"]
    if isinstance(sample_rate, str) and sample_rate.lower().removesuffix("k").isdigit():  # such as "16k"
        frontend["sample_rate"] = sample_rate = int(sample_rate.lower().replace("k", "000"))
    frontend["window"] = frontend["window"] or frontend["n_fft"]
    section = reader.config.get("frontend_conf") or {}
    if (max_hz := section.get("fmax")) is not None and 2 * max_hz != sample_rate:
        reader.unsupported.append(f"frontend_conf.fmax: {max_hz!r}")
    # The other keys of this nested section configure these two.
    enhancement = section.get("frontend_conf") or {}
    for key in ("use_wpe", "use_beamformer"):
        if not isinstance(enhancement, dict) or enhancement.get(key):
            reader.unsupported.append(f"frontend_conf.frontend_conf.{key}")
    return frontend


def _read_normalization(reader: ConfigReader) -> str:
    normalizer = reader.config.get("normalize", TOP_LEVEL_OPTIONS["normalize"].default)
    if not normalizer:
        return "none"
    section = reader.read_section("normalize_conf", NORMALIZER_OPTIONS[normalizer])
    if normalizer == "global_mvn":
        return "global"
    if not section["normalizes_variance"]:
        return "utterance" if section["normalizes_mean"] else "none"
    if not section["normalizes_mean"]:
        reader.unsupported.append("normalize_conf.norm_means: False, with norm_vars: True")
    version = str(reader.config.get("version"))
    # Until 22 April 2022, ESPnet divided by the square root of the standard deviation. Its repository kept
    # the version of the release of 12 April for some weeks after that.
    if version.startswith("202204"):
        reader.unsupported.append(
            "normalize_conf.norm_vars: True (release 202204 computed it differently; if the model was "
            "trained with ESPnet's repository of 22 April 2022 or later, set version: '202205')"
        )
    elif version.startswith("0."):
        reader.unsupported.append(
            "normalize_conf.norm_vars: True (before release 202205, which changed its meaning)"
        )
    return "utterance_variance"


def build_espnet_config(settings: ModelSettings) -> dict[str, Any]:
    """Return the keys of an ESPnet ASR config that define the architecture."""
    encoder, decoder = settings.encoder, settings.decoder
    if settings.multitask:
        raise UserError(
            "A multitask model cannot be exported. Share its bundle, such as with `voxmake push`."
        )
    if encoder.self_conditioning or encoder.positions == "absolute":
        raise UserError("Self-conditioning and absolute positions cannot be exported to ESPnet. Use ONNX.")
    if settings.upstream:
        raise UserError("A model with an upstream cannot be exported to ESPnet. Export it as ONNX.")
    if encoder.block not in ENCODER_OPTIONS:
        raise UserError(f"ESPnet has no encoder of {encoder.block} blocks. Export this model as ONNX.")
    if settings.normalize_over == "speech":
        raise UserError(
            "ESPnet has no equivalent of model.normalize_over: speech. Export this model as ONNX, "
            "or train one with model.normalize_over: all."
        )
    normalizer = ESPNET_NORMALIZERS[settings.normalize]
    normalizer_settings = {
        "normalizes_mean": True,
        "normalizes_variance": settings.normalize == "utterance_variance",
    }
    return {
        "input_size": None,
        "frontend": "default",
        "frontend_conf": build_section(settings.frontend.model_dump(), FRONTEND_OPTIONS),
        "specaug": None,
        "normalize": normalizer,
        "normalize_conf": build_section(normalizer_settings, NORMALIZER_OPTIONS[normalizer]),
        "encoder": encoder.block,
        "encoder_conf": build_section(encoder.model_dump(), ENCODER_OPTIONS[encoder.block]),
        "decoder": "transformer" if decoder else None,
        "decoder_conf": build_section(decoder.model_dump(), DECODER_OPTIONS) if decoder else {},
        "ctc_conf": {},
        "model": "espnet",
        "model_conf": {"ctc_weight": 0.3 if decoder else 1.0},
        "init": None,
    }
