"""Tiny models and inputs for the tests of inference on either device."""

import pytest
import torch
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.models.ngram.arpa import read_arpa
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

from support.bundles import make_bundle_without_vad
from support.language import SENTENCES, make_peaked_lm, write_arpa_file
from support.models import make_noise, make_peaked_model

CPU = torch.device("cpu")
# Overrides of the search settings, and the unit of an n-gram that is fused along with a Transformer LM.
SEARCH_CASES = [
    ({"beam": 3}, None),
    ({"beam": 1}, None),
    ({"beam": 12, "length_bonus": 2.0}, None),
    ({"beam": 4, "ctc_weight": 0.0, "length_bonus": 1.5}, None),
    ({"beam": 4, "search": "prefix"}, None),
    ({"beam": 4, "min_length_ratio": 0.4, "max_length_ratio": 0.6}, None),
    ({"beam": 4, "length_bonus": 1.0}, "token"),
    ({"beam": 4, "length_bonus": 1.0, "search": "prefix"}, "word"),
]


def make_joint_bundle():
    tokenizer = Tokenizer.from_vocabulary([WORD_MARK + letter for letter in "abcdefgh"], "word")
    model = make_peaked_model(len(tokenizer), seed=0)
    return make_bundle_without_vad(model, tokenizer)


def make_search_inputs(ngram_unit=None, directory=None, device=CPU):
    """A model, its output for five utterances, and language models. The encoder always runs on the CPU."""
    tokenizer = Tokenizer.from_vocabulary([WORD_MARK, "a", "b", "c"], "char")
    model = make_peaked_model(len(tokenizer), seed=1)
    utterances = UtteranceSet.from_arrays(make_noise(0.07, 0.3, 0.45, 0.9, 1.2))
    encoded, lengths = model.encode(*utterances.read_padded(range(len(utterances))))
    encoder_output = EncoderOutput(
        *(tensor.to(device) for tensor in (encoded, model.compute_ctc_log_probs(encoded), lengths))
    )
    fusion = ShallowFusion()
    if ngram_unit:
        token_sentences = [tokenizer.encode_as_pieces(" ".join(words)) for words in SENTENCES]
        path = write_arpa_file(
            directory / "lm.arpa", SENTENCES if ngram_unit == "word" else token_sentences, 3
        )
        fusion = ShallowFusion.from_models(device, make_peaked_lm(len(tokenizer)), read_arpa(path), tokenizer)
    return model.to(device), encoder_output, fusion


def assert_equal_results(actual, expected):
    for actual_nbest, expected_nbest in zip(actual, expected, strict=True):
        actual_tokens, actual_scores = zip(*actual_nbest, strict=True)
        expected_tokens, expected_scores = zip(*expected_nbest, strict=True)
        assert actual_tokens == expected_tokens
        assert actual_scores == pytest.approx(expected_scores, abs=1e-3)
