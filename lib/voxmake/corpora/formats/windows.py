"""Joins the segments of a recording into windows, as OWSM's data preparation does."""

from collections.abc import Iterable, Iterator

from voxmake.corpora.formats.row import InputRow


def join_into_windows(segments: Iterable[InputRow], window_s: float) -> Iterator[InputRow]:
    """Join consecutive `segments` of one recording into windows of at most `window_s` seconds.

    A window spans from its first segment's start to its last one's end, including gaps, and has its first
    segment's id. A segment that cannot be joined is yielded unchanged, for the manifest stage to validate,
    and the window after it has no prompt.
    """
    window: list[InputRow] = []
    previous_id = ""
    for row in sorted(segments, key=lambda segment: segment.start):
        has_text = bool(row.text and row.text.strip())
        # A row that has a task is already a window.
        is_joinable = has_text and not (row.task or row.error) and _fits_in_window(row, row, window_s)
        if window:
            first = window[0]
            if not (is_joinable and _has_same_tasks(first, row) and _fits_in_window(first, row, window_s)):
                yield _merge_rows(window, previous_id)
                previous_id = first.id if is_joinable and row.lang == first.lang else ""
                window = []
        if is_joinable:
            window.append(row)
        else:
            yield row
    if window:
        yield _merge_rows(window, previous_id)


def _fits_in_window(first: InputRow, last: InputRow, window_s: float) -> bool:
    return last.end is not None and round(last.end - first.start, 6) <= window_s


def _has_same_tasks(first: InputRow, second: InputRow) -> bool:
    """A window's tasks share its audio, so each of its segments must have all of them."""
    return first.lang == second.lang and _get_target_languages(first) == _get_target_languages(second)


def _get_target_languages(row: InputRow) -> set[str]:
    return {language for language, text in row.translations.items() if text}


def _merge_rows(rows: list[InputRow], previous_id: str) -> InputRow:
    first = rows[0]
    return first._replace(
        end=max(row.end or 0.0 for row in rows),
        text=" ".join(row.text or "" for row in rows),
        speaker=first.speaker if all(row.speaker == first.speaker for row in rows) else "",
        translations={
            language: " ".join(row.translations[language] for row in rows)
            for language in _get_target_languages(first)
        },
        previous=previous_id,
    )
