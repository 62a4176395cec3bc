"""Selects the rows of one split and one language from an input manifest that has several."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from voxmake.corpora.formats.notices import warn_once
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import InputRow, RowError, quote_value
from voxmake.text.languages import NON_SPECIFIC_CODES, is_different_language, is_same_language
from voxmake.text.symbols import MULTILINGUAL
from voxmake.utils.errors import UserError

SPLITS_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
MAX_VALUES_SHOWN = 10


class RowGroup(NamedTuple):
    """The number of rows that have one pair of values in the `split` and `lang` columns."""

    split: str
    language: str
    row_count: int


def count_row_groups(rows: Iterable[InputRow], counts: Counter[tuple[str, str]]) -> Iterator[InputRow]:
    """Yield `rows`, and count the readable ones in `counts` by split and language."""
    for row in rows:
        if row.audio:
            counts[row.split, row.language] += 1
        yield row


def select_rows(rows: Iterable[InputRow], options: ManifestOptions) -> Iterator[InputRow]:
    """Drop the rows of other splits and experiments, and mark those that no experiment reads."""
    skipped_splits, skipped_languages = set(options.skipped_splits), set(options.skipped_languages)
    errors = {language: _create_unlisted_error(language) for language in options.unlisted_languages}
    for row in rows:
        # An invalid row may have lost these values, and must still be reported.
        if row.split in skipped_splits and (row.split or row.audio):
            continue
        if row.language in errors and (row.language or row.audio):
            yield row._replace(audio=None, text=None, error=errors[row.language], is_excluded=True)
        elif row.language not in skipped_languages:
            yield row


def find_split_keyword(name: str) -> str | None:
    """Return `train`, `valid` or `test` if `name` has a word that means it, as `dev-clean` has."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((SPLITS_BY_KEYWORD[word] for word in words if word in SPLITS_BY_KEYWORD), None)


def list_skipped_splits(
    path: Path, groups: Sequence[RowGroup], split: str, sharing_splits: Sequence[str]
) -> tuple[str, ...]:
    """Return the values of the `split` column whose rows are not part of `split`.

    `sharing_splits` are all the recipe's splits that are read from `path`.
    """
    counts = _sum_counts((group.split, group.row_count) for group in groups)
    if len(counts) < 2:
        return ()
    values_by_split = {name: _list_split_values(name, counts, sharing_splits) for name in sharing_splits}
    if not any(values_by_split.values()) and not any(map(find_split_keyword, counts)):
        warn_once(f"{path}: all rows are used, as no split is named after {_format_counts(counts)}.")
        return ()
    # A file of `test-clean` and `test-other` is one split, whatever the recipe calls it.
    if not values_by_split[split] and len(sharing_splits) == len(set(map(find_split_keyword, counts))) == 1:
        return ()
    if not values_by_split[split]:
        raise UserError(
            f"{path} has no rows for corpus.splits.{split}. Its splits are {_format_counts(counts)}. Name "
            'the split after one of those, or use all rows with corpus.columns: {split: ""}.'
        )
    used_values = set().union(*values_by_split.values())
    if unused_counts := {value: count for value, count in counts.items() if value not in used_values}:
        warn_once(
            f"{path}: corpus.splits does not read this file's rows with the split "
            f"{_format_counts(unused_counts)}, so they are left out."
        )
    return tuple(sorted(counts.keys() - values_by_split[split]))


def list_other_languages(
    path: Path, groups: Sequence[RowGroup], language: str, recipe_languages: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the values of the `lang` column that belong to another of `recipe_languages`, and to none."""
    counts = _sum_counts((group.language, group.row_count) for group in groups)
    values = set(filter(None, counts))
    other_values = {value for value in values if not is_same_language(value, language)}
    if language == MULTILINGUAL or not other_values:
        return (), ()
    is_monolingual = all(is_same_language(value, min(values)) for value in values)
    if language in NON_SPECIFIC_CODES and len(recipe_languages) == 1:
        if not is_monolingual:
            warn_once(
                f"{path}: one model is trained on {_format_counts(counts)}, because `languages` is "
                f"[{language}]. For one model each, list them under `languages`."
            )
        return (), ()
    listed_values = {
        value for value in other_values if any(is_same_language(value, name) for name in recipe_languages)
    }
    if other_values == values:
        # The table and the recipe may just have different names for one language.
        if is_monolingual and not listed_values and not is_different_language(min(values), language):
            return (), ()
        raise UserError(
            f"{path} has no rows in the language '{language}', only {_format_counts(counts)}. List those "
            f"under `languages`, or give '{language}' its own corpus.splits under `by_language`. To use all "
            f'rows, set `languages: [{MULTILINGUAL}]` or corpus.columns: {{lang: ""}}.'
        )
    unlisted_values = other_values - listed_values
    if "" in counts and len(recipe_languages) > 1:
        unlisted_values.add("")
    if unlisted_counts := {value: counts[value] for value in unlisted_values}:
        warn_once(
            f"{path}: `languages` does not list {_format_counts(unlisted_counts)}, so such rows are left out."
        )
    return tuple(sorted(listed_values)), tuple(sorted(unlisted_values))


def _list_split_values(split: str, values: Collection[str], splits: Sequence[str]) -> set[str]:
    """A split takes the value of its own name and its synonyms, as `valid` takes `dev`.

    Without those, it takes the values such as `dev-clean` that are not the name of another of `splits`.
    """
    keyword = SPLITS_BY_KEYWORD.get(split.lower())
    own_names = {split.lower(), *(name for name, meaning in SPLITS_BY_KEYWORD.items() if meaning == keyword)}
    # If `test` and `eval` are both splits and both values, each keeps its own.
    if split.lower() in map(str.lower, values):
        own_names -= {name.lower() for name in splits if name != split}
    if own_values := {value for value in values if value.lower() in own_names}:
        return own_values
    unclaimed_values = (value for value in values if value.lower() not in map(str.lower, splits))
    return {value for value in unclaimed_values if keyword and find_split_keyword(value) == keyword}


def _create_unlisted_error(language: str) -> RowError:
    if not language:
        return RowError(
            "the row has no language, and the recipe has several", "To keep it, give its language."
        )
    return RowError(
        f"its language is {quote_value(language)}, which the recipe does not list",
        "To keep it, add the language to `languages`.",
    )


def _sum_counts(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    counts = Counter[str]()
    for value, count in pairs:
        counts[value] += count
    return counts


def _format_counts(counts: dict[str, int]) -> str:
    items = [
        f"{quote_value(value)} ({count} row{'s' * (count != 1)})" for value, count in sorted(counts.items())
    ]
    return ", ".join(items[:MAX_VALUES_SHOWN] + ["…"] * (len(items) > MAX_VALUES_SHOWN))
