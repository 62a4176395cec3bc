import logging
from collections.abc import Iterator
from pathlib import Path

from voxmake.config.data import PhonemeSettings, TextSettings
from voxmake.config.lm import LmSettings
from voxmake.data.lm_text import get_orthography, select_usable_lines, write_held_out_matches, write_sentences
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.data.text_leakage import HeldOutFilter
from voxmake.text.clean import clean_text
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError
from voxmake.utils.lines import iter_file_lines
from voxmake.utils.tables import read_table

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 1_000_000_000


def run(
    train_manifests: list[Path],
    valid_manifest: Path,
    test_manifests: list[Path],
    tokenizer: Path,
    lm: LmSettings,
    text: TextSettings,
    phonemes: PhonemeSettings | None,
    language: str,
    threads: int,
    output_directory: Path,
) -> None:
    """Collect the language models' text: the transcripts, and the files in `lm.text` normalized likewise.

    Lines of `lm.text` that contain a validation or test sentence are left out.
    """
    paths = [Path(name).expanduser() for name in lm.text]
    if sum(path.stat().st_size for path in paths) > MAX_TEXT_BYTES:
        raise UserError(f"lm.text has over {MAX_TEXT_BYTES / 1e9:g} GB. Use a subset, or set lm.ngram.arpa.")
    loaded_tokenizer = Tokenizer.load(tokenizer)
    transcripts = [
        line for directory in train_manifests for line in read_table(directory / MANIFEST_FILE)["text"]
    ]
    extra_lines: list[str] = []
    if paths:
        held_out_filter = HeldOutFilter(
            _iter_orthography([valid_manifest, *test_manifests]), _iter_orthography(train_manifests)
        )
        for path in paths:
            lines = [
                clean_text(line, text, language, bool(loaded_tokenizer.tags))
                for _, line in iter_file_lines(path)
            ]
            usable_lines = select_usable_lines(lines, str(path), phonemes, loaded_tokenizer, threads)
            kept_lines = [target for line, target in usable_lines if held_out_filter.keep_line(line)]
            if removed_count := len(usable_lines) - len(kept_lines):
                log.warning(
                    "%s: %d lines are left out, as they contain validation or test sentences.",
                    path,
                    removed_count,
                )
            extra_lines += kept_lines
        write_held_out_matches(held_out_filter.is_removed_by_text, output_directory)
    valid_lines = read_table(valid_manifest / MANIFEST_FILE)["text"].tolist()
    log.info("The language models get %d transcripts and %d more lines.", len(transcripts), len(extra_lines))
    write_sentences(transcripts + extra_lines, output_directory, "train")
    write_sentences(valid_lines, output_directory, "valid")


def _iter_orthography(manifests: list[Path]) -> Iterator[str]:
    for directory in manifests:
        yield from get_orthography(read_table(directory / MANIFEST_FILE))
