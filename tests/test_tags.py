"""Non-speech tags in training text."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import write_tree
from support.input_manifests import CORPUS, HEADER, encode_delimited, write_audio_files
from support.models import TINY_MODEL, make_tiny_model
from support.stages import build_stage
from voxmake.config.bundle import NGRAM_FILE, BundleSettings
from voxmake.config.data import PhonemeSettings, TokenSettings
from voxmake.config.loading import Config
from voxmake.models.bundle import Bundle
from voxmake.models.importers.espnet.convert import PACK_PATHS, write_pack
from voxmake.models.importers.loading import load_bundle
from voxmake.models.ngram.model import NgramModel
from voxmake.pipeline.planning.planner import Planner
from voxmake.text.phonemes import phonemize
from voxmake.text.symbols import list_symbols
from voxmake.text.tags import MAX_TAG_COUNT, list_tags
from voxmake.text.tokenizer import UNKNOWN_ID, Tokenizer
from voxmake.text.vocabulary import adapt_tokenizer
from voxmake.utils.errors import UserError

TAGS = ["<SPOKEN_NOISE>", "<s>", "<unk>", "[*]", "[noise]"]
TEXTS = ["ab <unk> ba", "[noise] ab", "ba[noise]ab", "<s> <SPOKEN_NOISE> [*] a b"]
CHARACTERS = TokenSettings(type="char")


def plan_with_texts(directory, texts, **settings):
    rows = [[*row[:2], text, row[3]] for row, text in zip(CORPUS, texts, strict=True)]
    write_tree(write_audio_files(directory), {"train.csv": encode_delimited([HEADER, *rows])})
    corpus = {"name": "own", "reader": "listed", "splits": {"train": "train.csv", "valid": "train.csv"}}
    recipe = {"languages": ["und"], "corpus": corpus, "model": TINY_MODEL, **settings}
    return Planner(Config({"recipes": {"own": recipe}})).get_experiment("own", "und")


def test_editorial_brackets_are_not_tags_and_the_number_of_tags_is_bounded():
    assert list_tags([*TEXTS, "word[s] [12] [two words] a < b > c"]) == TAGS
    tags = list_tags([f"[word{index}] <unk>" for index in range(2 * MAX_TAG_COUNT)])
    assert len(tags) == MAX_TAG_COUNT and "<unk>" in tags


@pytest.mark.parametrize("token_type", ["char", "unigram", "bpe", "word"])
def test_each_tag_is_one_token_and_survives_decoding(token_type):
    texts = [*TEXTS, " ".join(TAGS)]
    tokenizer = Tokenizer.train(texts, TokenSettings(type=token_type, size=20), tags=TAGS)
    if token_type != "word":
        assert set("".join(set(tokenizer.get_vocabulary()) - set(TAGS))) == set("▁ab")

    @given(st.lists(st.sampled_from([*TAGS, "ab", "ba"]), max_size=6))
    def check_round_trip(words):
        (token_ids,) = tokenizer.encode([" ".join(words)])
        pieces = [tokenizer.get_piece(token_id).lstrip("▁") for token_id in token_ids]
        assert [piece for piece in pieces if piece in TAGS] == [word for word in words if word in TAGS]
        assert UNKNOWN_ID not in token_ids
        assert tokenizer.decode(token_ids) == " ".join(words)

    check_round_trip()


@pytest.mark.parametrize("settings", [{"tokens": {"type": "char"}}, {"extends": "quick"}])
def test_the_pipeline_finds_the_tags_of_a_table_without_a_setting(workdir, settings):
    experiment = plan_with_texts(
        workdir, TEXTS, lm={"ngram": {"order": 2, "unit": "token"}}, decode={"search": "prefix"}, **settings
    )
    tokenizer = Tokenizer.load(build_stage(experiment, experiment.model.tokenizer))
    assert set(TAGS) <= set(tokenizer.get_vocabulary())
    ngram = NgramModel.load(build_stage(experiment, experiment.model.ngram[0]) / NGRAM_FILE)
    assert "[noise]" in ngram.vocabulary and "[" not in ngram.vocabulary


def test_a_corpus_without_tags_is_planned_at_the_baseline(workdir):
    stage = plan_with_texts(workdir, ["a", "b", "word[s]", "a < b"]).model.tokenizer
    assert stage.settings["has_tags"] is stage.spec.arguments["has_tags"].baseline


def test_a_tag_is_not_a_language_of_a_multitask_model():
    symbols = list_symbols(["eng"], [])
    trained = Tokenizer.train(TEXTS, CHARACTERS, symbols, [*TAGS, "<eng>"])
    adapted = trained.with_tags(["<cough>"])
    assert list(trained.symbols) == list(adapted.symbols) == symbols
    assert adapted.encode_as_pieces("a<cough><unk>") == ["a", "<cough>", "<unk>"]


@pytest.mark.parametrize("token_type", ["char", "unigram", "bpe"])
def test_fine_tuning_adds_new_tags_and_not_their_letters(token_type):
    pretrained = Tokenizer.train(["ab ba"], TokenSettings(type=token_type))
    adapted, _ = adapt_tokenizer(pretrained, TEXTS, TAGS)
    assert set(adapted.get_vocabulary()) - set(pretrained.get_vocabulary()) == set(TAGS)


def test_phonemes_keep_tags(tmp_path):
    (tmp_path / "words.txt").write_text("one w ʌ n\n")
    text = "one <unk> one[noise]"
    dictionary = PhonemeSettings(dictionary=str(tmp_path / "words.txt"))
    assert phonemize([text], dictionary)[text] == ("wʌn <unk> wʌn [noise]", False, ())
    english = PhonemeSettings(espeak="en-us")
    assert phonemize([text], english)[text].phonemes == "wˈʌn <unk> wˈʌn [noise]"
    assert "nˈɔɪz" in phonemize([text], english, keeps_tags=False)[text].phonemes


def export_with_tags(directory, tags):
    tokenizer = Tokenizer.train(TEXTS, CHARACTERS, tags=tags)
    model = make_tiny_model(len(tokenizer))
    write_pack(Bundle(BundleSettings(text={}, model=model.settings), tokenizer, model), directory)
    return tokenizer


def test_an_espnet_pack_lists_the_unk_tag_once_and_loads_again(tmp_path):
    tokenizer = export_with_tags(tmp_path, TAGS)
    token_list = yaml.safe_load((tmp_path / PACK_PATHS["config"]).read_text())["token_list"]
    assert len(set(token_list)) == len(token_list) == len(tokenizer)
    assert load_bundle(tmp_path).tokenizer.encode(TEXTS) == tokenizer.encode(TEXTS)
    with pytest.raises(UserError, match="ESPnet reserves <blank>"):
        export_with_tags(tmp_path, ["<blank>"])
