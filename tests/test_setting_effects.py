"""In every context, each setting either changes what a recipe does, or is rejected by name.

A new setting needs a line in `PROBED_VALUES` or in `TESTED_ELSEWHERE`. If it does not apply in some context,
it also needs a rule in `voxmake.config.unused`.
"""

from contextlib import chdir
from functools import reduce
from pathlib import Path
from types import UnionType
from typing import get_args, get_origin

import pytest
from support.setting_probes import (
    EXPERIMENT,
    probe_lm_training,
    probe_plan,
    probe_search,
    probe_tokenizer,
    probe_training,
    resolve_training,
    write_probe_inputs,
)
from voxmake.config import loading
from voxmake.config.base import Settings
from voxmake.config.cluster import ClusterSettings
from voxmake.config.merge import merge_nested
from voxmake.config.recipe import Recipe
from voxmake.config.unused import find_unused_keys, flatten_settings, is_in_sections, reject_unused_keys
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("transformers")


def qualify(section, **values):
    return {f"{section}.{name}": value for name, value in values.items()}


DECODER_VALUES = {
    "blocks": 2,
    "heads": 1,
    "ffn_units": 12,
    "dropout": 0.3,
    "attention_dropout": 0.3,
    "layer_drop": 0.9,
}
OPTIMIZER_VALUES = {
    "type": ("muon", "adamw"),
    "lr": 0.05,
    "muon_lr": 0.1,
    "muon_iterations": 2,
    "weight_decay": 0.5,
    "schedule": ("inverse_sqrt", "linear_decay"),
    "warmup_steps": 9,
    "warmup_knees": [[1, 0.9]],
    "betas": [0.5, 0.6],
    "eps": 0.1,
    "clip_norm": 0.01,
}
# For each probe, a value for each key. Of a tuple, the first value that differs from the context's is used.
PROBED_VALUES = {
    probe_training: {
        **qualify("model.frontend", n_fft=1024, window=320, hop=120, n_mels=24),
        **qualify("model.upstream", name="other-upstream", layers=1, summed_layers=1, features=20),
        "model.upstream.fetched": {
            "hub_id": None,
            "standardizes": True,
            "architecture": {"model_type": "hubert"},
        },
        "model.normalize": ("utterance_variance",),
        "model.normalize_over": ("speech", "all"),
        **qualify(
            "model.encoder", block=("gated_conv", "conformer"), blocks=4, width=12, heads=1, ffn_units=12
        ),
        **qualify("model.encoder", cgmlp_units=12, cgmlp_kernel=5, merge_kernel=5, conv_kernel=5),
        **qualify(
            "model.encoder", positions=("absolute", "latest"), subsampling=8, subsampling_channels=[3, 3]
        ),
        **qualify("model.encoder", dropout=0.3, attention_dropout=0.3, layer_drop=0.9),
        **qualify("model.encoder", intermediate_ctc=([1], [1, 2]), self_conditioning=True),
        **qualify("model.decoder", **DECODER_VALUES),
        **qualify("model.multitask", window_s=3, prompted_blocks=[1], transcript_blocks=[1]),
        **qualify("model.multitask.prompt", **DECODER_VALUES, width=12),
        **qualify(
            "train",
            epochs=(1, 2),
            epoch_steps=1,
            max_steps=1,
            batch_s=0.9,
            buckets=3,
            batch_multiple=3,
            pass_s=0.5,
            seed=1,
        ),
        **qualify("train", ctc_weight=0.6, intermediate_weight=0.2, label_smoothing=0.3, init="xavier"),
        **qualify("train", freeze=["ctc"], compile=True, activation_checkpointing=True),
        **qualify("train", top_layers=1),
        **qualify("train.lora", rank=3, alpha=5),
        **qualify("train.optimizer", **OPTIMIZER_VALUES),
        **qualify("train.augment", speeds=[0.9], noise=1, reverberation=1, time_warp=3, time_stretch=0.3),
        **qualify(
            "train.augment", frequency_warp=0.3, contrast=0.4, blend=0.4, gain=2, tilt=2, mask_with="zero"
        ),
        **qualify("train.augment", gaps=1, non_speech=1),
        **qualify("train.augment", frequency_masks=5, frequency_mask_bins=15),
        **qualify("train.augment", time_masks=5, time_mask_share=0.5, time_mask_frames=20),
        **qualify("train.augment", leading_silence_s=0.01, drop_prompt=1, drop_language=1, fill_window=1),
    },
    probe_lm_training: {
        **qualify("lm.transformer", **DECODER_VALUES, width=12, embedding=6),
        **qualify("lm.train", epochs=1, batch_tokens=9, seed=1),
        **qualify("lm.train.optimizer", **OPTIMIZER_VALUES),
    },
    probe_search: {
        **qualify("decode", search=("prefix", "joint"), beam=2, ctc_weight=0.9, lm_weight=2, ngram_weight=2),
        **qualify(
            "decode", length_bonus=3, word_bonus=3, oov_penalty=9, min_length_ratio=1, max_length_ratio=-1
        ),
    },
    probe_tokenizer: qualify("tokens", type=("word",), size=16),
    probe_plan: {
        **qualify("corpus", name="other", reader=("owsm",), splits={"test": "other.csv", "more": "test.csv"}),
        **qualify("corpus", columns={"text": "speaker"}, allow_commands=True, test_sets=["test"]),
        **qualify("corpus", train_parts=2, test_parts=2, unlabeled=["test-0.wav"], unlabeled_parts=2),
        **qualify("pseudo_labels", rounds=1, keep=0.5, min_transcribed=0.5),
        **qualify("corpus.synthesis", train=9, valid=9, test=9, seed=9),
        "mix": [{"name": "other", "reader": "listed", "languages": ["en"], "splits": {"train": "other.csv"}}],
        "group_validation": True,
        "max_token_rate": 5,
        "tasks.window_s": 1,
        **qualify("durations", min_s=0.5, max_s=1.5),
        **qualify("text", lowercase=True, strip_punctuation=True),
        **qualify("phonemes", espeak="de", dictionary="other.txt", function="g2p.py:convert"),
        "tokens.sentences": 9,
        "model.frontend.sample_rate": 8000,
        "model.from": "bundle",
        **qualify("train", weights={"own": 2}, cache_gb=1, gpus=2, nodes=2),
        **qualify("average", best=1, criterion="loss"),
        **qualify("lm", text=["text.txt"], words=["text.txt"]),
        **qualify("lm.ngram", order=2, unit="word", arpa="text.txt"),
        **qualify("lm.train", average=2, gpus=2),
        "decode.tune": True,
        **qualify("cluster", account="a", qos="q", cpu_partition="c", gpu_partition="g", gpu_type="t"),
        **qualify("cluster", cpus_per_gpu=1, max_minutes=1, cpu_only=True),
    },
}
# These need a whole run, a GPU or a long recording, and apply in every context unless a rule rejects them.
TESTED_ELSEWHERE = {
    "model.language": "test_model_language_overrides_the_language_of_the_corpus",
    "model.whisper": "test_an_unsupported_model_is_rejected_with_the_reason",
    "languages": "test_a_dry_run_shows_all_languages_with_no_data_and_no_torch",
    "adapt": "test_the_model_grows_with_both_the_corpus_and_the_budget",
    "corpus.sheets": "test_settings_select_the_columns_and_the_sheet",
    "train.minutes": "test_replicates_take_equal_steps_and_settings",
    "train.max_restarts": "test_a_collapsed_run_restarts_and_learns",
    "train.patience": "test_early_stopping_follows_the_patience_setting",
    "train.criterion": "test_the_best_epochs_of_every_stored_checkpoint_are_retained",
    "train.other_criteria": "test_snakemake_trains_scores_and_exports_and_a_new_language_can_be_added",
    "train.keep_best": "test_only_the_best_epochs_are_kept",
    "train.mixed_precision": "test_mixed_precision_learns_without_host_synchronization",
    "train.save_every_s": "test_a_corrupt_checkpoint_falls_back_to_the_previous_one",
    "train.profile": "test_train_profile_writes_a_trace_of_a_few_steps",
    "train.shard": "test_each_rank_holds_its_fraction_of_the_parameters_and_moments",
    "decode.whole_s": "test_every_recording_comes_out_once_and_in_order",
    "decode.vad": "test_vad_decides_whether_noise_is_transcribed",
    "decode.context_s": "test_windows_give_the_best_path_of_the_whole_recording",
    "decode.batch_s": "test_batched_search_gives_the_reference_tokens",
}

