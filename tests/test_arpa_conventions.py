"""N-grams as other toolkits write them: their file formats, their units and their spelling."""

import bz2
import gzip
import lzma
import math
import unicodedata

import pytest
import torch
from support.language import SENTENCES, compute_backoff_log_prob, write_arpa_file
from voxmake.config.data import TokenSettings
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.models.ngram.adaptation import read_arpa_for_tokenizer
from voxmake.models.ngram.arpa import read_arpa
from voxmake.text.tokenizer import WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

ARPA = """\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-99\t<s>\t-0.5
-1\t</s>
-3\t<unk>
-0.7\ta\t-0.25
-2\tb

\\2-grams:
-0.1\t<s> a
-0.2\t<unk> </s>

\\end\\
"""
# The sentence `a new` is scored by `<s> a`, a back-off to <unk>, and `<unk> </s>`.
EXPECTED_LOG10_PROB = -0.1 - 0.25 - 3 - 0.2
TEXTS = [" ".join(sentence) for sentence in SENTENCES]
LETTERS = Tokenizer.from_vocabulary([WORD_MARK, *"abc"], "char")
TEST_TEXT = "cab ab a"


def read_content(directory, content):
    (directory / "lm").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_arpa(directory / "lm")


def score_in_search(path, tokenizer, text, is_static=False):
    """Return the sum of the scores that the search gives the tokens of `text` and its end."""
    ngram = read_arpa_for_tokenizer(path, tokenizer)
    fusion = ShallowFusion.from_models(torch.device("cpu"), None, ngram, tokenizer)
    scorer, total = fusion.ngram.create_scorer(1, is_static), 0.0
    for token in [*tokenizer.encode([text])[0], len(tokenizer) - 1]:
        total += scorer.compute_scores()[0, 0, token].item()
        scorer.advance(torch.tensor([[0]]), torch.tensor([[token]]))
    return total


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(
            f"The format: \\data\\\nngram 1=N\n\\1-grams:\np w\n\\end\\\n\n{ARPA}", id="CMU preamble"
        ),
        pytest.param(f"See \\data\\\nbelow.\n{ARPA}", id="preamble"),
        pytest.param(ARPA.replace("=", "=      ").replace("ngram ", "ngram  "), id="IRSTLM counts"),
        pytest.param(ARPA.upper(), id="upper case"),
        pytest.param(ARPA.replace("<unk>", "<UNK>"), id="UNK"),
        pytest.param(ARPA.replace("\tb\n", "\t<UNK>\n"), id="both unk and UNK"),
        pytest.param(ARPA.replace("-99", "-inf"), id="infinity"),
        pytest.param(
            ARPA.replace("2=2", "2=2\nngram 3=0").replace("\\end", "\\3-grams:\n\\end"), id="empty order"
        ),
        pytest.param(gzip.compress(ARPA.encode()), id="gzip"),
        pytest.param(bz2.compress(ARPA.encode()), id="bzip2"),
        pytest.param(lzma.compress(ARPA.encode()), id="xz"),
    ],
)
def test_each_toolkits_layout_gives_the_same_scores(tmp_path, content):
    model = read_content(tmp_path, content)
    sentence = ["A" if "A" in model.vocabulary else "a", "new"]
    assert model.score_sentences([sentence]) == (pytest.approx(EXPECTED_LOG10_PROB * math.log(10)), 1)


def test_a_model_without_sentence_marks_scores_only_words(tmp_path):
    model = read_content(tmp_path, "\\data\\\nngram 1=2\n\\1-grams:\n-0.5 a\n-0.25 b\n\\end\\\n")
    assert model.score_sentences([["a", "b"]])[0] == pytest.approx(-0.75 * math.log(10))


