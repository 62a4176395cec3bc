"""Fine-tuning: starting from a trained model, changing its vocabulary and freezing modules."""

import shutil

import pytest
import torch
import voxmake
from support import get_data_path
from support.an4 import compute_wer, get_espnet_model_path, read_an4_test_set, read_espnet_transcripts
from support.bundles import save_random_bundle
from support.corpus import make_kathbath_files, write_tree
from support.stages import build_stage, plan_experiment, read_tsv_rows
from voxmake.config.loading import Config
from voxmake.inference.recognizer import Recognizer
from voxmake.models.bundle import Bundle
from voxmake.models.importers.loading import load_bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.training.finetune import load_pretrained_weights
from voxmake.utils.errors import UserError


def plan_an4_finetuning(**train):
    recipe = {
        "extends": "an4-base",
        "model": {"from": str(get_espnet_model_path("ebranchformer"))},
        "train": train,
        "average": {"best": 2},
    }
    return plan_experiment(get_data_path("an4.tar.gz"), language="en", **recipe)


def decode_test_set(experiment):
    lines = (
        (build_stage(experiment, experiment.evaluation.plan_score("test")) / "hyp.txt")
        .read_text()
        .splitlines()
    )
    return {utterance_id: " ".join(words) for utterance_id, *words in map(str.split, lines)}


@pytest.mark.slow
def test_finetuning_for_zero_steps_keeps_the_transcripts(workdir):
    assert decode_test_set(plan_an4_finetuning(max_steps=0)) == read_espnet_transcripts(
        "ebranchformer", "greedy"
    )


@pytest.mark.slow
def test_finetuning_lowers_the_wer(workdir):
    before, after = (
        read_espnet_transcripts("ebranchformer", "greedy"),
        decode_test_set(plan_an4_finetuning(epochs=6)),
    )
    assert compute_wer(read_an4_test_set()[1], after) < compute_wer(read_an4_test_set()[1], before) - 3


def test_token_weights_follow_their_tokens_and_new_tokens_are_logged(caplog):
    source = load_bundle(get_espnet_model_path("conformer"))
    tokenizer = Tokenizer.from_vocabulary([*reversed(source.tokenizer.get_vocabulary()), "Ö"], "char")
    model = AsrModel(source.settings.model, len(tokenizer)).eval()
    with caplog.at_level("INFO"):
        load_pretrained_weights(model, tokenizer, source)
    assert caplog.text.rstrip().endswith(": Ö")
    for name in ("ctc.weight", "ctc.bias", "decoder.embedding.weight", "decoder.output.weight"):
        source_weight, weight = source.model.get_parameter(name), model.get_parameter(name)
        assert torch.equal(weight[2:-2].flip(0), source_weight[2:-1])
        assert torch.equal(weight[[0, 1, -1]], source_weight[[0, 1, -1]])
    waveforms = list(read_an4_test_set()[0].values())[:10]
    remapped = Recognizer(Bundle(source.settings, tokenizer, model), torch.device("cpu"))
    original = voxmake.load(get_espnet_model_path("conformer"), "cpu")
    assert list(map(str, remapped.transcribe(waveforms, beam=4, vad=False))) == list(
        map(str, original.transcribe(waveforms, beam=4, vad=False))
    )


@pytest.fixture
def corpus(workdir):
    save_random_bundle(workdir / "start", block="conformer")
    return write_tree(workdir / "corpus", make_kathbath_files())


def test_a_new_vocabulary_trains_while_frozen_modules_and_statistics_are_unchanged(corpus):
    model_settings = {"from": "start", "encoder": {"dropout": 0.3}}
    experiment = plan_experiment(
        corpus,
        model=model_settings,
        tokens={"type": "char"},
        train={"freeze": ["encoder.sub*", "encoder.blocks.0"]},
    )
    pretrained, finetuned = (
        load_bundle("start"),
        Bundle.load(build_stage(experiment, experiment.model.bundle)),
    )
    assert "ह" in finetuned.tokenizer.get_vocabulary()
    assert finetuned.settings.model.encoder.dropout == 0.3
    before, after = pretrained.model.state_dict(), finetuned.model.state_dict()
    unchanged_names = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged_names >= {
        name for name in before if name.startswith(("normalize", "encoder.sub", "encoder.blocks.0"))
    }
    assert (
        not {"encoder.blocks.1.convolution.batch_norm.running_mean", "encoder.blocks.1.attention.out.weight"}
        & unchanged_names
    )


def test_out_of_vocabulary_text_stops_the_run_with_a_hint(corpus, caplog):
    experiment = plan_experiment(corpus, model={"from": "start"})
    with pytest.raises(
        UserError, match=r"8 of 8 train utterances have text that the model cannot tokenize.*`tokens`"
    ):
        build_stage(experiment, experiment.model.labels)
    assert "the model has no token for" in caplog.text


def test_a_misspelled_freeze_pattern_is_rejected_with_a_suggestion(corpus):
    experiment = plan_experiment(
        corpus, model={"from": "start"}, tokens={}, train={"freeze": ["encoder.subsample"]}
    )
    with pytest.raises(UserError, match=r"Did you mean 'encoder\.subsampling'"):
        build_stage(experiment, experiment.model.train)


def test_a_pretrained_model_is_hashed_by_content_and_can_be_scored_without_training(corpus, workdir):
    def plan_scoring(path):
        return plan_experiment(corpus, model={"from": path}, train=None)

    shutil.copytree("start", "moved")
    save_random_bundle(workdir / "other")
    experiment = plan_scoring("start")
    assert (
        experiment.evaluation.plan_score("test").path
        == plan_scoring("moved").evaluation.plan_score("test").path
        != plan_scoring("other").evaluation.plan_score("test").path
    )
    assert (
        read_tsv_rows(build_stage(experiment, experiment.evaluation.plan_score("test")) / "wer.tsv")[0][
            "sentences"
        ]
        == "2"
    )


def test_a_model_that_changes_after_planning_is_not_stored_under_its_old_hash(corpus, workdir):
    experiment = plan_experiment(corpus, model={"from": "start"}, train=None)
    (stage,) = experiment.model.pretrained
    shutil.rmtree("start")
    save_random_bundle(workdir / "start")
    with pytest.raises(UserError, match="has changed since"):
        build_stage(experiment, stage)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"model": {"from": "a/b", "encoder": {"blocks": 3}}}, r"model\.encoder: Unknown key 'blocks'"),
        ({"train": None}, r"Only a recipe with model\.from"),
        ({"model": {"from": "a/b"}, "train": None, "tokens": {}}, "A new vocabulary needs training"),
    ],
)
def test_settings_that_could_have_no_effect_are_rejected(recipe, message):
    with pytest.raises(UserError, match=message):
        Config({"recipes": {"mine": {"extends": "an4-base", **recipe}}})
