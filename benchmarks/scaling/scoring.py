"""Scoring synthetic sentences, in which about one word in seven is an error."""

import contextlib
import random
import string
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import pandas as pd
from jobs import measure_stage
from measurement import Measurement
from processes import measure_baseline, measure_command
from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TextSettings, TokenSettings
from voxmake.config.model import ModelSettings
from voxmake.data.manifest import HYPOTHESES_FILE, MANIFEST_FILE, NO_AUDIO
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.tables import write_table

UTTERANCE_COUNTS = (3_000, 30_000)
VOCABULARY_SIZE = 20_000
# sacreBLEU's chrF is slow, so translation is scored on this fraction of the utterances.
TRANSLATION_FRACTION = 1 / 3
# The probability of each of substitution, deletion and insertion.
ERROR_RATE = 0.05


def measure_all(data_directory: Path) -> Iterator[Measurement]:
    for count in UTTERANCE_COUNTS:
        directory = Path(str(count))
        directory.mkdir()
        with contextlib.chdir(directory):
            texts = _generate_texts(count)
            yield from _measure_commands(texts)
            yield from _measure_rules(texts)


def _generate_texts(count: int) -> pd.DataFrame:
    """Return a reference and two hypotheses for each id. Words follow Zipf's law."""
    rng = random.Random(0)
    words = [
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(VOCABULARY_SIZE)
    ]
    weights = list(accumulate(1 / rank for rank in range(1, VOCABULARY_SIZE + 1)))

    def corrupt_word(word: str) -> list[str]:
        outcomes = [[rng.choice(words)], [], [word, rng.choice(words)], [word]]
        return outcomes[min(3, int(rng.random() / ERROR_RATE))]

    references = [rng.choices(words, cum_weights=weights, k=rng.randint(8, 30)) for _ in range(count)]
    texts = {
        "id": [f"speaker{index % 50}_{index}" for index in range(count)],
        "ref": list(map(" ".join, references)),
    }
    for name in ("hyp", "other"):
        texts[name] = [
            " ".join(output for word in line for output in corrupt_word(word)) for line in references
        ]
    return pd.DataFrame(texts)


def _write_lines(name: str, lines: pd.Series) -> None:
    Path(name).write_text("".join(lines + "\n"))


def _measure_commands(texts: pd.DataFrame) -> Iterator[Measurement]:
    for name in ("ref", "hyp", "other"):
        _write_lines(f"{name}.txt", texts["id"] + " " + texts[name])
        _write_lines(f"{name}.trn", texts[name] + " (" + texts["id"] + ")")
        _write_lines(name, texts[name])
    jiwer = ("jiwer", "-r", "ref", "-h", "hyp")
    sclite = measure_baseline(
        "sctk", "sclite", "-r", "ref.trn", "-h", "hyp.trn", "-i", "rm", "-o", "sum", "stdout"
    )
    variants = {
        "words": ((), {"jiwer": measure_baseline(*jiwer), "sclite": sclite}),
        "characters": (("--unit", "char"), {"jiwer": measure_baseline(*jiwer, "--cer")}),
        "two systems": (("other.txt",), None),
    }
    for name, (extra_arguments, baselines) in variants.items():
        usage = measure_command("voxmake", "score", "ref.txt", "hyp.txt", *extra_arguments)
        yield Measurement(f"`voxmake score`, {name}", len(texts), "utterances", usage, baselines)


def _measure_rules(texts: pd.DataFrame) -> Iterator[Measurement]:
    directory = Path()
    Tokenizer.train(texts["ref"][:1000].tolist(), TokenSettings()).save(directory)
    BundleSettings(text=TextSettings(), model=ModelSettings()).write(directory)
    inputs = {"model": directory, "manifest": directory, "decode_outputs": [directory], "lm_text": []}
    settings = inputs | {
        "test_set": "test",
        "language": "en",
        "is_synthetic": False,
        "text": {},
        "decode": {},
    }
    manifest, hypotheses = (texts[["id"]].assign(text=texts[name]) for name in ("ref", "hyp"))
    manifest = manifest.assign(speaker="", **NO_AUDIO)
    write_table(manifest, directory / MANIFEST_FILE)
    write_table(hypotheses, directory / HYPOTHESES_FILE)
    yield Measurement("Rule `score`", len(manifest), "utterances", measure_stage("score", settings))

    manifest, hypotheses = (
        table[: round(len(texts) * TRANSLATION_FRACTION)].assign(lang="eng")
        for table in (manifest, hypotheses)
    )
    write_table(
        manifest.assign(task="st_deu", digest=manifest["id"], where=manifest["id"]), directory / MANIFEST_FILE
    )
    write_table(hypotheses, directory / HYPOTHESES_FILE)
    _write_lines("ref", manifest["text"])
    _write_lines("hyp", hypotheses["text"])
    baselines = {"sacrebleu": measure_baseline("sacrebleu", "ref", "-i", "hyp", "-m", "bleu", "chrf")}
    yield Measurement(
        "Rule `score`, BLEU and chrF",
        len(manifest),
        "utterances",
        measure_stage("score", settings, "st"),
        baselines,
    )
    Path("published").mkdir()
    Path("published/.origin").write_text("st\n")
    usage = measure_command(
        "python",
        "-m",
        "voxmake.pipeline.stages",
        "task_table",
        "--table",
        "published/bleu.tsv",
        "--result-name",
        "a/b",
    )
    yield Measurement("Rule `task_table`", len(manifest), "utterances", usage)
