import logging
from pathlib import Path

import pandas as pd

from voxmake.config.data import TokenSettings
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.text.symbols import list_symbols
from voxmake.text.tags import list_tags
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.tables import read_table

log = logging.getLogger(__name__)


def run(manifest: Path, tokens: TokenSettings, output_directory: Path, has_tags: bool = False) -> None:
    """Train SentencePiece on the training transcripts. With `has_tags`, each non-speech tag is a token."""
    texts, symbols = _read_texts_and_symbols(manifest)
    tags = list_tags(texts) if has_tags else []
    if tokens.sentences and tokens.sentences < len(texts):
        texts = texts.sample(tokens.sentences, random_state=0)
    tokenizer = Tokenizer.train(texts.tolist(), tokens, symbols, tags)
    if tokens.type in ("unigram", "bpe") and len(tokenizer) != tokens.size:
        log.warning(
            "Using %d tokens, the nearest size to %d that the text supports.", len(tokenizer), tokens.size
        )
    else:
        log.info("Using %d tokens.", len(tokenizer))
    if tags:
        log.info("Found the non-speech tags %s.", " ".join(tags))
    tokenizer.save(output_directory)


def _read_texts_and_symbols(manifest: Path) -> tuple[pd.Series, list[str]]:
    """Return the training texts, and a multitask manifest's language and task symbols.

    The manifest's other columns are freed on return, before SentencePiece allocates its memory.
    """
    utterances = read_table(manifest / MANIFEST_FILE)
    texts = utterances["text"]
    if "task" not in utterances:
        return texts, []
    # A translation's transcript may be the only text in its language.
    transcripts = utterances["transcript"]
    is_new_text = ~transcripts.isin(texts) & (transcripts != "")
    symbols = list_symbols(utterances["lang"].unique(), utterances["task"].unique())
    return pd.concat((texts, transcripts[is_new_text])), symbols
