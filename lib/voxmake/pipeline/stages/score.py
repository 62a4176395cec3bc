import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from voxmake.config.base import Settings
from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TextSettings
from voxmake.config.decoding import DecodeSettings
from voxmake.config.resolved import read_resolved_config
from voxmake.data.lm_text import count_held_out_matches
from voxmake.data.manifest import (
    HYPOTHESES_FILE,
    MANIFEST_FILE,
    get_hypothesis_text_settings,
    read_phonemizer_description,
)
from voxmake.evaluation.results.files import (
    FORMAT,
    NOTES_FILE,
    PROVENANCE_FILE,
    RESOLVED_FILE,
    SYNTHETIC_NOTE,
    TASK_TABLES,
    UTTERANCES_FILE,
    get_provenance,
)
from voxmake.evaluation.results.rounds import describe_published_round
from voxmake.evaluation.scoring.alignment_text import format_alignment
from voxmake.evaluation.scoring.clusters import Clusters
from voxmake.evaluation.scoring.compare import SPEAKERS_FILE
from voxmake.evaluation.scoring.errors import align_all
from voxmake.evaluation.scoring.rates import COLUMNS, ErrorCounts, compute_rates, count_errors
from voxmake.evaluation.scoring.tasks import (
    score_by_language,
    score_language_identification,
    score_translations,
)
from voxmake.evaluation.scoring.texts import ScoredTexts
from voxmake.evaluation.scoring.units import UNSPACED_NOTE
from voxmake.evaluation.scoring.utterances import build_utterance_table
from voxmake.text.clean import describe_cleaning
from voxmake.text.whisper_tokenizer import load_tokenizer
from voxmake.utils.tables import read_table, write_table
from voxmake.utils.tsv import write_tsv

log = logging.getLogger(__name__)

MISSING_HYPOTHESIS_NOTE = "missing: no hypothesis, scored as deleted"


