"""Non-speech tags in a transcript, such as `<unk>` and `[noise]`. Each is one symbol, and is not spelled."""

import re
from collections import Counter
from collections.abc import Iterable

# Square brackets around one letter or a number are editorial, as in `word[s]` and `[12]`.
TAG_PATTERN = re.compile(r"(<[^\s<>\[\]]{1,40}>|\[(?!(?:\w|\d+)\])[^\s<>\[\]]{1,40}\])")
# A corpus with more distinct tags also uses brackets for ordinary words, which must not fill the vocabulary.
MAX_TAG_COUNT = 100


def is_tag(text: str) -> bool:
    return bool(TAG_PATTERN.fullmatch(text))


def split_at_tags(text: str) -> list[str]:
    """Split `text` so that the parts at odd indices are its tags. The other parts may be empty."""
    return TAG_PATTERN.split(text)


def list_tags(texts: Iterable[str]) -> list[str]:
    """Return the `MAX_TAG_COUNT` most frequent tags of `texts`, sorted."""
    counts = Counter(tag for text in texts for tag in TAG_PATTERN.findall(text))
    return sorted(sorted(counts, key=lambda tag: (-counts[tag], tag))[:MAX_TAG_COUNT])
