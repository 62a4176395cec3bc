"""Reads the tokenizer files of a transformers CTC model, without importing torch."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from voxmake.models.importers.hub import CONFIG_FILE
from voxmake.models.importers.huggingface_config import read_json
from voxmake.text.languages import get_base_language
from voxmake.text.tags import is_tag
from voxmake.utils.errors import UserError

VOCABULARY_FILE = "vocab.json"
SUBWORDS_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
NON_CTC_CLASS_PATTERN = re.compile(r"For(PreTraining|XVector|RNNT|TDT|\w+Classification)$")
DEFAULT_VOCAB_SIZE = 32
DEFAULT_SPECIAL_TOKENS = {"pad_token": "<pad>", "unk_token": "<unk>", "word_delimiter_token": "|"}
# fairseq's dictionaries start with this token, and its CTC criterion uses it as the blank.
FAIRSEQ_BLANK = "<s>"


class CtcVocabulary(NamedTuple):
    """The outputs of a CTC model, as its tokenizer's files describe them."""

    ids: dict[str, int]
    size: int  # of the output layer
    blank_candidates: list[str]  # several if only the weights can tell which is the blank
    unknown_token: str
    word_delimiter: str
    lowercases: bool
    has_conflicts: bool  # whether the files contradict each other about a token's id or role
    token_type: Literal["char", "bpe", "unigram"] = "char"
    scores: dict[str, float] | None = None  # of subwords, as SentencePiece defines them


def list_adapter_languages(directory: Path) -> list[str]:
    """Return the languages of a model that, like MMS, has a vocabulary and an adapter for each."""
    vocabularies = read_json(directory / VOCABULARY_FILE)
    return list(vocabularies) if all(isinstance(value, dict) for value in vocabularies.values()) else []


def select_adapter_language(directory: Path, hub_id: str | None, language: str | None) -> str | None:
    """Return the model's own code for `language`, such as `hin` for `hi`, or None if it has no adapters."""
    codes, location = list_adapter_languages(directory), hub_id or str(directory)
    if not codes:
        return None
    hint = "Name one with --lang, with `lang` in voxmake.load, or with model.language in a recipe."
    if not language:
        if len(codes) > 1:
            raise UserError(f"{location} has adapters for {len(codes)} languages. {hint}")
        return codes[0]
    if language in codes:
        return language
    base_language = get_base_language(language)
    matches = [code for code in codes if base_language and get_base_language(code) == base_language]
    if len(matches) > 1:
        raise UserError(f"{location} has several adapters for {language}: {', '.join(matches)}. {hint}")
    if not matches:
        raise UserError(
            f"{location} has no adapter for {language}. {VOCABULARY_FILE} lists its languages. {hint}"
        )
    return matches[0]


def read_ctc_vocabulary(
    directory: Path, hub_id: str | None, adapter_language: str | None = None
) -> CtcVocabulary:
    """Raises UserError unless `directory` describes a CTC model of characters or subwords."""
    location = hub_id or str(directory)
    config, options = read_json(directory / CONFIG_FILE), read_json(directory / TOKENIZER_CONFIG_FILE)
    is_other_class = any(
        NON_CTC_CLASS_PATTERN.search(str(name)) for name in config.get("architectures") or ()
    )
    has_characters = (directory / VOCABULARY_FILE).is_file()
    if is_other_class or not (has_characters or (directory / SUBWORDS_FILE).is_file()):
        missing_part = "CTC head" if is_other_class else f"{VOCABULARY_FILE} or {SUBWORDS_FILE}"
        raise UserError(
            f"{location} has no {missing_part}, so it cannot transcribe. "
            "To train on top of it, name it as model.upstream.name."
        )
    if "Phoneme" in str(options.get("tokenizer_class")):
        raise UserError(f"{location} has a {options['tokenizer_class']}, which voxmake does not implement.")
    size = config.get("vocab_size") or DEFAULT_VOCAB_SIZE
    if not has_characters:
        return _read_subwords(directory, options, size, location)
    if adapter_language:  # The adapter has an output layer of its own.
        ids, has_id_conflict = read_json(directory / VOCABULARY_FILE)[adapter_language], False
        _check_ids(ids, location)
    else:
        ids, has_id_conflict = _read_ids(directory, options, size, location)

    special_tokens = _read_special_tokens(options, DEFAULT_SPECIAL_TOKENS)
    configured_tokens = special_tokens
    if "added_tokens_decoder" not in options:  # transformers then gives this older file precedence.
        special_tokens = _read_special_tokens(
            read_json(directory / "special_tokens_map.json"), special_tokens
        )
    # transformers trains with the config's `pad_token_id` as the blank, and its default is 0.
    blank_candidates = _list_blank_candidates(ids, special_tokens["pad_token"], config.get("pad_token_id", 0))
    if not blank_candidates:
        raise UserError(
            f"{location}: {VOCABULARY_FILE} lacks the blank, {special_tokens['pad_token']}. "
            "Correct pad_token in the tokenizer."
        )
    has_role_conflict = special_tokens != configured_tokens or blank_candidates != [
        special_tokens["pad_token"]
    ]
    return CtcVocabulary(
        ids,
        size,
        blank_candidates,
        special_tokens["unk_token"],
        special_tokens["word_delimiter_token"],
        lowercases=bool(options.get("do_lower_case")),
        has_conflicts=has_id_conflict or has_role_conflict,
    )


