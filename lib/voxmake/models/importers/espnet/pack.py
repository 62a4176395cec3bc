"""Locates the files of an ESPnet model, without importing torch."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from voxmake.config.yaml_file import read_yaml
from voxmake.utils.errors import UserError

META_FILE = "meta.yaml"
CONFIG_PATTERNS = ("config.yaml", "*/config.yaml", "exp*/*/config.yaml", "*/exp*/*/config.yaml")
# In order of preference, starting with the files that ESPnet's recipes decode with.
WEIGHTS_PATTERNS = (
    "valid.acc.ave.pth",
    "valid.cer_ctc.ave.pth",
    "valid.*.ave.pth",
    "valid.acc.ave*.pth",
    "*.ave*.pth",
    "valid.*.best.pth",
    "*.pth",
)
# A config is at most this deep in its recipe's directory, to which its paths are relative.
MAX_CONFIG_DEPTH = 4
# espnet_model_zoo 0.1.7 replaces each string of a config that names a file of the pack, even a token such as
# `exp`, with that file's path in its cache directory.
REWRITTEN_TOKEN_PATTERN = re.compile(
    r"(?:/|[A-Za-z]:\\).+[/\\](?P<name>[\w.]+)|.+[/\\].+[/\\](?P<directory>exp|data)"
)


class EspnetPack(NamedTuple):
    """The paths of an ESPnet model's files."""

    config: Path
    weights: Path
    sentencepiece_model: Path | None  # None unless `token_type` is bpe
    lm_config: Path | None = None
    lm_weights: Path | None = None

    @classmethod
    def from_files(cls, config: Path, weights: Path) -> "EspnetPack":
        """Complete the pack with the SentencePiece model that `config` names."""
        return cls(config, weights, _find_sentencepiece_model(config, read_yaml(config)))


def read_config(path: Path) -> dict[str, Any]:
    """Read a training config, and restore the tokens that a model zoo has rewritten as paths."""
    config = read_yaml(path)
    if replacements := find_rewritten_tokens(config):
        config["token_list"] = [replacements.get(str(token), token) for token in config["token_list"]]
    return config


def find_rewritten_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Map each path in the config's `token_list` to the token that it has replaced."""
    token_list = config.get("token_list")
    tokens = set(map(str, token_list)) if isinstance(token_list, list) else set()
    matches = filter(None, map(REWRITTEN_TOKEN_PATTERN.fullmatch, tokens))
    names = {match[0]: match["name"] or match["directory"] for match in matches}
    return {path: name for path, name in names.items() if name not in tokens}


def find_pack(path: Path) -> EspnetPack:
    """`path` is a model's directory, with or without meta.yaml, or a weights file beside config.yaml."""
    yaml_path = _find_meta_or_config(path)
    if yaml_path.name == META_FILE:
        config, weights, *lm_paths = _read_meta(yaml_path, needs_weights=True)
        return EspnetPack(config, weights, _find_sentencepiece_model(config, read_yaml(config)), *lm_paths)
    if path.is_file() and path != yaml_path:
        return EspnetPack.from_files(yaml_path, path)
    for pattern in WEIGHTS_PATTERNS:
        # checkpoint.pth also holds the optimizer, and a symlink's target may not have been packed.
        candidates = [
            file for file in yaml_path.parent.glob(pattern) if file.is_file() and file.stem != "checkpoint"
        ]
        if candidates:
            directory = path.parent if path.is_file() else path
            return EspnetPack.from_files(
                yaml_path, _get_single_path(candidates, directory, "sets of weights")
            )
    raise UserError(f"{yaml_path.parent} holds no weights (*.pth). Copy them there.")


def find_configs(path: Path) -> list[Path]:
    """Return the configs of `find_pack(path)`, the recognizer's first. The weights need not exist."""
    yaml_path = _find_meta_or_config(path)
    return _read_meta(yaml_path, needs_weights=False)[::2] if yaml_path.name == META_FILE else [yaml_path]


def _find_meta_or_config(path: Path) -> Path:
    if path.name == "config.yaml":
        path = path.parent
    if path.is_file():
        config = path.with_name("config.yaml")
        if not config.exists():
            raise UserError(
                f"{path} is not a model. Name a bundle, an ESPnet directory or zip file, or a Hub id."
            )
        return config
    if (path / META_FILE).exists():
        return path / META_FILE
    configs = [
        config
        for pattern in CONFIG_PATTERNS
        for config in path.glob(pattern)
        if "encoder" in read_yaml(config)
    ]
    meta_paths = list(path.glob(f"*/{META_FILE}"))
    if meta_paths:
        unpacked_configs = [
            config for config in configs if not any(config.is_relative_to(meta.parent) for meta in meta_paths)
        ]
        return _get_single_path(meta_paths + unpacked_configs, path, "models")
    if not configs:
        raise UserError(
            f"{path} holds no model: neither voxmake's settings.json, ESPnet's config.yaml "
            "nor the config.json of transformers."
        )
    return _get_single_path(configs, path, "models")


def _read_meta(meta_path: Path, needs_weights: bool) -> list[Path]:
    """Return the paths of the recognizer's config and weights, and then those of its LM if it has one."""
    content, directory = read_yaml(meta_path), meta_path.parent
    file_names = dict(content.get("files") or {}) | dict(content.get("yaml_files") or {})
    task = "s2t" if "s2t_train_config" in file_names else "asr"
    weights_key = f"{task}_model_file"
    required_keys = [f"{task}_train_config", weights_key]
    if "lm_file" in file_names:
        required_keys += ["lm_train_config", "lm_file"]

    if unsupported_keys := sorted(file_names.keys() - set(required_keys)):
        message = f"{meta_path} lists {', '.join(unsupported_keys)}, which voxmake does not implement."
        if weights_key in file_names:
            message += (
                f" To load only the speech recognition model, name {directory / file_names[weights_key]}."
            )
        raise UserError(message)
    for key in required_keys:
        name = PurePosixPath(str(file_names.get(key)))
        is_missing = (needs_weights or key.endswith("_config")) and not (directory / name).is_file()
        if name.is_absolute() or ".." in name.parts or is_missing:
            raise UserError(f"{meta_path}: {key} is {name}, which is not a file of this model. Correct it.")
    return [directory / file_names[key] for key in required_keys]


def _find_sentencepiece_model(config_path: Path, config: dict[str, Any]) -> Path | None:
    """`bpemodel` is a path on the training machine, so its suffixes are first tried near `config_path`."""
    if config.get("token_type") != "bpe":
        return None
    original_path = PurePosixPath(str(config.get("bpemodel")))
    parts = [part for part in original_path.parts if part not in ("/", "..")]
    candidates = [
        directory.joinpath(*parts[start:])
        for start in range(len(parts))
        for directory in config_path.absolute().parents[:MAX_CONFIG_DEPTH]
    ]
    for candidate in (*candidates, Path(original_path)):
        if candidate.is_file():
            return candidate
    raise UserError(
        f"{config_path} names the tokenizer {original_path}, which is missing. Copy it beside the config."
    )


def _get_single_path(paths: Iterable[Path], directory: Path, plural_noun: str) -> Path:
    """Return the one file that all `paths` resolve to, or raise a UserError that lists them."""
    distinct_paths = sorted({path.resolve(): path for path in paths}.values())
    if len(distinct_paths) > 1:
        names = ", ".join(str(path.relative_to(directory)) for path in distinct_paths)
        raise UserError(f"{directory} holds several {plural_noun}: {names}. Name the .pth file to load.")
    return distinct_paths[0]
