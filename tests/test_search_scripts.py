"""`quick`'s tokens, n-gram, search and tuning on text in several scripts, with simulated CTC outputs."""

import random
import unicodedata

import jiwer
import numpy as np
import pytest
import torch
from voxmake.config.auto_search import DECODE_DEFAULTS
from voxmake.config.bundle import NGRAM_FILE
from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import NgramSettings
from voxmake.data.lm_text import WORD_LIST_NAME, write_sentences
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.search.frame_candidates import FrameCandidates
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.inference.search.lattice import Lattice
from voxmake.inference.search.ngram_scorers import WordNgram
from voxmake.models.ngram.model import NgramModel
from voxmake.pipeline.stages import ngram
from voxmake.text.tokenizer import Tokenizer
from voxmake.text.vocabulary import choose_tokens
from voxmake.utils.errors import UserError

SETTINGS = DecodeSettings(search="prefix", **DECODE_DEFAULTS | {"beam": 8})
VALID_COUNT = 6
# By name: the syllables, the separators between morphemes, and whether the n-gram's unit is the word.
LANGUAGES = {
    "thai": ("กา น้ำ ที่ เป็น ไม่ รู้ มี สุ", [""] * 5 + [" "], False),
    "chinese": (" ".join(map(chr, range(0x4E00, 0x4E60))), [""], False),
    "agglutinative": ("ev ler im den gö rü yor ış", ["", "", "", " "], False),
    "devanagari": ("क्ष मि त्रा हूँ ज़ो र्\u200d न", [" "], True),
    "stacked marks": ("ẹ́ ọ̀ n̄ gbà ṣù lá", [" "], True),
    "persian": ("می\u200cر کت اب ها شو دَ", [" "], True),
    "case and digits": ("Ka ka lo, 19 7 O' mi", [" "], True),
}


def generate_sentences(name):
    syllables, separators, _ = LANGUAGES[name]
    generator = random.Random(0)
    morphemes = ["".join(generator.choices(syllables.split(), k=3)) for _ in range(400)]
    weights = np.arange(1, len(morphemes) + 1) ** -1.2
    sentences = (
        "".join(part + generator.choice(separators) for part in generator.choices(morphemes, weights, k=6))
        for _ in range(150)
    )
    return [unicodedata.normalize("NFC", sentence.strip()) for sentence in sentences]


def run_ngram_stage(directory, sentences, characters_per_s, word_lists=()):
    train, valid = sentences[VALID_COUNT:], sentences[:VALID_COUNT]
    durations_s = np.array([len(sentence) / characters_per_s for sentence in train])
    tokenizer = Tokenizer.train(train, choose_tokens(train, durations_s, max_token_rate=10)[0])
    tokenizer.save(directory)
    write_sentences(train, directory, "train")
    write_sentences(valid, directory, "valid")
    ngram.run(directory, list(word_lists), directory, NgramSettings(unit="auto"), directory)
    model = NgramModel.load(directory / NGRAM_FILE)
    return tokenizer, ShallowFusion.from_models(torch.device("cpu"), None, model, tokenizer)


def simulate_log_probs(sentences, tokenizer, error_rate):
    """Each token has one frame and one blank. At `error_rate`, another token is slightly likelier."""
    generator, rows = random.Random(0), []
    for tokens in tokenizer.encode(sentences):
        logits = torch.zeros(2 * len(tokens), len(tokenizer))
        logits[1::2, 0] = 25
        for index, token in enumerate(tokens):
            logits[2 * index, token] = 25
            if generator.random() < error_rate:
                logits[2 * index, generator.randrange(2, len(tokenizer) - 1)] = 25.5
        rows.append(logits.log_softmax(1))
    return rows


@pytest.mark.parametrize(("name", "characters_per_s"), [*((name, 13) for name in LANGUAGES), ("chinese", 5)])
def test_the_automatic_ngram_keeps_certain_text_and_corrects_errors(tmp_path, name, characters_per_s):
    sentences = generate_sentences(name)
    tokenizer, fusion = run_ngram_stage(tmp_path, sentences, characters_per_s)
    assert isinstance(fusion.ngram, WordNgram) == LANGUAGES[name][2]
    search, expected = fusion.select_frame_search(SETTINGS), sentences[:VALID_COUNT]
    clean, noisy = (simulate_log_probs(expected, tokenizer, error_rate) for error_rate in (0, 0.1))
    frames = FrameCandidates.from_log_probs(*EncoderOutput.from_log_probs(clean + noisy)[1:])

    actual = [tokenizer.decode(best.tokens) for best, *_ in search.run(frames, SETTINGS)]

    assert actual[:VALID_COUNT] == expected
    greedy = [tokenizer.decode(row[::2].argmax(1).tolist()) for row in noisy]
    assert jiwer.cer(expected, actual[VALID_COUNT:]) < jiwer.cer(expected, greedy) / 2
    assert list(map(tokenizer.decode, Lattice(search, frames, SETTINGS).find_best_tokens(SETTINGS))) == actual


@pytest.mark.parametrize("name", ["thai", "chinese"])
def test_a_word_list_is_rejected_for_transcripts_whose_spaces_do_not_separate_words(tmp_path, name):
    sentences = generate_sentences(name)
    sentences[-1] += f" {sentences[0]}"
    write_sentences([sentences[0][:3]], tmp_path, WORD_LIST_NAME)
    with pytest.raises(UserError, match="needs transcripts with spaces between words"):
        run_ngram_stage(tmp_path, sentences, 5, word_lists=[tmp_path])