def test_ngrams_whose_contexts_were_pruned_keep_their_probabilities(tmp_path):
    lines = write_arpa_file(tmp_path / "lm", SENTENCES[:100], 4).read_text().splitlines()
    for order in (2, 3):
        entries = [line for line in lines if "\t" in line and line.count(" ") == order - 1]
        lines = [line for line in lines if line not in entries[::2]]
        lines[order] = f"ngram {order}={len(entries[1::2])}"
    model = read_content(tmp_path, "\n".join(lines))
    for words in SENTENCES[80:120]:
        expected = compute_backoff_log_prob(tmp_path / "lm", words)
        assert model.score_sentences([words])[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"mmap lm http://kheafield.com/code format version 5\n\0", "KenLM's binary"),
        (b"SRILM_BINARY_NGRAM_002\n", "SRILM's binary"),
        (b"blmt 3 102 1257 787\n", "IRSTLM's binary"),
        (gzip.compress(f"iARPA\n\n{ARPA}".encode(), mtime=0), "iARPA.*compile-lm"),
        (f"qARPA 2 256 256\n\n{ARPA}", "qARPA"),
        (b"Trie Language Model\3", "sphinx_lm_convert"),
        (b"\x11\0\0\0Darpa Trigram LM\0", "sphinx_lm_convert"),
        (ARPA.encode("utf-16"), "UTF-16"),
        (ARPA.replace("\tb", "\tä").encode("latin-1"), "not UTF-8"),
        (lzma.compress(ARPA.encode())[:-30], "truncated"),
        ("\\data\\\nngram 1=5\n", "ends after its header"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_another_format_is_rejected_by_name(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_content(tmp_path, content)


@pytest.mark.parametrize("space", ["|", "<space>", "<SPACE>", "_", WORD_MARK, None])
@pytest.mark.parametrize("token_type", ["char", "bpe"])
@pytest.mark.parametrize("convert_case", [str.lower, str.upper])
def test_a_character_model_scores_characters(tmp_path, space, token_type, convert_case):
    def split_characters(text):
        return [
            space if character == " " else character
            for character in convert_case(text)
            if space or character != " "
        ]

    tokenizer = Tokenizer.train(TEXTS, TokenSettings(type=token_type, size=12))
    path = write_arpa_file(tmp_path / "lm", map(split_characters, TEXTS), 3)
    # A subword tokenizer also marks the start of the first word.
    expected = compute_backoff_log_prob(path, split_characters(" " * (token_type == "bpe") + TEST_TEXT))
    for is_static in (False, True):
        assert score_in_search(path, tokenizer, TEST_TEXT, is_static) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "respell", [str, str.upper, str.title, lambda word: unicodedata.normalize("NFD", word)]
)
def test_a_word_model_is_matched_in_any_letter_case_and_unicode_form(tmp_path, respell):
    tokenizer = Tokenizer.from_vocabulary([WORD_MARK, *"ábc"], "char")
    sentences = [list(map(respell, text.replace("a", "á").split())) for text in TEXTS]
    path = write_arpa_file(tmp_path / "lm", [*sentences, ["|", "_"]], 3)
    expected = compute_backoff_log_prob(path, list(map(respell, ["cáb", "áb"])))
    assert score_in_search(path, tokenizer, "cáb áb") == pytest.approx(expected, abs=1e-4)


def test_the_likeliest_of_several_letter_cases_is_used(tmp_path):
    path = write_arpa_file(tmp_path / "lm", [["CAB", "AB", "CAB"], ["BA", "CAB"], ["cab"]], 2)
    assert score_in_search(path, LETTERS, "cab") == pytest.approx(compute_backoff_log_prob(path, ["CAB"]))


def test_a_piece_model_needs_the_tokenizer_that_made_its_pieces(tmp_path):
    tokenizer = Tokenizer.train(TEXTS, TokenSettings(type="bpe", size=10))
    path = write_arpa_file(tmp_path / "lm", map(tokenizer.encode_as_pieces, TEXTS), 3)
    expected = compute_backoff_log_prob(path, tokenizer.encode_as_pieces(TEST_TEXT))
    assert score_in_search(path, tokenizer, TEST_TEXT) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="another tokenizer's"):
        read_arpa_for_tokenizer(path, LETTERS)


def test_a_unit_that_the_search_cannot_follow_is_rejected(tmp_path):
    with pytest.raises(UserError, match="marked with @@"):
        read_arpa_for_tokenizer(write_arpa_file(tmp_path / "lm", [["ca@@", "b", "ab"]], 2), LETTERS)
    unspaced = Tokenizer.from_vocabulary(list("你好世界"), "char")
    with pytest.raises(UserError, match="outputs no spaces"):
        read_arpa_for_tokenizer(write_arpa_file(tmp_path / "lm", [["你好", "世界"]], 2), unspaced)
