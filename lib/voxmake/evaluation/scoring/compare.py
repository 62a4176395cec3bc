"""Scores hypothesis files against a reference file, and compares two of them."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from voxmake.config.data import TextSettings
from voxmake.evaluation.scoring.clusters import Clusters
from voxmake.evaluation.scoring.errors import align_sequences
from voxmake.evaluation.scoring.rates import COLUMNS, ErrorCounts, compute_rates, count_errors
from voxmake.evaluation.scoring.significance import (
    PairedDifference,
    compute_paired_difference,
    describe_power_limit,
)
from voxmake.evaluation.scoring.units import (
    UNSPACED_NOTE,
    find_unsegmented_ids,
    find_unspaced_ids,
    remove_spaces,
)
from voxmake.text.clean import clean_text
from voxmake.text.folding import fold_text
from voxmake.utils.errors import MAX_ERRORS_SHOWN, UserError
from voxmake.utils.lines import KeyedEntry, read_keyed
from voxmake.utils.tsv import format_tsv

log = logging.getLogger(__name__)

# Kaldi's name for the file with each utterance's speaker.
SPEAKERS_FILE = "utt2spk"


class ScoringOptions(NamedTuple):
    text: TextSettings
    language: str  # empty if it is unknown
    unit: str | None  # `word`, `char`, or None to choose by the script
    speakers_path: Path | None
    by_utterance: bool


def score_files(reference_path: Path, hypothesis_paths: Sequence[Path], options: ScoringOptions) -> str:
    """Return a TSV table with the columns of wer.tsv and a row for each hypothesis file, and log the method.

    With two files, the second row also has its paired difference from the first.
    """
    references = _normalize_texts(_read_entries(reference_path), options)
    if not any(references.values()):
        raise UserError(f"{reference_path} has no words. Each line must have an id, whitespace and a text.")
    systems = [
        _normalize_texts(_read_hypotheses(path, references, reference_path), options)
        for path in hypothesis_paths
    ]
    unspaced_ids: set[str] = set()
    if options.unit != "word":
        unspaced_ids = find_unspaced_ids(references, dict.fromkeys(references, options.language))
        spaced_references = {key: text for key, text in references.items() if key not in unspaced_ids}
        unspaced_ids.update(*(find_unsegmented_ids(spaced_references, hypotheses) for hypotheses in systems))
    counts_by_system = [
        _count_system_errors(references, hypotheses, options.unit, unspaced_ids) for hypotheses in systems
    ]
    if options.by_utterance:
        clusters = Clusters.from_utterances(list(references))
    else:
        speakers = _read_speakers(list(references), reference_path, options.speakers_path)
        clusters = Clusters.from_speakers(list(references), speakers)
    notes = [UNSPACED_NOTE, clusters.description] if unspaced_ids else [clusters.description]

    stems = [path.stem for path in hypothesis_paths]
    system_names = stems if len(set(stems)) == len(stems) else list(map(str, hypothesis_paths))
    header = list(COLUMNS)
    rows: list[list[object]] = [
        list(compute_rates(name, counts, clusters))
        for name, counts in zip(system_names, counts_by_system, strict=True)
    ]
    if len(rows) == 2:
        baseline, candidate = counts_by_system
        difference = compute_paired_difference(baseline.errors, candidate.errors, baseline.units, clusters)
        header += PairedDifference._fields
        rows[0] += [""] * len(difference)
        rows[1] += [difference.diff, difference.diff_low, difference.diff_high, f"{difference.p_value:.4f}"]
        notes += describe_power_limit(clusters)
    log.info(" ".join(notes))
    return format_tsv([header, *rows])


def _count_system_errors(
    references: Mapping[str, str], hypotheses: Mapping[str, str], unit: str | None, unspaced_ids: set[str]
) -> ErrorCounts:
    default_splitter = str if unit == "char" else str.split
    alignments = []
    for key, reference in references.items():
        split = remove_spaces if key in unspaced_ids else default_splitter
        alignments.append(align_sequences(split(reference), split(hypotheses.get(key, ""))))
    return count_errors(alignments)


def _normalize_texts(entries: Mapping[str, KeyedEntry], options: ScoringOptions) -> dict[str, str]:
    return {
        key: fold_text(clean_text(entry.value, options.text, options.language), options.text)
        for key, entry in entries.items()
    }


def _read_entries(path: Path) -> dict[str, KeyedEntry]:
    """Ids are normalized to NFC, because those from macOS's file names are decomposed."""
    entries: dict[str, KeyedEntry] = {}
    for key, entry in read_keyed(path).items():
        first_entry = entries.setdefault(unicodedata.normalize("NFC", key), entry)
        if first_entry is not entry:
            raise UserError(
                f"{entry.location}: the id {key} is also at {first_entry.location}, in another Unicode form. "
                "Remove one of the two."
            )
    return entries


def _read_hypotheses(path: Path, references: dict[str, str], reference_path: Path) -> dict[str, KeyedEntry]:
    entries = _read_entries(path)
    if unknown_ids := [key for key in entries if key not in references]:
        raise UserError(
            f"{entries[unknown_ids[0]].location}: the id {unknown_ids[0]} is not in {reference_path}, which "
            f"is missing {len(unknown_ids)} of this file's ids. Both files need the same ids, and no header."
        )
    if missing_ids := [key for key in references if key not in entries]:
        log.warning(
            "%s is missing %d utterances, which are scored as deleted: %s",
            path,
            len(missing_ids),
            _format_ids(missing_ids),
        )
    return entries


def _read_speakers(utterance_ids: list[str], reference_path: Path, speakers_path: Path | None) -> list[str]:
    """Read `speakers_path`, or else a SPEAKERS_FILE beside the reference. Without either, all are empty."""
    path = speakers_path or reference_path.with_name(SPEAKERS_FILE)
    if not (speakers_path or path.is_file()):
        return [""] * len(utterance_ids)
    entries = _read_entries(path)
    if missing_ids := [key for key in utterance_ids if key not in entries]:
        message = f"{path} lacks {len(missing_ids)} ids of {reference_path}: {_format_ids(missing_ids)}."
        if speakers_path:
            raise UserError(f"{message} Add a line with the id and the speaker of each.")
        log.warning("%s It is not used.", message)
        return [""] * len(utterance_ids)
    return [unicodedata.normalize("NFC", entries[key].value) for key in utterance_ids]


def _format_ids(utterance_ids: list[str]) -> str:
    suffix = ", ..." if len(utterance_ids) > MAX_ERRORS_SHOWN else ""
    return ", ".join(utterance_ids[:MAX_ERRORS_SHOWN]) + suffix
