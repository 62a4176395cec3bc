"""Translates the training config of an OWSM-CTC model to voxmake's model settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from voxmake.config.model import ModelSettings
from voxmake.models.importers.espnet import options
from voxmake.models.importers.espnet.option_mapping import IGNORED, ConfigReader, Option, require_value
from voxmake.utils.errors import UserError

ENCODER_NAME = "e_branchformer_ctc"

TOP_LEVEL_OPTIONS = options.TOP_LEVEL_OPTIONS | {
    "encoder": require_value(ENCODER_NAME),
    "decoder": require_value(None, None, "transformer"),
    "promptencoder": require_value("transformer"),
    "model": require_value("espnet_ctc"),
    "preprocessor": require_value("s2t_ctc"),
    "token_type": Option("bpe", None, ("bpe", "char")),
}
_ASR_ENCODER_OPTIONS = options.ENCODER_OPTIONS["e_branchformer"]
ENCODER_OPTIONS = _ASR_ENCODER_OPTIONS | {
    "input_layer": _ASR_ENCODER_OPTIONS["input_layer"]._replace(default="conv2d8"),
    "attention_layer_type": require_value("rel_selfattn", "selfattn"),
    "pos_enc_layer_type": Option("rel_pos", "positions", {"abs_pos": "absolute"}),
    "rel_pos_type": IGNORED,
    "interctc_layer_idx": Option(None, "intermediate_ctc"),
    "interctc_use_conditioning": Option(False, "self_conditioning"),
    "use_cross_attention": Option(True, "prompt_flags"),
}
PROMPT_OPTIONS = options.TRANSFORMER_OPTIONS | {
    "output_size": Option(256, "width"),
    "num_blocks": Option(6, "blocks"),
    "attention_dropout_rate": Option(0.0, "attention_dropout"),
    "positionwise_layer_type": require_value("linear"),
    "normalize_before": require_value(True),
    "concat_after": require_value(False),
    **dict.fromkeys(("pos_enc_layer_type", "padding_idx", "positionwise_conv_kernel_size"), IGNORED),
}
MODEL_OPTIONS = {
    "ctc_asr_only": Option([False], "transcript_flags"),
    **{f"sym_{name}": require_value(f"<{name}>") for name in ("space", "blank", "sos", "eos", "sop", "na")},
    **dict.fromkeys(
        ("interctc_weight", "ignore_id", "report_cer", "report_wer", "extract_feats_in_collect_stats"),
        IGNORED,
    ),
}


def is_owsm(config: Mapping[str, Any]) -> bool:
    return config.get("encoder") == ENCODER_NAME


def parse_settings(config: Mapping[str, Any], location: Path | str) -> ModelSettings:
    """Translate the config of an ASR model or of an OWSM-CTC model. Errors name `location`."""
    parse = parse_owsm_settings if is_owsm(config) else options.parse_model_settings
    return parse(config, location)


def parse_owsm_settings(config: Mapping[str, Any], location: Path | str) -> ModelSettings:
    """Translate the config of an OWSM-CTC model. Errors name `location`."""
    reader = ConfigReader(config, location)
    reader.check_top_level(TOP_LEVEL_OPTIONS)
    encoder = reader.read_section("encoder_conf", ENCODER_OPTIONS)
    prompt = reader.read_section("promptencoder_conf", PROMPT_OPTIONS)
    reader.read_section("ctc_conf", options.CTC_OPTIONS)
    transcript_flags = reader.read_section("model_conf", MODEL_OPTIONS)["transcript_flags"]
    reader.raise_if_unsupported()
    prompt_flags = encoder.pop("prompt_flags")  # True, or one flag for each block
    try:
        block_numbers = range(1, encoder["blocks"] + 1)
        intermediate_blocks = sorted(encoder["intermediate_ctc"] or ())
        encoder["intermediate_ctc"] = intermediate_blocks
        encoder["self_conditioning"] &= bool(intermediate_blocks)
        # The flags align from the last block: without intermediate losses, ESPnet reads only the last flag.
        ctc_blocks = [*intermediate_blocks, len(block_numbers)]
        flagged_blocks = zip(reversed(ctc_blocks), reversed(transcript_flags), strict=False)
        multitask = {
            "window_s": (config.get("preprocessor_conf") or {}).get("speech_length", 30),
            "prompt": prompt,
            "prompted_blocks": [
                number for number in block_numbers if prompt_flags is True or prompt_flags[number - 1]
            ],
            "transcript_blocks": sorted(number for number, is_transcript in flagged_blocks if is_transcript),
        }
    except (TypeError, IndexError, AttributeError):
        raise UserError(
            f"{location}: the lists of blocks in encoder_conf and model_conf are inconsistent."
        ) from None
    return options.complete_model_settings(
        {"encoder": encoder, "decoder": None, "multitask": multitask}, reader
    )
