"""The output formats of `voxmake align`."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict

from voxmake.inference.alignment.result import Alignment, Segment
from voxmake.inference.transcript import Word
from voxmake.utils.files import FORMULA_PREFIXES


def format_tsv(alignment: Alignment) -> str:
    return "".join(
        f"{segment.id}\t{segment.start:.3f}\t{segment.end:.3f}\t{segment.score:.4f}\t{segment.text}\n"
        for segment in alignment
    )


def format_word_tsv(alignment: Alignment) -> str:
    return "".join(
        f"{segment.id}\t{word.start:.3f}\t{word.end:.3f}\t{word.confidence:.3f}\t{word.text}\n"
        for segment in alignment
        for word in segment.words
    )


def format_kaldi_segments(alignment: Alignment) -> str:
    recording_id = "_".join(alignment.id.split())
    return "".join(
        f"{'_'.join(segment.id.split())} {recording_id} {segment.start:.3f} {segment.end:.3f}\n"
        for segment in alignment
    )


def format_json(alignment: Alignment) -> str:
    content = {
        "id": alignment.id,
        "duration": alignment.duration,
        "segments": [
            vars(segment) | {"words": [word._asdict() for word in segment.words]} for segment in alignment
        ],
        "failures": list(map(asdict, alignment.failures)),
    }
    return json.dumps(content, ensure_ascii=False) + "\n"


def format_textgrid(alignment: Alignment) -> str:
    """Praat's long text format."""
    tiers = {
        "utterances": _make_intervals(alignment, alignment.duration),
        "words": _make_intervals(
            (word for segment in alignment for word in segment.words), alignment.duration
        ),
    }
    time_range = ["xmin = 0", f"xmax = {alignment.duration:.3f}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *time_range]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for tier_number, (name, intervals) in enumerate(tiers.items(), start=1):
        header = [
            'class = "IntervalTier"',
            f'name = "{name}"',
            *time_range,
            f"intervals: size = {len(intervals)}",
        ]
        lines += [f"    item [{tier_number}]:", *(8 * " " + line for line in header)]
        for interval_number, (start, end, text) in enumerate(intervals, start=1):
            fields = [f"xmin = {start:.3f}", f"xmax = {end:.3f}", 'text = "' + text.replace('"', '""') + '"']
            lines += [f"        intervals [{interval_number}]:", *(12 * " " + line for line in fields)]
    return "\n".join(lines) + "\n"


def format_table(alignment: Alignment, audio_path: str, delimiter: str) -> str:
    """A split that a recipe can train on."""
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["id", "audio", "start", "end", "text", "score"])
    for segment in alignment:
        line_id, audio, text = map(_escape_formula, (segment.id, audio_path, segment.text))
        writer.writerow([line_id, audio, segment.start, segment.end, text, segment.score])
    return content.getvalue()


FORMATTERS: dict[str, Callable[[Alignment], str]] = {
    "tsv": format_tsv,
    "words": format_word_tsv,
    "segments": format_kaldi_segments,
    "textgrid": format_textgrid,
    "json": format_json,
}


def _make_intervals(items: Iterable[Segment | Word], duration: float) -> list[tuple[float, float, str]]:
    """A tier must cover the recording, and cannot hold an interval of zero length."""
    intervals, previous_end = [], 0.0
    for item in items:
        intervals += [(previous_end, item.start, ""), (item.start, item.end, item.text)]
        previous_end = item.end
    intervals.append((previous_end, duration, ""))
    return [(start, end, text) for start, end, text in intervals if end > start]


def _escape_formula(cell: str) -> str:
    """A leading space stops a spreadsheet from evaluating `cell`. Unlike `'`, the table reader strips it."""
    return f" {cell}" if cell.startswith(FORMULA_PREFIXES) else cell
