"""Converts an ESPnet model to a bundle, and a bundle to an ESPnet pack."""

import logging
import pickle
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TextSettings
from voxmake.models.bundle import Bundle, check_weights_size
from voxmake.models.importers.espnet.options import (
    build_espnet_config,
    build_espnet_lm_config,
    parse_lm_settings,
)
from voxmake.models.importers.espnet.owsm_options import is_owsm, parse_settings
from voxmake.models.importers.espnet.pack import EspnetPack, read_config
from voxmake.models.importers.espnet.weights import load_espnet_state_dict, to_espnet_state_dict
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.text.tokenizer import UNKNOWN_PIECE, WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)

# The special tokens at the start and the end of `token_list`. The very last one has the id `eos_id`.
BLANK_TOKEN, UNKNOWN_TOKEN = INITIAL_TOKENS = ("<blank>", "<unk>")
ASR_FINAL_TOKENS = ("<sos/eos>",)
OWSM_FINAL_TOKENS = ("<sos>", "<eos>", "<sop>")
SPACE_TOKEN = "<space>"
# The layout of an exported pack.
PACK_PATHS = {
    "config": "exp/asr_voxmake/config.yaml",
    "weights": "exp/asr_voxmake/valid.acc.ave.pth",
    "statistics": "exp/asr_stats/train/feats_stats.npz",
    "pieces": "data/token_list/bpe.model",
}
LM_CONFIG_PATH = "exp/lm_voxmake/config.yaml"
LM_WEIGHTS_PATH = "exp/lm_voxmake/valid.loss.ave.pth"


def read_pack(pack: EspnetPack) -> Bundle:
    """Load an ASR or OWSM-CTC model, and its Transformer LM if the pack has one."""
    config = read_config(pack.config)
    settings = parse_settings(config, pack.config)
    check_weights_size(settings, pack.weights)
    tokenizer = _read_tokenizer(config, pack)
    model = AsrModel(settings, len(tokenizer)).eval()
    load_espnet_state_dict(model, _load_tensors(pack.weights), pack.weights)
    if settings.normalize == "global":
        _reset_unused_statistics(model, config.get("normalize_conf") or {})
    bundle = Bundle(BundleSettings(text=TextSettings.from_baselines(), model=settings), tokenizer, model)
    if not (pack.lm_config and pack.lm_weights):
        return bundle

    lm_config = read_config(pack.lm_config)
    if lm_config.get("token_list") != config["token_list"]:
        raise UserError(
            f"{pack.lm_config} has a different token_list from {pack.config}. "
            "Use the LM that was trained for this model."
        )
    lm_settings = parse_lm_settings(lm_config, pack.lm_config)
    check_weights_size(lm_settings, pack.lm_weights)
    lm = LanguageModel(lm_settings, len(tokenizer)).eval()
    load_espnet_state_dict(lm, _load_tensors(pack.lm_weights), pack.lm_weights)
    return replace(bundle, settings=bundle.settings.model_copy(update={"lm": lm_settings}), lm=lm)


def write_pack(bundle: Bundle, directory: Path) -> None:
    """Write `bundle` to `directory` in the layout that ESPnet's `unpack` reads."""
    bundle.settings.model.require_ctc("An ESPnet pack")
    model, token_list = bundle.model, get_token_list(bundle.tokenizer)
    if duplicates := [token for token, count in Counter(token_list).items() if count > 1]:
        raise UserError(
            f"ESPnet reserves {duplicates[0]}, which is a token of this model. Export it as ONNX."
        )
    config = build_espnet_config(model.settings)
    config |= {"token_type": "bpe", "bpemodel": PACK_PATHS["pieces"], "token_list": token_list}
    paths = {name: directory / path for name, path in PACK_PATHS.items()}
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    if model.settings.normalize == "global":
        config["normalize_conf"]["stats_file"] = PACK_PATHS["statistics"]
        mean, std = (model.normalize.get_buffer(name).double().numpy() for name in ("mean", "std"))
        np.savez(paths["statistics"], count=1, sum=mean, sum_square=std**2 + mean**2)
    torch.save(to_espnet_state_dict(model), paths["weights"])
    paths["pieces"].write_bytes(bundle.tokenizer.model)
    _write_yaml(config, paths["config"])
    meta = {
        "files": {"asr_model_file": PACK_PATHS["weights"]},
        "yaml_files": {"asr_train_config": PACK_PATHS["config"]},
    }
    if bundle.lm:
        (directory / LM_WEIGHTS_PATH).parent.mkdir()
        torch.save(to_espnet_state_dict(bundle.lm), directory / LM_WEIGHTS_PATH)
        lm_config = build_espnet_lm_config(bundle.lm.settings) | {"token_list": token_list}
        _write_yaml(lm_config, directory / LM_CONFIG_PATH)
        meta["files"]["lm_file"] = LM_WEIGHTS_PATH
        meta["yaml_files"]["lm_train_config"] = LM_CONFIG_PATH
    if bundle.ngram:
        log.warning("An ESPnet pack cannot hold an n-gram model, so the bundle's is omitted.")
    _write_yaml(meta, directory / "meta.yaml")


