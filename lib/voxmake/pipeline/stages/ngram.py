from pathlib import Path

import torch

from voxmake.config.bundle import NGRAM_FILE
from voxmake.config.lm import NgramSettings
from voxmake.data.lm_text import WORD_LIST_NAME, read_sentences
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.inference.search.ngram_scorers import TokenNgram
from voxmake.models.ngram.adaptation import read_arpa_for_tokenizer
from voxmake.models.ngram.arpa import write_arpa
from voxmake.models.ngram.encoding import encode_sentences
from voxmake.models.ngram.model import NgramModel
from voxmake.models.ngram.perplexity import write_perplexity
from voxmake.pipeline.stages._ngram_unit import choose_unit, estimate_from_text, has_word_boundaries
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError

ARPA_FILE = "ngram.arpa"


def run(
    lm_text: Path, word_lists: list[Path], tokenizer: Path, ngram: NgramSettings, output_directory: Path
) -> None:
    """Estimate an n-gram model, or read the one in `ngram.arpa`, and measure its validation perplexity."""
    loaded_tokenizer = Tokenizer.load(tokenizer)
    valid_sentences = read_sentences(lm_text, "valid")
    if ngram.arpa:
        model = read_arpa_for_tokenizer(Path(ngram.arpa).expanduser(), loaded_tokenizer)
    else:
        train_sentences = read_sentences(lm_text, "train")
        known_words = [word for directory in word_lists for word in read_sentences(directory, WORD_LIST_NAME)]
        if word_lists:
            if not has_word_boundaries(train_sentences, loaded_tokenizer):
                raise UserError("lm.words needs transcripts with spaces between words. Use lm.text instead.")
            ngram = ngram.model_copy(update={"unit": "word"})
        elif ngram.unit == "auto":
            ngram = choose_unit(train_sentences, valid_sentences, ngram.order, loaded_tokenizer)
        words, levels = estimate_from_text(train_sentences, ngram, loaded_tokenizer, known_words)
        write_arpa(words, levels, output_directory / ARPA_FILE)
        model = NgramModel.from_levels(words, levels)
    try:
        # Check now that the search can use this model with this tokenizer.
        fusion = ShallowFusion.from_models(torch.device("cpu"), None, model, loaded_tokenizer)
    except UserError as error:
        raise UserError(f"{ngram.arpa or 'lm.ngram'}: {error}") from None
    model.save(output_directory / NGRAM_FILE)

    if isinstance(fusion.ngram, TokenNgram):
        valid_units = list(map(fusion.ngram.list_words, encode_sentences(valid_sentences, loaded_tokenizer)))
    else:
        valid_units = list(map(str.split, valid_sentences))
    log_prob, unknown_count = model.score_sentences(valid_units)
    unit_count = sum(map(len, valid_units))
    write_perplexity(
        f"{model.order}-gram", log_prob, valid_sentences, unit_count, unknown_count, output_directory
    )
