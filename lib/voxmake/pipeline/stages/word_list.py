import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from voxmake.config.data import PhonemeSettings, TextSettings
from voxmake.data.lm_text import WORD_LIST_NAME, select_usable_lines, write_sentences
from voxmake.models.ngram.adaptation import find_encodable_spellings
from voxmake.text.clean import clean_text
from voxmake.text.tokenizer import Tokenizer
from voxmake.text.word_list import iter_entries
from voxmake.utils.archive import iter_archive_members
from voxmake.utils.errors import UserError
from voxmake.utils.lines import iter_file_lines, iter_numbered_lines

log = logging.getLogger(__name__)

MAX_ENTRY_COUNT = 2_000_000
# Up to this many distinct words, each on this many lines on average, are phonemes or parts of speech.
MAX_CATEGORY_COUNT, MIN_LINES_PER_CATEGORY = 100, 10


def run(
    index: list[Path],
    tokenizer: Path,
    path: str,
    text: TextSettings,
    phonemes: PhonemeSettings | None,
    language: str,
    threads: int,
    output_directory: Path,
    source: Path | None = None,
    member: str = "",
) -> None:
    """Clean the words of one file of `lm.words`, as the transcripts are cleaned.

    The file is `path`, or else `member` of the archive `source`, whose index is in `index`.
    """
    loaded_tokenizer, name = Tokenizer.load(tokenizer), path or member
    if loaded_tokenizer.type == "word":
        raise UserError(
            f"lm.words has {name}, but the recogniser's tokens are whole words, so it can output no others. "
            "Remove lm.words, or set `tokens: {type: char}`."
        )
    lines = _iter_member_lines(source, index[0], member) if source else iter_file_lines(Path(path))
    entries: Counter[str] = Counter()
    for entry in iter_entries(line for _, line in lines):
        entries[entry] += 1
        if len(entries) > MAX_ENTRY_COUNT:
            raise UserError(f"{name} has over {MAX_ENTRY_COUNT:,} words. Keep only the most frequent.")
    words = _clean_entries(entries, text, language)
    if not words:
        raise UserError(f"{name}, in lm.words, has no words. Put one at the start of each line.")
    if len(words) <= min(MAX_CATEGORY_COUNT, entries.total() / MIN_LINES_PER_CATEGORY):
        raise UserError(
            f"{name}, in lm.words, has {entries.total()} entries but only {len(words)} distinct words, "
            f"such as {words[0]}. Move the column that has the words to the start of each line."
        )
    if "".join(words).isupper() and any(map(str.islower, loaded_tokenizer.get_vocabulary())):
        # The list may be a lexicon in upper case, or one of acronyms, so it gives both spellings.
        words += _clean_entries(entries, text.model_copy(update={"lowercase": True}), language)
    if not phonemes:
        spellings = find_encodable_spellings(words, loaded_tokenizer)
        words = [spellings.get(word_index, word) for word_index, word in enumerate(words)]
    usable_words = select_usable_lines(words, name, phonemes, loaded_tokenizer, threads)
    targets = sorted({word for _, target in usable_words for word in target.split()})
    log.info("%s has %d words.", name, len(targets))
    write_sentences(targets, output_directory, WORD_LIST_NAME)


def _clean_entries(entries: Iterable[str], text: TextSettings, language: str) -> list[str]:
    return sorted({word for entry in entries for word in clean_text(entry, text, language).split()})


def _iter_member_lines(archive: Path, index_directory: Path, member: str) -> Iterator[tuple[int, str]]:
    files = [
        file for file in iter_archive_members(archive, index_directory, member) if file.name.endswith(member)
    ]
    if len(files) != 1:
        raise UserError(
            f"lm.words names {member}, and {archive} has {len(files)} such files. Correct the path."
        )
    return iter_numbered_lines(files[0].read(), files[0].name)
