"""Intervals and paired tests, against brute force and simulation."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from voxmake.evaluation.results.files import merge_notes
from voxmake.evaluation.scoring.clusters import Clusters, infer_speakers
from voxmake.evaluation.scoring.intervals import compute_rate_interval
from voxmake.evaluation.scoring.significance import compute_paired_difference
from voxmake.utils.tables import write_table

TRUE_RATE = 0.15
# Pairs of an utterance count and a speaker count. With 0 speakers, the utterances are independent.
DESIGNS = [(1, 0), (3, 0), (8, 0), (40, 0), (60, 2), (100, 4), (480, 6), (130, 10)]


def make_clusters(speakers):
    return Clusters.from_speakers(
        [f"u{index:03}" for index in range(len(speakers))], list(map(str, speakers))
    )


def simulate_comparisons(utterance_count, speaker_count, candidate_rate, count):
    """Yield the arguments of paired tests. Each system has its own error rate for each speaker."""
    rng = np.random.default_rng(0)
    speakers = np.arange(utterance_count) % (speaker_count or utterance_count)
    clusters = make_clusters(speakers)
    for _ in range(count):
        units = rng.integers(3, 21, utterance_count)
        errors = [
            rng.binomial(units, rng.beta(4, 4 * (1 - rate) / rate, utterance_count)[speakers])
            for rate in (TRUE_RATE, candidate_rate)
        ]
        yield *errors, units, clusters


@pytest.mark.parametrize("seed", range(12))
def test_p_value_equals_that_of_all_sign_flips(seed):
    rng = np.random.default_rng(seed)
    speakers = np.arange(40) % (seed + 2)
    baseline, candidate = rng.integers(0, 5, 40), rng.integers(0, 4, 40)
    totals = [sum((candidate - baseline)[speakers == speaker]) for speaker in set(speakers)]
    flipped = np.array(list(itertools.product((1, -1), repeat=len(totals)))) @ totals
    actual = compute_paired_difference(baseline, candidate, np.full(40, 10), make_clusters(speakers))
    assert actual.p_value == np.mean(abs(flipped) >= abs(sum(totals)))


@pytest.mark.parametrize(("win_count", "loss_count", "expected"), [(3, 0, 0.25), (60, 40, 0.0569)])
def test_p_value_is_that_of_a_sign_test_among_many_ties(win_count, loss_count, expected):
    differences = np.repeat([-1, 1, 0], [win_count, loss_count, 400])
    ones = np.ones_like(differences)
    actual = compute_paired_difference(ones, ones + differences, ones, make_clusters(range(len(ones))))
    assert actual.p_value == pytest.approx(expected, abs=0.006 if loss_count else 0)


@pytest.mark.parametrize(("utterance_count", "speaker_count"), DESIGNS)
def test_false_positives_are_rare_and_intervals_cover(utterance_count, speaker_count):
    outcomes = []
    for errors, *arguments in simulate_comparisons(utterance_count, speaker_count, TRUE_RATE, 300):
        difference = compute_paired_difference(errors, *arguments)
        low, high = compute_rate_interval(errors, *arguments[1:])
        assert low < high and difference.diff_low < difference.diff_high
        excludes_zero = not difference.diff_low <= 0 <= difference.diff_high
        outcomes.append((difference.p_value < 0.05, excludes_zero, not low <= 100 * TRUE_RATE <= high))
    # 5%, and two standard errors of the simulation.
    assert np.mean(outcomes, axis=0).max() <= 0.075


def test_halving_the_errors_is_detected_with_ten_speakers():
    comparisons = simulate_comparisons(130, 10, TRUE_RATE / 2, 100)
    assert np.mean([compute_paired_difference(*arguments).p_value < 0.05 for arguments in comparisons]) > 0.6


@pytest.mark.parametrize("error_count", [0, 1, 100])
@pytest.mark.parametrize("utterance_count", [1, 2, 30_000])
def test_equal_utterances_give_an_interval_of_some_width(error_count, utterance_count):
    errors, units = np.full(utterance_count, error_count), np.full(utterance_count, 100)
    low, high = compute_rate_interval(errors, units, Clusters(np.arange(len(units)), len(units), ""))
    assert low <= error_count <= high and f"{low:.2f}" != f"{high:.2f}"


def test_empty_references_and_insertions_give_finite_intervals():
    errors, units, clusters = np.array([9, 0, 7]), np.array([0, 2, 0]), make_clusters("abc")
    low, high = compute_rate_interval(errors, units, clusters)
    difference = compute_paired_difference(0 * errors, errors, units, clusters)
    assert low <= 800 <= high and np.isfinite([high, *difference]).all()


@pytest.mark.parametrize(
    ("template", "speaker_count"),
    [
        ("{speaker}-{chapter}-{index}", 8),  # LibriSpeech
        ("ib{sex}_{speaker}_{index}", 6),  # Iban
        ("84442{index}-{speaker}-{sex}", 7),  # Kathbath
        ("{prompt}-spk{speaker}-b", 10),  # AN4
        ("spk{speaker}_{index}", 2),
        ("common_voice_en_{index}", 1),
        ("u{index}", 1),
    ],
)
def test_speakers_are_inferred_from_common_id_layouts(template, speaker_count):
    speakers = [index % speaker_count for index in range(130)]
    utterance_ids = [
        template.format(
            speaker=speaker,
            index=index,
            chapter=index // 50,
            sex="fm"[speaker % 2],
            prompt=f"cen{index // 10}" if index < 80 else f"an{index}",
        )
        for index, speaker in enumerate(speakers)
    ]
    inferred = infer_speakers(utterance_ids)
    assert len(set(inferred)) == len(set(zip(inferred, speakers, strict=True))) == speaker_count


def publish_result(directory, errors, step_count):
    test_directory = directory / "test"
    test_directory.mkdir(parents=True)
    for name in ("recipe", "resolved", "provenance"):
        settings = {
            "corpus": {"synthesis": None},
            "mix": [],
            "train": {"minutes": 1, "max_steps": step_count},
        }
        (test_directory / f".{name}.json").write_text(json.dumps({"format": 1, **settings}))
    columns = {"id": list("abcdefgh"), "speaker": list("xxxxyyyy"), "text": "你好", "is_unspaced": True}
    write_table(
        pd.DataFrame(columns).assign(word_errors=errors, words=2), test_directory / "utterances.parquet"
    )
    return directory


def test_compare_resamples_speakers_and_names_unequal_step_counts(workdir, voxmake_command):
    paths = publish_result(workdir / "a/zh", 0, 553), publish_result(workdir / "b/zh", 1, 421)
    output = " ".join(voxmake_command("compare", *paths).split())
    assert " CER " in output and " 0.500 " in output and "The 2 speakers are the unit" in output
    assert "gave a/zh 553 steps and b/zh 421, so they are not replicates" in output
    assert " 0.008" in voxmake_command("compare", *paths, "--by-utterance")
    assert "replicates" not in voxmake_command("compare", paths[0], publish_result(workdir / "c/zh", 1, 553))


def test_a_note_of_some_test_sets_names_them(tmp_path):
    for name, notes in {"a": "All.\nSome.\n", "b": "All.\n", "c": "All.\nSome.\n"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text(notes)
    assert merge_notes(sorted(tmp_path.iterdir())) == ["All.", "a, c: Some."]
