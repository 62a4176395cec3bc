"""The declaration of every stage.

Serialized names and baselines are append-only, as in `config/baselines.py`. To rename a parameter, state its
present name as the `HashKey`'s `serialized_name`. A new parameter gets the baseline that reproduces the
behaviour before it existed: `[]` for an input.
"""

from typing import Final

from voxmake.pipeline.planning.resource_estimates import (
    ResourceEstimate,
    estimate_averaging,
    estimate_decoding,
    estimate_manifest,
    estimate_table_job,
    estimate_table_memory_mb,
    estimate_training,
)
from voxmake.pipeline.planning.stage_spec import Arguments, CleanupPolicy, HashKey, StageSpec, make_hash_keys


def _list_phonemizer_programs(arguments: Arguments) -> list[str]:
    phonemes = arguments["phonemes"]
    return ["espeak-ng"] if phonemes and phonemes.espeak else []


_DATA_STAGES = (
    # Its output is named by its URL, and not by `Store.add`.
    StageSpec(name="download", version=1, arguments=make_hash_keys("url")),
    StageSpec(
        name="synthesize",
        version=1,
        arguments=make_hash_keys("reader", "synthesis"),
        estimate_resources=lambda job: ResourceEstimate(memory_mb=2000, minutes=30),
        list_programs=lambda arguments: ["ffmpeg", "espeak-ng"],
    ),
    StageSpec(
        name="index",
        version=1,
        arguments=make_hash_keys(archive_name=HashKey("label")),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=1500 + 20 * job.source_gb, minutes=15 + 3 * job.source_gb
        ),
        may_be_unneeded=True,
    ),
    StageSpec(
        name="convert",
        version=1,
        arguments=make_hash_keys(
            "reader",
            "language",
            "split",
            sample_rate=HashKey("rate"),
            shard_index=HashKey("part"),
            shard_count=HashKey("parts"),
            decoding_version=HashKey(baseline=1),
            manifest_options=HashKey("reading", baseline=None),
        ),
        inputs=make_hash_keys("index"),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=2000 + 20 * job.table_mb, minutes=15 + 10 * job.source_gb
        ),
        list_programs=lambda arguments: ["ffmpeg"],
        may_be_unneeded=True,
    ),
    StageSpec(
        name="shard",
        version=1,
        inputs=make_hash_keys(converted_audio=HashKey("converted")),
        estimate_resources=lambda job: ResourceEstimate(memory_mb=1500, minutes=15 + 5 * job.source_gb),
        unsized_inputs=("converted_audio",),
        source_input="converted_audio",
        has_temporary_input=True,
    ),
    StageSpec(
        name="manifest",
        version=1,
        arguments=make_hash_keys(
            "reader",
            "language",
            "split",
            "text",
            "durations",
            sample_rate=HashKey("rate"),
            manifest_options=HashKey("reading", baseline=None),
            cleaning_version=HashKey(baseline=1),
            has_tasks=HashKey(only_with="manifest_options"),
            train_partition=HashKey("share", only_with="manifest_options"),
            group_validation=HashKey(baseline=False),
        ),
        inputs=make_hash_keys("index", "shards"),
        estimate_resources=estimate_manifest,
    ),
    StageSpec(
        name="pool",
        version=1,
        arguments=make_hash_keys(
            "shard_counts", id_prefixes=HashKey("prefixes"), subset_metadata=HashKey("origins", baseline=[])
        ),
        inputs=make_hash_keys("manifests"),
        estimate_resources=estimate_table_job,
    ),
    StageSpec(
        name="phonemize",
        version=1,
        arguments=make_hash_keys("phonemes", "split", "is_test", has_tags=HashKey(baseline=False)),
        inputs=make_hash_keys("manifest"),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=2000 + 50 * job.table_mb, minutes=15 + job.table_mb
        ),
        list_programs=_list_phonemizer_programs,
    ),
    StageSpec(
        name="tasks",
        version=1,
        arguments=make_hash_keys("text", "split"),
        inputs=make_hash_keys("manifest"),
        estimate_resources=estimate_table_job,
    ),
)

