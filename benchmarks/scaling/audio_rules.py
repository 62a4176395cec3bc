"""The rules whose work grows with the audio: on synthetic speech, with tiny models and one epoch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jobs import SNAKEMAKE, plan_jobs, write_config
from measurement import Measurement, ResourceUsage
from processes import measure_command
from support.upstreams import save_tiny_upstream

# Utterances in the validation and test sets. The training set has ten times as many.
HELD_OUT_COUNTS = (6, 60)
HELD_OUT_RULES = ("tune", "decode")
# Their work grows with the text, so other groups measure them on much more text.
TEXT_RULES = ("manifest", "tokenizer", "labels", "summary", "lm_text", "ngram", "score")


def measure_all(data_directory: Path) -> Iterator[Measurement]:
    upstream = save_tiny_upstream(Path("upstream").resolve())
    for held_out_count in HELD_OUT_COUNTS:
        directory = Path(str(held_out_count))
        directory.mkdir()
        with contextlib.chdir(directory):
            yield from _measure_size(held_out_count, upstream)


def _measure_size(held_out_count: int, upstream: Path) -> Iterator[Measurement]:
    train_count = 10 * held_out_count
    synthesis = {"train": train_count, "valid": held_out_count, "test": held_out_count}
    fused = {
        "extends": "demo",
        "corpus": {"synthesis": synthesis, "train_parts": 1, "test_sets": ["test"]},
        "train": {"epochs": 1},
        "lm": {
            "ngram": {"order": 3},
            "transformer": {"embedding": 32, "width": 64, "heads": 4, "ffn_units": 128, "blocks": 2},
            "train": {"epochs": 1, "batch_tokens": 500},
        },
        # An untrained model would otherwise output a token for each frame.
        "decode": {"tune": True, "beam": 3, "max_length_ratio": 0.2},
    }
    frozen = {"upstream": {"name": upstream}, "normalize": "utterance"}
    write_config(recipes={"fused": fused, "frozen": {"extends": "fused", "model": frozen}})
    max_usage_by_rule: dict[str, ResourceUsage] = {}
    for job in plan_jobs("results/fused/wer.tsv", "results/fused/urdu/suspects.tsv"):
        max_usage_by_rule[job.rule_name] = max(
            job.measure(), max_usage_by_rule.get(job.rule_name, ResourceUsage(0, 0))
        )
    for job in plan_jobs("results/frozen/urdu/model"):
        if job.rule_name in ("upstream", "features"):
            max_usage_by_rule[job.rule_name] = job.measure()
    for rule_name, usage in max_usage_by_rule.items():
        if rule_name not in (*TEXT_RULES, "upstream"):
            yield Measurement(
                f"Rule `{rule_name}`",
                held_out_count if rule_name in HELD_OUT_RULES else train_count,
                "utterances",
                usage,
            )
    usage = measure_command(*SNAKEMAKE, "--force", "results/fused/urdu/data.tsv")
    yield Measurement("`snakemake`, running `publish_data`", train_count, "utterances", usage)
    usage = measure_command("voxmake", "export", "results/fused/urdu/train", "kaldi")
    yield Measurement("`voxmake export`, Kaldi", train_count, "utterances", usage)
