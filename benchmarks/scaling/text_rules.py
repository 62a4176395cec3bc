"""The rules whose work grows with the training text, on benchmarks/scale.py's synthetic Hindi."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import scale
from jobs import measure_stage
from measurement import Measurement
from processes import measure_baseline, measure_command
from voxmake.config.model import ModelSettings
from voxmake.data.manifest import MANIFEST_FILE, REJECTED_FILE
from voxmake.utils.tables import read_table, write_table

ROW_COUNTS = (10_000, 100_000)
# eSpeak NG is slow, so phonemization is measured on this fraction of the rows.
PHONEMIZED_FRACTION = 0.1
SHARD_NAMES = [str(index) for index in range(scale.SHARD_COUNT)]


def measure_all(data_directory: Path) -> Iterator[Measurement]:
    for row_count in ROW_COUNTS:
        directory = Path(str(row_count))
        scale.generate_corpus(directory, row_count)
        with contextlib.chdir(directory):
            yield from _measure_manifest_rules(row_count)
            yield from _measure_token_rules(row_count)
            yield from _measure_ngram_rules(row_count)
            yield from _measure_phonemization(round(row_count * PHONEMIZED_FRACTION))


def _measure_rule(name: str, row_count: int, **settings: object) -> Measurement:
    return Measurement(f"Rule `{name}`", row_count, "rows", measure_stage(name, settings))


def _measure_manifest_rules(row_count: int) -> Iterator[Measurement]:
    corpus = {"source": ".", "reader": "kathbath", "language": "hindi", "split": "train", "index": []}
    yield _measure_rule(
        "manifest",
        row_count,
        **corpus,
        shards=SHARD_NAMES,
        text={},
        durations={},
        sample_rate=scale.SAMPLE_RATE,
    )
    table = read_table(Path("manifest", MANIFEST_FILE))
    for name, subset in {
        "train": table,
        "valid": table[::100],
        "to_phonemize": table[:: round(1 / PHONEMIZED_FRACTION)],
    }.items():
        Path(name).mkdir()
        write_table(subset.copy(), Path(name, MANIFEST_FILE))
        Path(name, REJECTED_FILE).hardlink_to(Path("manifest", REJECTED_FILE))
        Path(f"{name}.txt").write_text("".join(subset["text"] + "\n"), encoding="utf-8")
    subset_metadata = [("kathbath", "kathbath", "hindi")] * 2
    pool_inputs = {
        "manifests": ["train", "valid"],
        "id_prefixes": ["a_", "b_"],
        "shard_counts": [scale.SHARD_COUNT] * 2,
    }
    yield _measure_rule("pool", row_count, **pool_inputs, subset_metadata=subset_metadata)
    path = Path("pool", MANIFEST_FILE)
    pooled = read_table(path)
    write_table(pooled.assign(translations=[json.dumps({"deu": text}) for text in pooled["text"]]), path)
    yield _measure_rule("tasks", row_count, manifest="pool", text={}, split="train")


def _measure_token_rules(row_count: int) -> Iterator[Measurement]:
    flags = ("--vocab_size=500", "--character_coverage=1", "--normalization_rule_name=identity")
    baseline = measure_baseline(
        "spm_train", "--input=train.txt", "--model_prefix=spm", "--num_threads=4", *flags
    )
    yield _measure_rule("tokenizer", row_count, manifest="train", tokens={})._replace(
        baselines={"spm_train": baseline}
    )
    yield _measure_rule(
        "vocabulary",
        row_count,
        pretrained=["tokenizer"],
        manifest="train",
        adapt=True,
        sample_rate=scale.SAMPLE_RATE,
    )
    splits = {"train_manifest": "train", "valid_manifest": "valid", "tokenizer": "tokenizer"}
    yield _measure_rule(
        "labels",
        row_count,
        **splits,
        pretrained=[],
        framing=ModelSettings().framing.model_dump(),
        max_speed=1.1,
        time_stretch=0,
    )
    shards = {"train": SHARD_NAMES, "valid": SHARD_NAMES}
    yield _measure_rule(
        "summary",
        row_count,
        manifests=list(shards),
        labels=["labels"],
        shards_by_split=shards,
        sample_rate=scale.SAMPLE_RATE,
    )


def _measure_ngram_rules(row_count: int) -> Iterator[Measurement]:
    inputs = {
        "train_manifests": [],
        "valid_manifest": "valid",
        "tokenizer": "tokenizer",
        "lm": {"text": ["train.txt"]},
    }
    yield _measure_rule(
        "lm_text", row_count, **inputs, test_manifests=[], text={}, phonemes=None, language="", threads=1
    )
    lines = Path("train.txt").read_text(encoding="utf-8").splitlines()
    Path("marked.txt").write_text("".join(f"<s> {line} </s>\n" for line in lines), encoding="utf-8")
    baseline = measure_baseline(
        "irstlm", "tlm", "-tr=marked.txt", "-n=3", "-lm=sb", "-ps=no", "-o=irstlm.arpa"
    )
    variants = {
        "word 3-gram": ({"unit": "word"}, {"IRSTLM": baseline}),
        "token 5-gram": ({"order": 5}, None),
        "from ARPA": (
            {"arpa": "word 3-gram/ngram.arpa"},
            {"IRSTLM": measure_baseline("irstlm", "compile-lm", "irstlm.arpa", "irstlm.blm")},
        ),
    }
    for name, (ngram, baselines) in variants.items():
        usage = measure_stage("ngram", {"lm_text": "lm_text", "tokenizer": "tokenizer", "ngram": ngram}, name)
        yield Measurement(f"Rule `ngram`, {name}", row_count, "rows", usage, baselines)


def _measure_phonemization(row_count: int) -> Iterator[Measurement]:
    settings = {"phonemes": {"espeak": "hi"}, "split": "train", "is_test": False}
    yield _measure_rule("phonemize", row_count, manifest="to_phonemize", **settings, threads=1)
    lines = Path("to_phonemize.txt").read_text(encoding="utf-8").splitlines()
    Path("keyed.txt").write_text(
        "".join(f"{index} {line}\n" for index, line in enumerate(lines)), encoding="utf-8"
    )
    flags = ("--language", "hi", "--with-stress", "--preserve-punctuation", "--quiet")
    baseline = measure_baseline("phonemize", *flags, "to_phonemize.txt")
    usage = measure_command("voxmake", "phonemize", "keyed.txt", "--lang", "hi", "--workers", 1)
    yield Measurement("`voxmake phonemize`", row_count, "rows", usage, {"phonemizer": baseline})