def get_token_list(tokenizer: Tokenizer) -> list[str]:
    """Return the `token_list` of an ESPnet ASR config, in which each token's index is its id."""
    vocabulary = tokenizer.get_vocabulary()
    # ESPnet rejects a duplicate token, and `<unk>` may be a tag of the training text.
    unknown_token = UNKNOWN_PIECE if UNKNOWN_TOKEN in vocabulary else UNKNOWN_TOKEN
    return [BLANK_TOKEN, unknown_token, *vocabulary, *ASR_FINAL_TOKENS]


def _reset_unused_statistics(model: AsrModel, options: dict[str, Any]) -> None:
    """ESPnet stores the mean and the standard deviation even if `options` tell it not to apply them."""
    if not options.get("norm_means", True):
        model.normalize.get_buffer("mean").zero_()
    if not options.get("norm_vars", True):
        model.normalize.get_buffer("std").fill_(1.0)


def _read_tokenizer(config: dict[str, Any], pack: EspnetPack) -> Tokenizer:
    token_list = config.get("token_list")
    final_tokens = OWSM_FINAL_TOKENS if is_owsm(config) else ASR_FINAL_TOKENS
    start, end = len(INITIAL_TOKENS), -len(final_tokens)
    if not (
        isinstance(token_list, list)
        and tuple(token_list[:start]) in (INITIAL_TOKENS, (BLANK_TOKEN, UNKNOWN_PIECE))
        and tuple(token_list[end:]) == final_tokens
    ):
        raise UserError(
            f"{pack.config}: token_list must start with <blank> and <unk>, "
            f"and end with {', '.join(final_tokens)}."
        )
    tokenizer = _create_tokenizer(config, pack, [str(token) for token in token_list[start:end]])
    return tokenizer.with_symbols(final_tokens[:-1]) if is_owsm(config) else tokenizer


def _create_tokenizer(config: dict[str, Any], pack: EspnetPack, tokens: list[str]) -> Tokenizer:
    """`tokens` are those of `token_list` without the special ones."""
    try:
        if pack.sentencepiece_model:
            return Tokenizer.from_external_model(pack.sentencepiece_model.read_bytes(), tokens)
        if config.get("token_type") == "word":
            return Tokenizer.from_vocabulary([WORD_MARK + token for token in tokens], "word")
        characters = [WORD_MARK if token == SPACE_TOKEN else token for token in tokens]
        return Tokenizer.from_vocabulary(characters, "char")
    except ValueError as error:
        raise UserError(
            f"{pack.sentencepiece_model or pack.config} does not match the config's token_list: {error}."
        ) from None


def _load_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError(
            f"{path} is corrupt, or holds more than tensors. Loading it could run code, so voxmake does not."
        ) from None
    if not isinstance(content, dict) or not all(
        isinstance(value, torch.Tensor) for value in content.values()
    ):
        raise UserError(f"{path} is not a plain state dict. Name a file such as valid.acc.ave.pth.")
    return content


def _write_yaml(content: dict[str, Any], path: Path) -> None:
    path.write_text(yaml.safe_dump(content, allow_unicode=True, sort_keys=False), encoding="utf-8")
