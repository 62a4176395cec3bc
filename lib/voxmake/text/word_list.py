"""Reads the words of a word list, a frequency list, a pronunciation lexicon or a Hunspell dictionary."""

import re
from collections.abc import Iterable, Iterator

from voxmake.text.pronunciation import COMMENT_PREFIXES, VARIANT_SUFFIX_PATTERN
from voxmake.text.tags import is_tag

# The separators of CSV files, and the slash before Hunspell's flags.
FIELD_SEPARATOR_PATTERN = re.compile(r'[,;|/"]')
# Kaldi's symbols for silence and for disambiguation, as in !SIL and #0, and CMUdict's, as in !EXCLAMATION.
SYMBOL_PREFIXES = ("!", "#")
MAX_ENTRY_LENGTH = 100


def iter_entries(lines: Iterable[str]) -> Iterator[str]:
    """Yield each line's first field that has a letter. Between tabs, a field may have several words."""
    for line in map(str.strip, lines):
        if line.startswith(COMMENT_PREFIXES):
            continue
        columns = line.split("\t" if "\t" in line else None)
        if is_tag(columns[0]):
            continue
        fields = (field.strip() for column in columns for field in FIELD_SEPARATOR_PATTERN.split(column))
        entry = next((field for field in fields if any(map(str.isalpha, field))), "")
        if 0 < len(entry) <= MAX_ENTRY_LENGTH and not (is_tag(entry) or entry.startswith(SYMBOL_PREFIXES)):
            yield VARIANT_SUFFIX_PATTERN.sub("", entry)