def run(
    model: Path,
    manifest: Path,
    decode_outputs: list[Path],
    lm_text: list[Path],
    test_set: str,
    language: str,
    is_synthetic: bool,
    text: TextSettings,
    decode: DecodeSettings,
    output_directory: Path,
    word_list_names: tuple[str, ...] = (),
) -> None:
    """Write a test set's WER, CER and TER, its texts and its word alignments."""
    utterances = read_table(manifest / MANIFEST_FILE)
    references = _index_by_id(utterances, "text")
    decoded = pd.concat(read_table(directory / HYPOTHESES_FILE) for directory in decode_outputs)
    texts = ScoredTexts.from_manifest(utterances, get_hypothesis_text_settings(manifest, text), language)
    hypotheses = texts.clean_hypotheses(_index_by_id(decoded, "text"))
    if missing_ids := [utterance_id for utterance_id in references if utterance_id not in hypotheses]:
        log.warning("%s: no hypothesis, so scored as deleted: %s.", test_set, ", ".join(missing_ids))

    # The tokenizer may lack the folded form of a character, so tokens are compared unfolded.
    asr_references = {utterance_id: references[utterance_id] for utterance_id in texts.references}
    token_errors = count_errors(
        align_all(asr_references, hypotheses, load_tokenizer(model).encode_as_pieces).values()
    )
    folded_hypotheses = texts.fold_hypotheses(hypotheses)
    word_alignments, character_alignments = texts.align_hypotheses(folded_hypotheses)
    counts_by_metric = {
        "ter": token_errors,
        "cer": count_errors(character_alignments.values()),
        "wer": count_errors(word_alignments.values()),
    }
    speakers = _index_by_id(utterances, "speaker")
    clusters = Clusters.from_speakers(list(asr_references), [speakers[key] for key in asr_references])
    _write_rates(test_set, counts_by_metric, clusters, output_directory)
    utterance_table = build_utterance_table(
        utterances.assign(text=utterances["id"].map(texts.references)),
        folded_hypotheses,
        word_alignments,
        character_alignments,
        texts.unspaced_ids,
    )
    write_table(utterance_table, output_directory / UTTERANCES_FILE)
    if "task" in utterances:
        task_tables = (
            score_translations(test_set, utterances, hypotheses),
            *score_language_identification(test_set, utterances, _index_by_id(decoded, "lang")),
            score_by_language(test_set, utterances, word_alignments, texts.unspaced_ids),
        )
        for name, table in zip(TASK_TABLES, task_tables, strict=True):
            write_tsv(table, output_directory / f"{name}.tsv")

    bundle_settings = BundleSettings.read(model)
    notes = [SYNTHETIC_NOTE] if is_synthetic else []
    notes.append(f"Text as scored: {describe_cleaning(text)}.")
    if texts.unspaced_ids:
        notes.append(UNSPACED_NOTE)
    if asr_references:
        notes.append(clusters.description)
    for directory in lm_text:
        notes += _describe_lm_leakage(utterances, directory)
    notes += _describe_phonemes(read_phonemizer_description(manifest), bundle_settings.phonemes)
    tuned_decode = decode.with_tuned_weights(bundle_settings.decode)
    if word_list_names and tuned_decode.search != "greedy":
        notes.append(f"The n-gram's vocabulary includes the words of {' and '.join(word_list_names)}.")
    if decode.tune:
        notes.append("The search's weights were tuned on the validation set; see model/tuning.tsv.")
    notes += describe_published_round(model)
    formatted_alignments = [
        format_alignment(
            utterance_id, alignment, "" if utterance_id in hypotheses else MISSING_HYPOTHESIS_NOTE
        )
        for utterance_id, alignment in word_alignments.items()
    ]
    lines_by_file = {
        NOTES_FILE: notes,
        PROVENANCE_FILE: [json.dumps(get_provenance(model, tuned_decode))],
        RESOLVED_FILE: [json.dumps(_collect_resolved_settings(model, tuned_decode))],
        "errors.txt": [*(f"# {note}" for note in notes), "", *formatted_alignments],
        "ref.txt": _format_kaldi_text(references.keys(), references),
        "hyp.txt": _format_kaldi_text(references.keys(), hypotheses),
        SPEAKERS_FILE: _format_kaldi_text(references.keys(), speakers),
    }
    for name, lines in lines_by_file.items():
        (output_directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _write_rates(
    test_set: str, counts_by_metric: dict[str, ErrorCounts], clusters: Clusters, output_directory: Path
) -> None:
    """Write a table for each metric. Without references, as where a set is only translated, it has no row."""
    for metric, counts in counts_by_metric.items():
        rows = [compute_rates(test_set, counts, clusters)] if counts.units.any() else []
        write_tsv(pd.DataFrame(rows, columns=COLUMNS), output_directory / f"{metric}.tsv")


def _describe_lm_leakage(utterances: pd.DataFrame, lm_text_directory: Path) -> list[str]:
    removed_count, kept_count = count_held_out_matches(utterances, lm_text_directory)
    notes = []
    if removed_count:
        notes.append(
            f"{removed_count} of the {len(utterances)} sentences are in lm.text. "
            "The lines that contain them were left out of the language models."
        )
    if kept_count:
        notes.append(
            f"{kept_count} of the {len(utterances)} sentences were kept in lm.text, "
            "because they are short and are also training transcripts."
        )
    return notes


def _describe_phonemes(reference_phonemizer: str | None, model_phonemizer: str | None) -> list[str]:
    """Return the notes on which phonemizer made the references, and which the model's training text."""
    if reference_phonemizer:
        notes = [f"The text was then turned into phonemes by {reference_phonemizer}."]
        if model_phonemizer not in (None, reference_phonemizer):
            notes.append(f"The model learnt those of {model_phonemizer}, which may differ.")
        return notes
    if model_phonemizer:
        note = f"The model writes the phonemes of {model_phonemizer}, and the recipe made none."
        log.warning("%s Unless the transcripts are such phonemes, set `phonemes`.", note)
        return [note]
    return []


def _collect_resolved_settings(bundle_directory: Path, decode: DecodeSettings) -> dict[str, Any]:
    sections: dict[str, Settings] = {"decode": decode}
    if resolved_config := read_resolved_config(bundle_directory):
        sections |= {"model": resolved_config.model, "train": resolved_config.train}
    return {"format": FORMAT} | {name: settings.to_full_dict() for name, settings in sections.items()}


def _format_kaldi_text(utterance_ids: Iterable[str], texts: dict[str, str]) -> list[str]:
    return [f"{utterance_id} {texts.get(utterance_id, '')}".rstrip() for utterance_id in utterance_ids]


def _index_by_id(table: pd.DataFrame, column: str) -> dict[str, str]:
    return dict(zip(table["id"].tolist(), table[column].tolist(), strict=True))