DECODER = {"blocks": 1, "heads": 2, "ffn_units": 8}
ENCODER = {
    "blocks": 2,
    "width": 8,
    "heads": 2,
    "ffn_units": 8,
    "cgmlp_units": 8,
    "subsampling_channels": [2, 2],
    "cgmlp_kernel": 3,
    "merge_kernel": 3,
    "conv_kernel": 3,
}
OPTIMIZER = {"warmup_steps": 2, "weight_decay": 0.1}
MASKS = {"frequency_masks": 2, "frequency_mask_bins": 5, "time_masks": 2, "time_mask_share": 0.2}
CTC = {
    "languages": ["urdu"],
    "corpus": {
        "name": "own",
        "reader": "listed",
        "splits": {name: f"{name}.csv" for name in ("train", "valid", "test")} | {"second": "valid.csv"},
    },
    "tokens": {"type": "unigram", "size": 20},
    "model": {"frontend": {"n_mels": 16}, "normalize": "utterance", "encoder": ENCODER, "decoder": None},
    "train": {"epochs": 3, "batch_s": 2.5, "optimizer": OPTIMIZER, "augment": MASKS},
    "decode": {"search": "greedy"},
}
JOINT = {"model": {"decoder": DECODER}, "decode": {"search": "joint", "beam": 9, "length_bonus": -2}}
PREFIX = {"decode": {"search": "prefix", "beam": 4}}
TRANSFORMER = {
    "transformer": DECODER | {"width": 8, "embedding": 4},
    "train": {"epochs": 3, "batch_tokens": 20, "optimizer": OPTIMIZER},
}
MULTITASK = {"window_s": 2, "prompt": DECODER | {"width": 8}, "prompted_blocks": [2]}
UPSTREAM = {"upstream": {"name": "upstream", "features": 16}, "normalize": "none"}
ADAMW = {"train": {"optimizer": {"type": "adamw"}}}
EVERYTHING = ("",)
TRAINING = ("model", "train")
# Each context's changes to `CTC`, and the prefixes of the keys that it can affect.
CONTEXTS = {
    "ctc": ({}, EVERYTHING),
    "joint": (
        JOINT,
        ("model.decoder", "train.ctc_weight", "train.label_smoothing", "train.optimizer", "decode"),
    ),
    "multitask": (
        {
            "tasks": {"window_s": 2},
            "model": {"multitask": MULTITASK, "encoder": {"blocks": 3, "intermediate_ctc": [1]}},
            "train": {"batch_s": 6},
        },
        (*TRAINING, "tasks", "decode"),
    ),
    "frozen upstream": ({"model": UPSTREAM}, TRAINING),
    "fine-tuned upstream": (ADAMW | {"model": UPSTREAM | {"encoder": {"block": "upstream"}}}, TRAINING),
    "model.from": ({"model": {"from": "ctc-model"}}, TRAINING),
    "lora": ({"model": {"from": "ctc-model"}, "train": {"lora": {"rank": 2}}}, ("train.lora",)),
    "model.from wav2vec2": (
        ADAMW | {"model": {"from": "wav2vec2-model"}},
        ("model.encoder", "model.decoder", "train.optimizer", "train.compile", "train.activation"),
    ),
    "model.from without training": (
        {"model": {"from": "ctc-model"}, "corpus": {"splits": {"train": None}}},
        ("model.encoder.dropout", "train", "average"),
    ),
    "chosen tokens": ({"adapt": True, "tokens": None, "train": {"minutes": 1}}, ("max_token_rate",)),
    "separable_conv": ({"model": {"encoder": {"block": "separable_conv"}}}, ("model.encoder",)),
    "quick": ({"adapt": True, "train": {"minutes": 1}}, TRAINING),
    "built-in corpus": (
        {"corpus": {"reader": "kathbath", "splits": [], "synthesis": {}}},
        ("corpus.c", "corpus.a", "corpus.s", "corpus.t", "group_validation"),
    ),
    "no valid split": ({"corpus": {"splits": {"valid": None}}}, ("group_validation",)),
    "unlabelled audio": ({"corpus": {"unlabeled": "other.csv"}}, ("corpus.unlabeled", "pseudo_labels")),
    "conformer": ({"model": {"encoder": {"block": "conformer"}}}, ("model.encoder",)),
    "gated_conv": ({"model": {"encoder": {"block": "gated_conv"}}}, ("model.encoder",)),
    "adamw": (ADAMW, ("train.optimizer",)),
    "muon": ({"train": {"optimizer": {"type": "muon"}}}, ("train.optimizer",)),
    "linear_decay": ({"train": {"optimizer": {"schedule": "linear_decay"}}}, ("train.optimizer",)),
    "no masks": ({"train": {"augment": {"frequency_masks": 0, "time_masks": 0}}}, ("train.augment",)),
    "masks of fixed width": ({"train": {"augment": {"time_mask_frames": 5}}}, ("train.augment.time_mask",)),
    "char tokens": ({"tokens": {"type": "char"}}, ("tokens",)),
    "espeak": ({"phonemes": {"espeak": "en-us"}}, ("phonemes.espeak",)),
    "dictionary": ({"phonemes": {"dictionary": "dictionary.txt"}}, ("phonemes",)),
    "function": ({"phonemes": {"function": "os.path:basename"}}, ("phonemes.function",)),
    "prefix search": (PREFIX, ("decode",)),
    "n-gram": (PREFIX | {"lm": {"ngram": {}}}, ("decode", "lm")),
    "word n-gram": (
        {"lm": {"ngram": {"unit": "word"}}, "decode": {"search": "prefix", "word_bonus": 20}},
        ("decode.word_bonus", "decode.oov_penalty", "lm.words"),
    ),
    "Transformer LM": (JOINT | {"lm": TRANSFORMER}, ("decode", "lm")),
    "Transformer LM with muon": (
        JOINT | {"lm": merge_nested(TRANSFORMER, {"train": {"optimizer": {"type": "muon"}}})},
        ("lm.train.optimizer",),
    ),
}


