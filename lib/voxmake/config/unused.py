"""Finds the settings that have no effect, because of the values of other settings.

Settings are named by dotted keys, such as `decode.beam`, and a section's key stands for every key in it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from voxmake.config.encoder_blocks import ENCODER_BLOCKS
from voxmake.config.model import UPSTREAM_BLOCK, EncoderSettings
from voxmake.utils.errors import UserError

CUSTOM_READER_NAMES = ("listed", "owsm")
# An unused setting is accepted with a value that describes what happens: zero, false, null or one of these.
NEUTRAL_VALUES = {
    "decode.beam": 1,
    "decode.ctc_weight": 1,
    "train.batch_multiple": 1,
    "train.buckets": 1,
    "train.ctc_weight": 1,
}

Predicate = Callable[[Any], bool]


class UnusedRule(NamedTuple):
    """`keys` have no effect if every predicate in `conditions` holds for the value of its key."""

    keys: tuple[str, ...]
    conditions: Mapping[str, Predicate]
    reason: str  # completes "... has no effect, because"


def _equals(expected: object) -> Predicate:
    return lambda value: value == expected


def _differs_from(*excluded: object) -> Predicate:
    return lambda value: value not in excluded


def _is_disabled(value: object) -> bool:
    return not value


def _lacks_attention(block: str) -> bool:
    return block in ENCODER_BLOCKS and not ENCODER_BLOCKS[block].has_attention


def _qualify(section: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names)


_FINETUNES_UPSTREAM = {"model.encoder.block": _equals(UPSTREAM_BLOCK)}
_ROUND_KEYS = ("pseudo_labels", "corpus.unlabeled_parts")
_UPSTREAM_ENCODER_NAMES = ("block", "dropout", "attention_dropout")

MODEL_RULES = (
    UnusedRule(
        _qualify("model.frontend", "n_fft", "window", "hop", "n_mels"),
        {"model.upstream": bool},
        "model.upstream replaces the log-mel features",
    ),
    UnusedRule(("model.upstream.fetched", "model.whisper"), {}, "it is read from the upstream's own files"),
    UnusedRule(
        (
            *_qualify("model.upstream", "features", "summed_layers"),
            *_qualify("model.encoder", *EncoderSettings.model_fields.keys() - _UPSTREAM_ENCODER_NAMES),
        ),
        _FINETUNES_UPSTREAM,
        "a fine-tuned upstream is the encoder, and defines its own architecture",
    ),
    *(
        UnusedRule(
            _qualify("model.encoder", *spec.unused_settings),
            {"model.encoder.block": _equals(name)},
            f"model.encoder.block is {name}, which has no such layer",
        )
        for name, spec in ENCODER_BLOCKS.items()
    ),
    UnusedRule(
        ("model.encoder.positions",),
        {"model.encoder.block": _lacks_attention, "model.encoder.positions": _differs_from("absolute")},
        "model.encoder.block has no attention, which alone reads relative positions",
    ),
    UnusedRule(("model.multitask.prompt.layer_drop",), {}, "the prompt encoder has no layer drop"),
)
TRAINING_RULES = (
    UnusedRule(
        (
            "adapt",
            "max_token_rate",
            "train",
            "average",
            "model.encoder",
            "model.decoder",
            "corpus.unlabeled",
            *_ROUND_KEYS,
        ),
        {"train": _is_disabled},
        "nothing is trained: `train` is null, or corpus.splits has no train split",
    ),
    UnusedRule(("model.decoder",), {"model.whisper": bool}, "model.encoder sets all of Whisper's dropout"),
    UnusedRule(
        ("train.ctc_weight", "train.label_smoothing"),
        {"model.whisper": bool},
        "Whisper is trained with plain cross-entropy",
    ),
    UnusedRule(
        ("model.decoder", "train.ctc_weight", "train.label_smoothing"),
        {"model.decoder": _is_disabled},
        "the model has no decoder",
    ),
    UnusedRule(
        ("train.intermediate_weight",),
        {"model.encoder.intermediate_ctc": _is_disabled},
        "model.encoder.intermediate_ctc is empty",
    ),
    UnusedRule(("train.intermediate_weight",), {"train.ctc_weight": _is_disabled}, "train.ctc_weight is 0"),
    UnusedRule(("train.max_restarts",), {"train.shard": bool}, "a sharded run cannot restart"),
    UnusedRule(("train.init",), {"model.from": bool}, "model.from supplies the initial weights"),
    UnusedRule(
        ("train.buckets", "train.batch_multiple"),
        {"model.multitask": bool},
        "a multitask model's windows have one length",
    ),
    UnusedRule(("train.cache_gb",), {"model.from": bool}, "fine-tuning model.from uses no cache"),
    UnusedRule(("train.cache_gb",), {"model.upstream": _is_disabled}, "the model has no upstream"),
    UnusedRule(("train.cache_gb",), _FINETUNES_UPSTREAM, "the upstream is not frozen"),
    UnusedRule(("train.compile",), _FINETUNES_UPSTREAM, "a fine-tuned upstream's layers are not compiled"),
    UnusedRule(
        _qualify("train.optimizer", "type", "muon_lr", "muon_iterations"),
        {**_FINETUNES_UPSTREAM, "train.optimizer.type": _equals("muon")},
        "a fine-tuned upstream is trained with adam or adamw, and never with Muon",
    ),
    *(
        UnusedRule(
            _qualify(section, "muon_lr", "muon_iterations"),
            {f"{section}.type": _differs_from("muon")},
            f"{section}.type is not muon",
        )
        for section in ("train.optimizer", "lm.train.optimizer")
    ),
    UnusedRule(("lm.words",), {"lm.ngram": _is_disabled}, "the recipe has no lm.ngram"),
    UnusedRule(("lm.train",), {"lm.transformer": _is_disabled}, "the recipe has no lm.transformer"),
)
AUGMENTATION_RULES = (
    UnusedRule(
        _qualify("train.augment", "leading_silence_s", "drop_prompt", "drop_language", "fill_window"),
        {"model.multitask": _is_disabled},
        "the model is not a multitask model",
    ),
    UnusedRule(
        ("train.augment.frequency_mask_bins",),
        {"train.augment.frequency_masks": _is_disabled},
        "train.augment.frequency_masks is 0",
    ),
    UnusedRule(
        _qualify("train.augment", "time_mask_share", "time_mask_frames"),
        {"train.augment.time_masks": _is_disabled},
        "train.augment.time_masks is 0",
    ),
    UnusedRule(
        ("train.augment.time_mask_share",),
        {"train.augment.time_mask_frames": bool},
        "train.augment.time_mask_frames is set, and takes precedence",
    ),
    UnusedRule(
        ("train.augment.mask_with",),
        {"train.augment.time_masks": _is_disabled, "train.augment.frequency_masks": _is_disabled},
        "train.augment.time_masks and frequency_masks are 0",
    ),
    UnusedRule(
        ("train.augment.mask_with",),
        {"model.normalize": _equals("none")},
        "model.normalize is none, so a mask is always zero",
    ),
)
DATA_RULES = (
    UnusedRule(_ROUND_KEYS, {"corpus.unlabeled": _is_disabled}, "corpus.unlabeled names no recordings"),
    UnusedRule(
        ("tokens.size",),
        {"tokens.type": _differs_from("unigram", "bpe")},
        "tokens.type is char or word, which keeps every token that occurs",
    ),
    UnusedRule(("max_token_rate",), {"tokens": bool}, "the recipe sets `tokens`"),
    UnusedRule(("max_token_rate",), {"adapt": _is_disabled}, "the recipe does not set `adapt`"),
    UnusedRule(
        ("group_validation",),
        {"mix": _is_disabled, "corpus.reader": _differs_from(*CUSTOM_READER_NAMES)},
        "corpus.reader is a built-in corpus, which defines its validation set",
    ),
    UnusedRule(
        ("group_validation",),
        {"mix": _is_disabled, "corpus.splits": lambda splits: "valid" in dict(splits)},
        "corpus.splits has a valid split",
    ),
)
_BEAM_SEARCH_KEYS = _qualify(
    "decode",
    *("beam", "ctc_weight", "lm_weight", "ngram_weight", "length_bonus"),
    *("word_bonus", "oov_penalty", "min_length_ratio", "max_length_ratio"),
)
DECODING_RULES = (
    UnusedRule(_BEAM_SEARCH_KEYS, {"model.whisper": bool}, "Whisper has only greedy search"),
    UnusedRule(
        _BEAM_SEARCH_KEYS,
        {"decode.search": _equals("greedy")},
        "the search is greedy. It needs prefix or joint search",
    ),
    UnusedRule(
        ("decode.ctc_weight",),
        {"decode.search": _differs_from("greedy", "joint")},
        "the search is prefix. It needs joint search",
    ),
    UnusedRule(
        ("decode.lm_weight",), {"has_transformer_lm": _is_disabled}, "the model has no Transformer LM"
    ),
    UnusedRule(("decode.ngram_weight",), {"has_ngram": _is_disabled}, "the model has no n-gram"),
    *(
        UnusedRule(
            _qualify("decode", "word_bonus", "oov_penalty"),
            {key: predicate},
            "only prefix search with a word n-gram, and with no Transformer LM or length ratio, uses it",
        )
        for key, predicate in (
            ("decode.search", _equals("joint")),
            ("has_ngram", _is_disabled),
            ("lm.ngram.unit", _equals("token")),
            ("has_transformer_lm", bool),
            ("decode.min_length_ratio", bool),
            ("decode.max_length_ratio", bool),
        )
    ),
    UnusedRule(
        ("decode.context_s",), {"model.multitask": _is_disabled}, "the model is not a multitask model"
    ),
    UnusedRule(
        ("decode.whole_s",),
        {"model.multitask": bool},
        "a multitask model reads fixed windows",
    ),
)
RULES = (*TRAINING_RULES, *MODEL_RULES, *AUGMENTATION_RULES, *DATA_RULES, *DECODING_RULES)


def flatten_settings(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Map the dotted key of each section and setting to its value. A list's first section is `key.0`."""
    values = {}
    for name, value in section.items():
        key = f"{prefix}{name}"
        values[key] = value
        if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            values |= flatten_settings(value, f"{key}.")
    return values


