"""Small language models, and a reference implementation of back-off scoring."""

import math
import random
import re
from functools import cache
from pydoc_data.topics import topics

import torch
from voxmake.config.lm import TransformerLmSettings
from voxmake.models.ngram.arpa import write_arpa
from voxmake.models.ngram.estimate import estimate_ngrams
from voxmake.models.ngram.model import NgramLevel
from voxmake.models.nn.lm import LanguageModel

_rng = random.Random(0)
SENTENCES = [
    _rng.choices(["a", "ab", "ba", "abb", "c", "cab"], [5, 4, 3, 2, 1, 1], k=_rng.randint(1, 7))
    for _ in range(300)
]


def write_arpa_file(path, sentences, order, is_pruned=False):
    """Pruning leaves n-grams whose suffix is missing, as SRILM's does."""
    vocabulary, levels = estimate_ngrams(sentences, order)
    if is_pruned:
        contexts = {tuple(words[:-1]) for words in levels[-1].words[::3]}
        is_context = [tuple(words) in contexts for words in levels[-2].words]
        levels[-2:] = (
            NgramLevel(*(column[is_context] for column in levels[-2])),
            NgramLevel(*(column[::3] for column in levels[-1])),
        )
    write_arpa(vocabulary, levels, path)
    return path


def compute_backoff_log_prob(path, words):
    """Return the natural log-probability of the sentence `words` under the ARPA file at `path`."""
    entries = _parse_arpa_entries(path.read_text())

    def score_ngram(ngram):
        return (
            entries[ngram][0]
            if ngram in entries
            else entries.get(ngram[:-1], (0, 0))[1] + score_ngram(ngram[1:])
        )

    sequence = ("<s>", *(word if (word,) in entries else "<unk>" for word in words), "</s>")
    return math.log(10) * sum(score_ngram(sequence[:end]) for end in range(2, len(sequence) + 1))


@cache
def _parse_arpa_entries(text):
    lines = [[*line.split("\t"), "0"] for line in text.splitlines() if "\t" in line]
    return {tuple(fields[1].split()): (float(fields[0]), float(fields[2])) for fields in lines}


def sample_english_sentences(count):
    """English from Python's own reference manual, with numbers, quotes, brackets and abbreviations."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    sentences = {sentence for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", text) if len(sentence) < 300}
    return random.Random(0).sample(sorted(sentences), count)


def make_peaked_lm(vocab_size):
    torch.manual_seed(0)
    model = LanguageModel(
        TransformerLmSettings(embedding=8, width=16, heads=2, ffn_units=24, blocks=2), vocab_size
    )
    with torch.no_grad():
        model.decoder.output.weight *= 3
    return model.eval()
