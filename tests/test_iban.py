"""The Iban corpus, in the layouts of OpenSLR's archive and of its authors' repository."""

import pytest
import yaml
from support import ROOT
from support.corpus import encode_wav, make_tar, make_tone, write_tree
from support.stages import build_stage
from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table

pytestmark = pytest.mark.usefixtures("workdir")

TEXTS_BY_SPLIT = {
    "train": {"ibf_002_001": "iya madah ka", "ibm_001_010": "undang2 nya"},
    "valid": {"ibf_010_001": "pagi tadi", "ibm_010_002": "selamat malam"},
    # Kaldi scores a hyphenated word as one.
    "test": {"ibf_001_001": "bala anak-anak", "ibm_005_010": "pukul sepuluh"},
}
OPENSLR_PATHS = "data/train/text", "data/dev/text"
GITHUB_PATHS = "data/train/train_text", "data/test/test_text"


def make_iban_files(transcript_paths, prefix=""):
    files = {"lang/dict/lexicon.txt": b"<UNK>\tSIL\niya\ti j a\n"}
    published_texts = TEXTS_BY_SPLIT["train"] | TEXTS_BY_SPLIT["valid"], TEXTS_BY_SPLIT["test"]
    for path, texts in zip(transcript_paths, published_texts, strict=True):
        files[path] = "".join(f"{name}  {text}  \n" for name, text in texts.items()).encode()
        files |= {f"data/wav/{name[:7]}/{name}.wav": encode_wav(make_tone(0.3)) for name in texts}
    return {prefix + name: content for name, content in files.items()}


def build_split(source, split):
    config = Config({"sources": {"iban": str(source)}, "recipes": {"iban": {"corpus": {"train_parts": 1}}}})
    experiment = Planner(config).get_experiment("iban", "iba")
    return build_stage(experiment, experiment.data.plan_split(split).manifest)


@pytest.mark.parametrize(
    "files",
    [
        {"iban.tar.gz": make_tar(make_iban_files(OPENSLR_PATHS), "w:gz")},
        {"iban.tar.gz": make_tar(make_iban_files(GITHUB_PATHS, "iban-master/"), "w:gz")},
        make_iban_files(GITHUB_PATHS),
    ],
    ids=["OpenSLR's archive", "GitHub's archive", "GitHub's directory"],
)
def test_each_distribution_gives_the_same_splits_of_whole_speakers(workdir, files):
    source = write_tree(workdir / "corpus", files)
    for split, texts in TEXTS_BY_SPLIT.items():
        directory = build_split(source, split)
        rows = read_table(directory / "manifest.parquet")[["id", "speaker", "text", "samples"]]
        assert rows.to_numpy().tolist() == [[name, name[:7], text, 4800] for name, text in texts.items()]
        assert read_table(directory / "rejected.parquet").empty


def test_a_missing_transcript_file_is_reported_with_both_of_its_paths(workdir):
    source = write_tree(workdir / "corpus", make_iban_files(("data/train/text", "data/other/text")))
    with pytest.raises(UserError, match="lacks data/dev/text or data/test/test_text, which iba test needs"):
        build_split(source, "test")


def test_the_scores_are_planned_with_a_note_on_the_lexicon(workdir):
    source = write_tree(workdir / "corpus", make_iban_files(GITHUB_PATHS))
    experiment = Planner(Config({"sources": {"iban": str(source)}})).get_experiment("iban", "iba")
    settings = experiment.evaluation.plan_score("test").settings
    assert settings["word_list_names"] == ["the corpus's lang/dict/lexicon.txt"]


def test_the_iban_variants_of_the_kathbath_recipes_get_equal_training():
    config = Config(yaml.safe_load((ROOT / "benchmarks/kathbath_on_iban.yaml").read_text()))
    for name in ("full", "reduced"):
        slow, fast = (config.get_recipe(name + suffix, "iba") for suffix in ("", "-fast"))
        assert (slow.corpus, slow.tokens, slow.average) == (fast.corpus, fast.tokens, fast.average)
        assert (slow.train.epochs, slow.train.batch_s) == (fast.train.epochs, fast.train.batch_s)