_MODEL_STAGES = (
    StageSpec(
        name="pretrained",
        version=1,
        arguments=make_hash_keys(
            sample_rate=HashKey("rate"),
            expected_fingerprint=HashKey("planned"),
            language=HashKey(baseline=None),
            requires_language=HashKey(baseline=False),
            expects_whisper=HashKey(baseline=False),
        ),
        cleanup="on_request",
    ),
    StageSpec(name="upstream", version=1, arguments=make_hash_keys("layers")),
    # A tokenizer is tiny, and a run resumes only with the one that it started with.
    StageSpec(
        name="tokenizer",
        version=1,
        arguments=make_hash_keys("tokens", has_tags=HashKey(baseline=False)),
        inputs=make_hash_keys("manifest"),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=1500 + 100 * job.table_mb, minutes=15 + job.table_mb / 2
        ),
        cleanup="never",
    ),
    StageSpec(
        name="vocabulary",
        version=1,
        arguments=make_hash_keys(
            "adapt",
            sample_rate=HashKey("rate"),
            has_tags=HashKey(baseline=False),
            max_token_rate=HashKey(baseline=None),
        ),
        inputs=make_hash_keys("manifest", pretrained=HashKey("start")),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=1500 + 10 * job.table_mb, minutes=15 + job.table_mb / 10
        ),
        cleanup="never",
    ),
    StageSpec(
        name="labels",
        version=1,
        arguments=make_hash_keys(
            "framing",
            max_speed=HashKey("speed"),
            time_stretch=HashKey("stretch"),
            # The presence of the next two keys in the hash implies this one.
            is_multitask=HashKey(baseline=False, is_hashed=False),
            window_samples=HashKey("window", only_with="is_multitask"),
            min_speed=HashKey("slowest", only_with="is_multitask"),
            whisper_min_speed=HashKey(baseline=None),
        ),
        inputs=make_hash_keys(
            "tokenizer",
            pretrained=HashKey("start"),
            train_manifest=HashKey("train"),
            valid_manifest=HashKey("valid"),
        ),
        estimate_resources=estimate_table_job,
    ),
    StageSpec(
        name="statistics",
        version=1,
        arguments=make_hash_keys("frontend"),
        inputs=make_hash_keys("manifest", "shards"),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=1500 + estimate_table_memory_mb(job) / 3, minutes=15 + min(job.source_gb, 15)
        ),
    ),
    StageSpec(
        name="features",
        version=1,
        arguments=make_hash_keys("speeds", "cache_gb", summed_layers=HashKey(baseline=None)),
        inputs=make_hash_keys(
            "upstream",
            "train_shards",
            "valid_shards",
            train_manifest=HashKey("train"),
            valid_manifest=HashKey("valid"),
        ),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=6000 + 3 * job.table_mb, minutes=30 + 10 * job.source_gb
        ),
        uses_gpu=True,
        # The cache serves only a training that has not finished.
        cleanup="consumed",
    ),
    StageSpec(
        name="train",
        version=1,
        arguments=make_hash_keys(
            "model",
            "train",
            experiment_name=HashKey("name"),
            explicit_keys=HashKey("given", baseline=None),
            unchecked_keys=HashKey(is_hashed=False),
        ),
        inputs=make_hash_keys(
            "tokenizer",
            "labels",
            "statistics",
            "upstream",
            "train_shards",
            "valid_shards",
            pretrained=HashKey("start"),
            initial_model=HashKey(baseline=[]),
            # The cache of the upstream's layers changes the speed of training, and not its result.
            features=HashKey(is_hashed=False),
        ),
        estimate_resources=estimate_training,
        uses_gpu=True,
        get_train_settings=lambda arguments: arguments["train"],
        unsized_inputs=("features",),
    ),
    StageSpec(
        name="average",
        version=1,
        arguments=make_hash_keys(
            "model",
            "text",
            "criterion",
            "average",
            other_criteria=HashKey("others", baseline=[]),
            may_choose_frontend=HashKey(baseline=False),
        ),
        inputs=make_hash_keys(
            "tokenizer", "upstream", "manifest", train_output=HashKey("trained"), pretrained=HashKey("start")
        ),
        estimate_resources=estimate_averaging,
        cleanup="on_request",
    ),
    # The source of `lm_text` is the user's text, and that of `ngram` the user's ARPA file.
    StageSpec(
        name="lm_text",
        version=1,
        arguments=make_hash_keys("lm", "text", "phonemes", language=HashKey(baseline="")),
        inputs=make_hash_keys(
            "tokenizer",
            train_manifests=HashKey("train"),
            valid_manifest=HashKey("valid"),
            test_manifests=HashKey(baseline=[]),
        ),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=2000 + 30 * job.table_mb + 15_000 * job.source_gb, minutes=15 + 500 * job.source_gb
        ),
        list_programs=_list_phonemizer_programs,
    ),
    StageSpec(
        name="word_list",
        version=2,
        arguments=make_hash_keys("member", "text", "phonemes", "language", path=HashKey(is_hashed=False)),
        inputs=make_hash_keys("tokenizer", "index"),
        estimate_resources=lambda job: ResourceEstimate(memory_mb=3000, minutes=20),
        list_programs=_list_phonemizer_programs,
    ),
    StageSpec(
        name="ngram",
        version=1,
        arguments=make_hash_keys("ngram"),
        inputs=make_hash_keys("tokenizer", lm_text=HashKey("text"), word_lists=HashKey(baseline=[])),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=2000 + 150 * job.table_mb + 12_000 * job.source_gb,
            minutes=15 + job.table_mb / 5 + 20 * job.source_gb,
        ),
    ),
    StageSpec(
        name="train_lm",
        version=1,
        arguments=make_hash_keys("lm", "lm_train", experiment_name=HashKey("name")),
        inputs=make_hash_keys("tokenizer", lm_text=HashKey("text")),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=6000 + 30 * job.table_mb, minutes=60 + 60 * job.table_mb
        ),
        uses_gpu=True,
        get_train_settings=lambda arguments: arguments["lm_train"].to_train_settings(),
        cleanup="on_request",
    ),
    StageSpec(
        name="fuse",
        version=1,
        arguments=make_hash_keys("lm"),
        inputs=make_hash_keys("model", "transformer", "ngram"),
    ),
    StageSpec(
        name="tune",
        version=1,
        arguments=make_hash_keys("decode", "text", "language", search_version=HashKey(baseline=1)),
        inputs=make_hash_keys("model", "manifest", "shards"),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=5000 + 4 * job.table_mb, minutes=60 + job.table_mb / 2
        ),
        uses_gpu=True,
    ),
)