def iter_leaf_keys(settings_class, prefix=""):
    for name, field in settings_class.model_fields.items():
        key = prefix + (field.alias or name)
        members = (
            get_args(field.annotation) if get_origin(field.annotation) is UnionType else [field.annotation]
        )
        sections = [
            member
            for member in members
            if not get_origin(member) and isinstance(member, type) and issubclass(member, Settings)
        ]
        if not sections or key in ("model.upstream.fetched", "model.whisper"):
            yield key.replace("model.source", "model.from")
            continue
        for section in sections:
            yield from iter_leaf_keys(section, f"{key}.")


@pytest.fixture(scope="module")
def probe_directory(tmp_path_factory):
    """Without voxmake's own recipes, a configuration loads in a millisecond."""
    directory = tmp_path_factory.mktemp("probes")
    (directory / "config.yaml").touch()
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "CONFIG_DIRECTORY", directory)
        write_probe_inputs()
        yield


def load_config(context, key=None, value=None, allow_unused=()):
    """Load a recipe that inherits `context` and sets `key`. Raises what Snakemake or training would."""
    changes = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value) if key else {}
    recipes = {
        "ctc": CTC | {"allow_unused": list(Recipe.model_fields)},
        "context": context | {"extends": "ctc", "allow_unused": list(Recipe.model_fields)},
        "changed": {"extends": "context", "allow_unused": allow_unused},
    }
    cluster = changes.pop("cluster", {})
    recipes["changed"] |= changes
    config = Planner(loading.Config({"recipes": recipes, "cluster": cluster})).config
    recipe = config.get_recipe(*EXPERIMENT)
    if recipe.train and (unchecked_keys := recipe.list_unchecked_keys(*TRAINING)):
        reject_unused_keys(find_unused_keys(unchecked_keys, get_resolved_values(config)), "The recipe")
    return config


