import logging
from pathlib import Path

from voxmake.config.bundle import BundleSettings
from voxmake.config.model import ModelSettings
from voxmake.config.upstream_architectures import UPSTREAM_HOP_LENGTH
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.text.symbols import list_symbols
from voxmake.text.tags import list_tags
from voxmake.text.tokenizer import Tokenizer
from voxmake.text.vocabulary import adapt_tokenizer, choose_tokens
from voxmake.utils.tables import read_table

log = logging.getLogger(__name__)

# As in `quick`, which has at most 10 tokens in 25 frames.
MAX_TOKENS_PER_FRAME = 0.4


def run(
    pretrained: list[Path],
    manifest: Path,
    adapt: bool,
    sample_rate: int,
    output_directory: Path,
    has_tags: bool = False,
    max_token_rate: float | None = None,
) -> None:
    """Make the tokenizer of a recipe with `tokens: null`, from that of `pretrained` if there is one."""
    columns = None if adapt or has_tags else ["lang", "task"]
    utterances = read_table(manifest / MANIFEST_FILE, columns=columns)
    symbols = []
    if "task" in utterances:
        symbols = list_symbols(utterances["lang"].unique(), utterances["task"].unique())
    tags = [tag for tag in list_tags(utterances["text"]) if tag not in symbols] if has_tags else []
    tokenizer = Tokenizer.load(pretrained[0]) if pretrained else None
    if adapt or not tokenizer:
        texts = utterances["text"].tolist()
        adaptation = adapt_tokenizer(tokenizer, texts, tags) if tokenizer else None
        if adaptation:
            tokenizer, reason = adaptation
        else:
            if pretrained:
                max_token_rate = _limit_token_rate(max_token_rate, BundleSettings.read(pretrained[0]).model)
            durations_s = utterances["samples"].to_numpy() / sample_rate
            settings, reason = choose_tokens(texts, durations_s, tags, max_token_rate)
            tokenizer = Tokenizer.train(texts, settings, tags=tags)
        log.info("Chose %d tokens of the type %s: %s.", len(tokenizer), tokenizer.type, reason)
    tokenizer = tokenizer.with_tags(tags)
    if symbols:
        if new_symbols := [symbol for symbol in symbols if symbol not in tokenizer.symbols]:
            log.info("Adding the symbols %s to the vocabulary.", " ".join(new_symbols))
        tokenizer = tokenizer.with_symbols(symbols)
    tokenizer.save(output_directory)


def _limit_token_rate(max_token_rate: float | None, model: ModelSettings) -> float | None:
    """Parakeet has so few frames that a new vocabulary needs larger tokens than `max_token_rate` gives."""
    samples_per_frame = model.framing.samples_per_frame
    if not model.finetunes_upstream or samples_per_frame <= UPSTREAM_HOP_LENGTH:
        return max_token_rate
    limit = MAX_TOKENS_PER_FRAME * model.frontend.sample_rate / samples_per_frame
    return min(max_token_rate or limit, limit)
