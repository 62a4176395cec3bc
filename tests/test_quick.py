"""The `quick` recipe on a user's tables: the settings that it chooses, and the checks on its scores."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from support.bundles import TONE_WORDS, get_tone_words, save_random_bundle, save_tone_bundle
from support.corpus import encode_wav, write_tree
from support.models import make_tone_dataset
from support.stages import build_stage, read_tsv_rows
from support.workflow import run_snakemake
from voxmake.config.data import TextSettings, TokenSettings
from voxmake.config.loading import Config
from voxmake.data.validation_split import select_validation_rows
from voxmake.models.bundle import Bundle
from voxmake.pipeline.planning.planner import Planner
from voxmake.text.clean import clean_text
from voxmake.text.tokenizer import UNKNOWN_ID, Tokenizer
from voxmake.text.vocabulary import adapt_tokenizer, choose_tokens
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table

pytestmark = pytest.mark.usefixtures("workdir")


def write_tables(directory, train_count=24, test_count=4, edit_text=lambda index, text: text):
    """Write train.csv, test.csv and their audio, at the paths that docs/own-data.md uses."""
    utterances = make_tone_dataset(train_count + test_count)
    waveforms = utterances.read_waveforms(range(len(utterances)))
    files = {f"clips/{index:03d}.wav": encode_wav(waveform) for index, waveform in enumerate(waveforms)}
    lines = [
        f"{name},{edit_text(index, ' '.join(get_tone_words(labels)))},s{index % 3}"
        for index, (name, labels) in enumerate(zip(files, utterances.labels, strict=True))
    ]
    for name, split_lines in (("train.csv", lines[:train_count]), ("test.csv", lines[train_count:])):
        files[name] = "\n".join(["audio,text,speaker", *split_lines, ""]).encode()
    write_tree(directory, files)


def plan_experiment(**overrides):
    base = {"extends": "quick", "corpus": {"splits": {"train": "train.csv", "test": "test.csv"}}}
    recipes = {"base": base, "mine": {"extends": "base", **overrides}}
    return Planner(Config({"recipes": recipes})).get_experiment("mine", "und")


def append_line(path, line):
    Path(path).write_text(Path(path).read_text() + line + "\n")


def test_the_tutorials_commands_run(workdir, voxmake_command):
    page = (ROOT / "docs/own-data.md").read_text()
    site_config = yaml.safe_load(
        re.search(r"```yaml\n(.*?)```", page, re.S)[1].replace("minutes: 10", "minutes: 0.03")
    )
    write_tables(workdir)
    commands = [shlex.split(line) for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines()]

    outputs = [
        run_snakemake(workdir, *words[2 : words.index("--directory")], **site_config)
        for words in commands[:2]
    ]
    transcript = voxmake_command(*(word.replace("DIR", str(workdir)) for word in commands[2][2:]))

    assert transcript.startswith("001\t")
    assert "Chose for" in outputs[1]
    assert "tokens of the type word" in outputs[0]
    assert outputs[1].index("rule check:") < outputs[1].index("rule train:")
    results_directory = workdir / "results/mine/sw"
    assert read_tsv_rows(results_directory / "wer.tsv")[0]["sentences"] == "4"
    assert len(read_tsv_rows(results_directory / "suspects.tsv")) == 24
    assert json.loads((results_directory / "model/chosen.json").read_text())["train"]["epoch_steps"] >= 1


def test_audio_in_both_splits_is_refused_and_a_test_table_never_retrains(workdir):
    write_tables(workdir)
    before = plan_experiment()
    build_stage(before, *before.evaluation.plan_leakage_check("test"))
    valid_directory = build_stage(before, before.data.plan_split("valid").manifest)
    valid_id = read_table(valid_directory / "manifest.parquet")["id"][0]
    for name in ("003", valid_id):
        write_tree(workdir, {f"copy-{name}.wav": (workdir / f"clips/{name}.wav").read_bytes()})
        append_line("test.csv", f"copy-{name}.wav,do é,s9")

    after = plan_experiment()
    with pytest.raises(UserError, match="2 of the 6 utterances of test are also in training"):
        build_stage(after, *after.evaluation.plan_leakage_check("test"))
    assert after.model.train == before.model.train
    assert plan_experiment(train={"pass_s": 7}).model.train.path == before.model.train.path
    counts = read_tsv_rows(build_stage(after, after.evaluation.summary) / "data.tsv")[-1]
    assert [counts[name] for name in ("shared_speakers", "shared_audio", "unseen_characters")] == [
        "3",
        "1",
        "1",
    ]


@pytest.mark.xdist_group("melodies")
def test_wrong_transcripts_rank_first_and_a_model_is_scored_without_a_train_split(workdir):
    write_tables(workdir, 40, edit_text=lambda index, text: "re do re do mi" if index in (5, 17) else text)
    model = {"from": str(save_tone_bundle(workdir / "tones"))}
    experiment = plan_experiment(model=model, train=None)
    ranked = read_tsv_rows(build_stage(experiment, experiment.evaluation.suspects) / "suspects.tsv")

    assert {row["id"] for row in ranked[:2]} == {"005", "017"}
    assert set(ranked[0]["hypothesis"].split()) <= set(TONE_WORDS)
    assert ranked[-1]["text"] == ranked[-1]["hypothesis"]
    assert plan_experiment(model=model, corpus={"splits": {"train": None}}).recipe.train is None


def test_fine_tuning_maps_token_weights_across_letter_case(workdir):
    write_tables(workdir, edit_text=lambda index, text: "Ab Ñ")
    pretrained = save_random_bundle(workdir / "pretrained")
    experiment = plan_experiment(
        model={"from": str(pretrained)},
        adapt=False,
        tokens={"type": "char"},
        train={"minutes": None, "max_steps": 0},
    )
    old, new = Bundle.load(pretrained), Bundle.load(build_stage(experiment, experiment.model.bundle))

    token_ids = [bundle.tokenizer.encode([letter])[0][0] for bundle, letter in ((old, "a"), (new, "A"))]
    assert torch.equal(old.model.ctc.weight[token_ids[0]], new.model.ctc.weight[token_ids[1]])
    assert plan_experiment(model={"from": str(pretrained)}).model.tokenizer.rule_name == "vocabulary"


def test_the_token_type_follows_the_text():
    rng = np.random.default_rng(0)
    digits = [" ".join(rng.choice(["one", "two", "six"], 3)) for _ in range(100)]
    prose = [" ".join("".join(rng.choice(list("abcde"), 5)) for _ in range(6)) for _ in range(100)]
    commands = ["stop", "go on"] * 50
    cases = (digits[:20] * 5, 2.0), (commands, 1.0), (prose[:50] * 2, 3.0), (prose, 1.5)
    assert [choose_tokens(texts, np.full(100, duration_s))[0].type for texts, duration_s in cases] == [
        "word",
        "word",
        "char",
        "unigram",
    ]

    tokenizer = Tokenizer.train(prose, TokenSettings(size=30))
    extended, _ = adapt_tokenizer(tokenizer, [*prose, "añd"])
    assert (
        extended.get_vocabulary() == [*tokenizer.get_vocabulary(), "ñ"]
        and adapt_tokenizer(tokenizer, digits) is None
    )


def test_faster_speech_gets_more_tokens_to_stay_below_the_token_rate():
    rng = np.random.default_rng(0)
    texts = [" ".join("".join(rng.choice(list("abcde"), 5)) for _ in range(6)) for _ in range(100)]
    sizes = []
    for duration_s in (4.0, 2.5, 1.6, 1.2):
        tokenizer = Tokenizer.train(
            texts, choose_tokens(texts, np.full(100, duration_s), max_token_rate=11)[0]
        )
        assert sum(map(len, tokenizer.encode(texts))) <= 11 * 100 * duration_s
        sizes.append(len(tokenizer))
    assert sizes == sorted(set(sizes))


@given(st.lists(st.text(min_size=1), min_size=1, max_size=8), st.sampled_from(["char", "unigram", "word"]))
def test_a_chosen_tokenizer_round_trips_its_texts(texts, token_type):
    texts = [clean_text(f"a {text}".replace("▁", ""), TextSettings()) for text in texts]
    tokenizer = Tokenizer.train(texts, TokenSettings(type=token_type, size=50))
    for text, tokens in zip(texts, tokenizer.encode(texts), strict=True):
        assert UNKNOWN_ID not in tokens and tokenizer.decode(tokens) == text


@pytest.mark.parametrize("speaker_count", [3, 40])
def test_validation_keeps_speakers_apart_where_there_are_enough(speaker_count):
    manifest = pd.DataFrame(
        {
            "speaker": [f"s{index % speaker_count}" for index in range(400)],
            "digest": list(map(str, range(400))),
        }
    )
    is_valid = select_validation_rows(manifest)

    shared = set(manifest["speaker"][is_valid]) & set(manifest["speaker"][~is_valid])
    assert is_valid.sum() == 20 and bool(shared) == (speaker_count < 20)
    assert select_validation_rows(manifest[::-1]).sort_index().equals(is_valid)
