"""`lm.words`, and the n-gram and the search that `decode.search: auto` chooses."""

import gzip
import random
from pathlib import Path

import pytest
import torch
from support.corpus import make_kathbath_archives, make_kathbath_files, write_tree
from support.stages import build_stage, plan_experiment, read_tsv_rows
from voxmake.config.data import TextSettings, TokenSettings
from voxmake.config.loading import Config
from voxmake.data.lm_text import WORD_LIST_NAME, read_sentences
from voxmake.models.bundle import Bundle
from voxmake.models.ngram.model import NgramModel
from voxmake.pipeline.stages import word_list
from voxmake.pipeline.stages._ngram_unit import choose_unit
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError

TRANSCRIPTS = ["the quick brown fox's sea-side café"]


def read_word_list(directory, content, name="words.txt", token_type="char", transcripts=TRANSCRIPTS, **text):
    Tokenizer.train(transcripts, TokenSettings(type=token_type)).save(directory)
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    word_list.run([], directory, str(directory / name), TextSettings(**text), None, "en", 1, directory)
    return read_sentences(directory, WORD_LIST_NAME)


@pytest.mark.parametrize(
    "content",
    [
        "café\nread\nsea-fox\n",
        "\ufeffcafe\u0301\r\n\r\n  read \r\nsea-fox\r\nread",
        "<sil>\tSIL\n<UNK>\tSPN\n!SIL sil\n#0 #0\n[noise] nsn\ncafé\tk a f e\nread\tr i d\nsea-fox s i",
        ";;; comment\nCAFÉ  K AE0 F EY1\nREAD  R IY1 D\nREAD(2)  R EH1 D\nSEA-FOX  S IY1\n",
        "3\ncafé/MS\nread/AZG po:verb\nsea-fox\n",
        "# counts\n    120 read\n     11 café\n      2 sea-fox\n",
        '1,"read",120\n2,café,11\n3;sea-fox;2\n',
        "read café\t12\nsea-fox\t1\nдом\t1\n",
    ],
)
def test_each_form_of_a_list_gives_the_same_words(tmp_path, content):
    assert read_word_list(tmp_path, content) == ["café", "read", "sea-fox"]


def test_an_upper_case_list_also_gives_lower_case_words_for_mixed_case_transcripts(tmp_path):
    transcripts = ["The BBC has a cab", "A Cab"]
    assert read_word_list(tmp_path, "CAB\n", transcripts=transcripts) == ["CAB", "cab"]
    assert read_word_list(tmp_path, "CAB\nthe\n", transcripts=[*transcripts, "at"]) == ["CAB", "the"]


def test_a_compressed_list_is_cleaned_like_the_transcripts(tmp_path):
    content = gzip.compress(b"Sea-Fox\nfox's.\n")
    words = read_word_list(tmp_path, content, "words.gz", lowercase=True, strip_punctuation=True)
    assert words == ["fox", "fox's", "sea"]


@pytest.mark.parametrize(
    ("content", "token_type", "message"),
    [
        ("12\n<UNK>\n", "char", r"words\.txt, in lm\.words, has no words"),
        ("дом\nкот\nfox\n", "char", r"covers only 1 of the 3 lines in .*words\.txt"),
        ("café\n".encode("latin-1"), "char", r"words\.txt, line 1, is not UTF-8"),
        ("noun,fox\nverb,read\n" * 10, "char", "20 entries but only 2 distinct words, such as noun"),
        ("fox\n", "word", "tokens are whole words"),
    ],
)
def test_an_unusable_list_is_rejected_by_name(tmp_path, content, token_type, message):
    with pytest.raises(UserError, match=message):
        read_word_list(tmp_path, content, token_type=token_type)