def _read_ids(
    directory: Path, options: dict[str, Any], size: int, location: str
) -> tuple[dict[str, int], bool]:
    """Return the ids below `size`, and whether an added token is dropped, as vocab.json contradicts it."""
    ids, added_ids = read_json(directory / VOCABULARY_FILE), read_json(directory / "added_tokens.json")
    for token_id, added_token in options.get("added_tokens_decoder", {}).items():
        added_ids[added_token["content"]] = int(token_id)
    _check_ids(ids | added_ids, location)
    has_conflict, used_ids = False, set(ids.values())
    for token, token_id in added_ids.items():
        if token not in ids and token_id not in used_ids:
            ids[token] = token_id
        elif ids.get(token) != token_id:
            has_conflict = True
    # SentencePiece has no empty piece, and such a token adds nothing to a transcript.
    return {token: token_id for token, token_id in ids.items() if token and token_id < size}, has_conflict


def _check_ids(ids: dict[str, Any], location: str) -> None:
    if not all(isinstance(token_id, int) and token_id >= 0 for token_id in ids.values()):
        raise UserError(f"{location}: {VOCABULARY_FILE} does not map each token to an id. Copy it again.")


def _read_subwords(directory: Path, options: dict[str, Any], size: int, location: str) -> CtcVocabulary:
    """Read a tokenizer that has been converted from SentencePiece, as Parakeet's has."""
    content, special_tokens = (
        read_json(directory / SUBWORDS_FILE),
        _read_special_tokens(options, DEFAULT_SPECIAL_TOKENS),
    )
    try:
        model, decoder_type = content["model"], content["decoder"]["type"]
        if model["type"] not in ("BPE", "Unigram") or decoder_type != "Metaspace":
            raise UserError(
                f"{location} has a {model['type']} tokenizer with a {decoder_type} decoder, "
                "which voxmake does not implement."
            )
        is_bpe = model["type"] == "BPE"
        # The ids of BPE's pieces are in the order of their merges.
        scores = (
            {piece: -float(rank) for piece, rank in model["vocab"].items()}
            if is_bpe
            else dict(model["vocab"])
        )
        ids = dict(model["vocab"]) if is_bpe else {piece: token_id for token_id, piece in enumerate(scores)}
        ids |= {token["content"]: token["id"] for token in content["added_tokens"]}
        ids = {token: token_id for token, token_id in ids.items() if token and 0 <= token_id < size}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{directory / SUBWORDS_FILE} is corrupt. Copy it again.") from None
    blank = special_tokens["pad_token"]
    if blank not in ids:
        raise UserError(
            f"{location}: {SUBWORDS_FILE} lacks the blank, {blank}. Correct pad_token in the tokenizer."
        )
    return CtcVocabulary(
        ids,
        size,
        [blank],
        special_tokens["unk_token"],
        word_delimiter="",
        lowercases=False,
        has_conflicts=False,
        token_type="bpe" if is_bpe else "unigram",
        scores=scores,
    )


def _read_special_tokens(options: dict[str, Any], defaults: dict[str, str]) -> dict[str, str]:
    """A tokenizer's files store a special token as a string, or as a serialized `AddedToken`."""
    tokens = {key: options.get(key) or default for key, default in defaults.items()}
    return {key: token["content"] if isinstance(token, dict) else token for key, token in tokens.items()}


def _list_blank_candidates(ids: dict[str, int], pad_token: str, config_pad_id: object) -> list[str]:
    has_fairseq_order = ids.get(FAIRSEQ_BLANK) == 0
    if has_fairseq_order and config_pad_id == 0:
        return [FAIRSEQ_BLANK]
    candidates = [pad_token] if pad_token in ids else []
    candidates += [token for token, token_id in ids.items() if token_id == config_pad_id and is_tag(token)]
    # With such a vocabulary, a model from fairseq and one that transformers has trained have the same files.
    candidates += [FAIRSEQ_BLANK] if has_fairseq_order else []
    return list(dict.fromkeys(candidates))