def get_resolved_values(config):
    task, train = resolve_training(config)
    return flatten_settings(
        {"model": task.model.model_dump(mode="json"), "train": train.model_dump(mode="json")}
    )


def iter_cases(context_name):
    """Yield each probe, key and value. A key of a disabled section is skipped, as it would enable that."""
    context, prefixes = CONTEXTS[context_name]
    config = load_config(context)
    current = flatten_settings(config.get_recipe(*EXPERIMENT).model_dump(mode="json"))
    if current["adapt"]:
        current |= get_resolved_values(config)
    disabled_sections = [key for key, value in current.items() if value is None and key != "train"]
    for probe, values in PROBED_VALUES.items():
        for key, value in values.items():
            if key.startswith(prefixes) and not is_in_sections(key.rpartition(".")[0], disabled_sections):
                choices = value if isinstance(value, tuple) else (value,)
                yield probe, key, next(choice for choice in choices if choice != current.get(key))


def test_every_setting_is_probed_in_some_context_or_has_its_own_test(probe_directory):
    probed_keys = {key for context_name in CONTEXTS for _, key, _ in iter_cases(context_name)}
    assert probed_keys | TESTED_ELSEWHERE.keys() == {
        *iter_leaf_keys(Recipe),
        *iter_leaf_keys(ClusterSettings, "cluster."),
    }
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert [name for name in TESTED_ELSEWHERE.values() if f"def {name}(" not in sources] == []


@pytest.mark.parametrize("context_name", CONTEXTS)
def test_each_setting_changes_the_behaviour_or_is_rejected_by_name(probe_directory, context_name):
    context, baselines, failures = CONTEXTS[context_name][0], {}, []

    def has_effect(probe, config):
        if probe not in baselines:
            baselines[probe] = probe(load_config(context))
        return probe(config) != baselines[probe]

    for probe, key, value in iter_cases(context_name):
        try:
            config = load_config(context, key, value)
        except UserError as error:
            message = str(error)
            # model.from rejects a whole section of the architecture.
            if key.rpartition(".")[2] not in message and f"key '{key.split('.')[1]}'" not in message:
                failures.append(f"{key} is not named by: {message}")
            # The plan's hashes include an unused setting, and a recipe that does not train has no steps.
            can_verify = (
                "allow_unused" in message and probe is not probe_plan and "nothing is trained" not in message
            )
            if can_verify and has_effect(probe, load_config(context, key, value, [key])):
                failures.append(f"{key} is rejected, but has an effect")
        else:
            if not has_effect(probe, config):
                failures.append(f"{key} is accepted, but has no effect")
    assert not failures, "\n".join(failures)