def list_given_keys(settings: Mapping[str, Any]) -> list[str]:
    """List the dotted keys that the nested `settings` set, except for those with a neutral value."""
    return [
        key
        for key, value in flatten_settings(settings).items()
        if not isinstance(value, dict) and (value != NEUTRAL_VALUES[key] if key in NEUTRAL_VALUES else value)
    ]


def is_in_sections(key: str, sections: Iterable[str]) -> bool:
    """Whether `key` is one of `sections`, or is nested in one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def find_unused_keys(keys: Iterable[str], values: Mapping[str, Any]) -> dict[str, str]:
    """Map each of `keys` that has no effect to the reason.

    `values` are the settings in force, by dotted key. A rule does not apply if it depends on a missing key,
    whose value is not known yet.
    """
    rules = [
        rule
        for rule in (*RULES, *_iter_corpus_rules(values))
        if all(key in values and holds(values[key]) for key, holds in rule.conditions.items())
    ]
    # Of several rules for one key, the first gives the reason.
    return {key: rule.reason for key in keys for rule in reversed(rules) if is_in_sections(key, rule.keys)}


def reject_unused_keys(reasons: Mapping[str, str], location: str) -> None:
    """Raise UserError if `find_unused_keys` has found any `reasons`. Each line starts with `location`."""
    if not reasons:
        return
    lines = [f"{location}: {key} has no effect, because {reason}." for key, reason in reasons.items()]
    hint = (
        f"Remove {'it' if len(reasons) == 1 else 'them'}. To keep the results that you already have with "
        f"these settings, add `allow_unused: [{', '.join(reasons)}]` to the recipe instead."
    )
    raise UserError("\n".join([*lines, hint]))


def _iter_corpus_rules(values: Mapping[str, Any]) -> Iterator[UnusedRule]:
    for section in ("corpus", *(f"mix.{index}" for index in range(len(values.get("mix", ()))))):
        is_builtin = {f"{section}.reader": _differs_from(*CUSTOM_READER_NAMES)}
        reason = f"{section}.reader is a built-in corpus, which reads no table or manifest of yours"
        yield UnusedRule(_qualify(section, "sheets"), is_builtin, reason)
        has_no_tables = is_builtin | {f"{section}.unlabeled": _is_disabled}
        yield UnusedRule(_qualify(section, "columns", "allow_commands"), has_no_tables, reason)