_EVALUATION_STAGES = (
    StageSpec(
        name="decode",
        version=3,
        arguments=make_hash_keys(
            "decode",
            shard_index=HashKey("part"),
            search_version=HashKey(baseline=1),
            unchecked_keys=HashKey(is_hashed=False),
        ),
        inputs=make_hash_keys("model", "manifest", "shards"),
        estimate_resources=estimate_decoding,
        uses_gpu=True,
    ),
    StageSpec(
        name="score",
        version=3,
        arguments=make_hash_keys(
            "test_set",
            "language",
            "text",
            "decode",
            is_synthetic=HashKey("synthetic"),
            word_list_names=HashKey(baseline=[]),
        ),
        inputs=make_hash_keys("model", "manifest", "lm_text", decode_outputs=HashKey("decoded")),
    ),
    StageSpec(
        name="summary",
        version=3,
        arguments=make_hash_keys(shards_by_split=HashKey("shards"), sample_rate=HashKey("rate")),
        inputs=make_hash_keys("manifests", "labels", unlabeled_manifests=HashKey(baseline=[])),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=estimate_table_memory_mb(job), minutes=15 + job.table_mb / 100
        ),
    ),
    StageSpec(
        name="check",
        version=2,
        arguments=make_hash_keys("test_set", "joins_segments"),
        inputs=make_hash_keys(
            "train_shards",
            "test_shards",
            train_manifests=HashKey("train"),
            valid_manifests=HashKey("valid"),
            test_manifest=HashKey("test"),
        ),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=estimate_table_memory_mb(job), minutes=15 + job.table_mb / 100
        ),
    ),
    StageSpec(
        name="suspects",
        version=1,
        inputs=make_hash_keys("model", "manifests", "shards"),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=4000 + 10 * job.table_mb, minutes=20 + 10 * job.source_gb
        ),
        uses_gpu=True,
    ),
)

_PSEUDO_LABEL_STAGES = (
    # Raise the version of `segment` when `segment_recording` cuts differently, and also that of the next
    # stage when fingerprints change. Its source is compressed audio, of which 1 GB can last 100 hours.
    StageSpec(
        name="segment",
        version=1,
        arguments=make_hash_keys(
            "shard_index",
            "shard_count",
            "sample_rate",
            "max_segment_s",
            "uses_vad",
            # The source's fingerprint covers the rows that these two give.
            paths=HashKey(is_hashed=False),
            manifest_options=HashKey(is_hashed=False),
        ),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=3000 + min(400 * job.source_gb, 8000), minutes=20 + 100 * job.source_gb
        ),
        list_programs=lambda arguments: ["ffmpeg"],
    ),
    StageSpec(
        name="acoustic_fingerprint",
        version=1,
        arguments=make_hash_keys("sample_rate"),
        inputs=make_hash_keys("shards"),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=1500 + 150 * job.source_gb, minutes=15 + 5 * job.source_gb
        ),
    ),
    StageSpec(
        name="screen",
        version=1,
        arguments=make_hash_keys("test_sets", "durations", "sample_rate"),
        inputs=make_hash_keys(
            "segments",
            "train_manifest",
            "valid_manifest",
            "train_fingerprints",
            "valid_fingerprints",
            "test_fingerprints",
        ),
        estimate_resources=lambda job: ResourceEstimate(
            memory_mb=2000 + 4 * job.table_mb, minutes=15 + job.table_mb / 10
        ),
    ),
    StageSpec(
        name="pseudo_label",
        version=1,
        arguments=make_hash_keys("decode", "search_version"),
        inputs=make_hash_keys("model", "manifest", "shards"),
        estimate_resources=estimate_decoding,
        uses_gpu=True,
    ),
    StageSpec(
        name="select_labels",
        version=1,
        arguments=make_hash_keys("corpus_name", "first_shard", "keep", "min_transcribed"),
        inputs=make_hash_keys("manifest", "pseudo_labels"),
        estimate_resources=estimate_table_job,
    ),
    StageSpec(
        name="select_round",
        version=1,
        arguments=make_hash_keys("sample_rate"),
        inputs=make_hash_keys("models", "train_outputs", "scores", "selections"),
    ),
)

STAGE_SPECS: Final = {
    spec.name: spec for spec in (*_DATA_STAGES, *_MODEL_STAGES, *_EVALUATION_STAGES, *_PSEUDO_LABEL_STAGES)
}


def list_stage_names(cleanup: CleanupPolicy) -> list[str]:
    """List the stages that have the policy `cleanup`."""
    return [name for name, spec in STAGE_SPECS.items() if spec.cleanup == cleanup]