@pytest.mark.parametrize("is_archive", [False, True])
def test_listed_words_share_the_probability_of_unseen_words(workdir, is_archive):
    files = make_kathbath_files()
    transcript_directory = next(name for name in files if name.endswith(".txt")).partition("/")[0]
    files[f"{transcript_directory}/dict/lexicon.txt"] = "नाना n a n a\nघर g h a r\n".encode()
    source = write_tree(workdir / "corpus", make_kathbath_archives(files) if is_archive else files)
    Path("mine.txt").write_text("मेरी\n")

    def plan_lm(*words):
        return plan_experiment(source, lm={"words": words, "ngram": {"unit": "auto"}})

    experiment = plan_lm("mine.txt", "corpus:dict/lexicon.txt")
    ngram = NgramModel.load(build_stage(experiment, experiment.model.ngram[0]) / "ngram.safetensors")
    probs = dict(zip(ngram.vocabulary, ngram.compute_distributions(torch.tensor([2]))[0].exp(), strict=True))
    assert probs["घर"] > probs["नाना"] == probs["मेरी"] > 0
    assert sum(probs.values()) == pytest.approx(1)

    Path("mine.txt").write_text("मेरे\n")
    edited = plan_lm("mine.txt", "corpus:dict/lexicon.txt")
    assert edited.model.ngram[0].path != experiment.model.ngram[0].path
    assert edited.model.train.path == experiment.model.train.path
    with pytest.raises(UserError, match=r"lm\.words names dict/other\.txt, and .* has 0 such files"):
        missing = plan_lm("corpus:dict/other.txt")
        build_stage(missing, missing.model.ngram[0])


@pytest.mark.parametrize(("separator", "expected"), [(" ", ("word", 3)), ("", ("token", 6))])
def test_the_unit_follows_the_text(separator, expected):
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefgh", k=7)) for _ in range(60)]
    sentences = [separator.join(generator.choices(words, k=5)) for _ in range(110)]
    tokenizer = Tokenizer.train([*sentences, "a b"], TokenSettings(type="char"))
    chosen = choose_unit(sentences[10:], sentences[:10], 3, tokenizer)
    assert (chosen.unit, chosen.order) == expected


def resolve_quick(**changes):
    splits = {"train": "train.csv", "test": "test.csv"}
    recipes = {"mine": {"extends": "quick", "corpus": {"splits": splits}} | changes}
    return Config({"recipes": recipes}).get_recipe("mine", "und")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("auto", True, "auto")),
        ({"model": {"from": "bundle"}}, ("auto", True, "auto")),
        ({"lm": {"words": ["words.txt"], "text": ["text.txt"]}}, ("auto", True, "auto")),
        ({"lm": {"ngram": {"unit": "token"}}}, ("auto", True, "token")),
        ({"lm": {"ngram": {"arpa": "lm.arpa"}}}, ("auto", True, "token")),
        ({"lm": {"transformer": {}}}, ("auto", True, None)),
        ({"lm": {"ngram": None}}, ("greedy", False, None)),
        ({"decode": {"search": "greedy"}}, ("greedy", False, None)),
        ({"decode": {"search": "prefix"}}, ("prefix", False, None)),
        ({"decode": {"tune": False}}, ("greedy", False, None)),
        ({"decode": {"tune": False}, "lm": {"ngram": {}}}, ("prefix", False, "auto")),
        ({"model": {"from": "bundle"}, "corpus": {"splits": {"test": "test.csv"}}}, ("greedy", False, None)),
    ],
)
def test_quick_adds_an_ngram_and_tuning_unless_the_recipe_excludes_them(changes, expected):
    recipe = resolve_quick(**changes)
    assert (recipe.decode.search, recipe.decode.tune, recipe.lm.ngram and recipe.lm.ngram.unit) == expected


@pytest.mark.parametrize(
    ("lm", "message"),
    [
        ({"words": ["a.txt"], "ngram": {"unit": "token"}}, "needs an n-gram of words"),
        ({"words": ["corpus:/a.txt"]}, "needs a relative path"),
    ],
)
def test_invalid_word_list_settings_are_rejected(lm, message):
    with pytest.raises(UserError, match=message):
        resolve_quick(lm=lm)


def test_the_automatic_search_is_stored_in_the_bundle_and_decodes_as_it_was_tuned(workdir):
    source = write_tree(workdir / "corpus", make_kathbath_files())
    experiment = plan_experiment(source, decode={"search": "auto"})
    directory = build_stage(experiment, experiment.model.bundle)
    best, without_lm, *others = read_tsv_rows(directory / "tuning.tsv")
    assert (without_lm["search"], without_lm["ngram_weight"]) == ("greedy", "0.00")
    assert float(best["wer"]) == min(float(row["wer"]) for row in (best, without_lm, *others))
    stored = Bundle.load(directory).decode_settings
    assert (stored.search, stored.ngram_weight) == (best["search"], float(best["ngram_weight"]))
    scores = build_stage(experiment, experiment.evaluation.plan_score("valid"))
    assert read_tsv_rows(scores / "cer.tsv")[0]["err"] == best["cer"]
