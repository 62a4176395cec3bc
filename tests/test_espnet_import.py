"""Importing ESPnet's models, and rejecting those that voxmake does not implement."""

import os
import shutil
import zipfile

import pytest
import torch
import voxmake
import yaml
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support.an4 import (
    ESPNET_MODEL_NAMES,
    EXPERIMENT_DIRECTORY,
    get_espnet_model_path,
    read_an4_test_set,
    read_espnet_transcripts,
)
from voxmake.espnet import Speech2Text
from voxmake.models.importers.loading import load_bundle
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError

WEIGHTS_PATH = f"{EXPERIMENT_DIRECTORY}/valid.acc.ave_5best.pth"
SENTENCEPIECE_PATH = "data/en_token_list/bpe_unigram100/bpe.model"


@pytest.fixture
def model_directory(tmp_path):
    """A writable copy of ESPnet's Conformer."""
    copy = shutil.copytree(
        get_espnet_model_path("conformer"), tmp_path / "model", copy_function=shutil.copyfile
    )
    for directory, _, _ in os.walk(copy):
        os.chmod(directory, 0o755)  # noqa: PTH101
    return copy


def edit_config(model_directory, **overrides):
    path = model_directory / EXPERIMENT_DIRECTORY / "config.yaml"
    config = yaml.safe_load(path.read_text())
    for key, value in overrides.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    path.write_text(yaml.safe_dump(config))


def assert_has_conformer_weights(bundle):
    torch.testing.assert_close(
        bundle.model.state_dict(), load_bundle(get_espnet_model_path("conformer")).model.state_dict()
    )


@pytest.mark.parametrize("name", ESPNET_MODEL_NAMES)
@pytest.mark.parametrize(
    ("search", "batch_s"),
    [
        ("greedy", 0.1),
        ("greedy", 20),
        ("greedy", 900),
        ("joint", 120),
        *(pytest.param("joint", size, marks=pytest.mark.slow) for size in (0.1, 20, 900)),
    ],
)
def test_all_130_an4_transcripts_match_espnet(name, search, batch_s):
    waveforms, _ = read_an4_test_set()
    transcripts = voxmake.load(get_espnet_model_path(name), "cpu").transcribe(
        list(waveforms.values()), search=search, batch_s=batch_s
    )
    assert len(transcripts) == 130
    assert dict(zip(waveforms, map(str, transcripts), strict=True)) == read_espnet_transcripts(name, search)


def test_an_espnet_script_needs_only_its_import_changed():
    (utterance_id, speech), source = (
        next(iter(read_an4_test_set()[0].items())),
        get_espnet_model_path("ebranchformer"),
    )
    speech2text = Speech2Text(
        source / EXPERIMENT_DIRECTORY / "config.yaml",
        source / WEIGHTS_PATH,
        ctc_weight=0.3,
        lm_weight=0.0,
        nbest=2,
    )
    (text, tokens, ids, hypothesis), second_best = speech2text(speech)
    assert (
        text.split()
        == read_espnet_transcripts("ebranchformer", "joint")[utterance_id].split()
        == "".join(tokens).replace("▁", " ").split()
    )
    assert hypothesis.yseq.tolist() == [99, *ids, 99]
    assert hypothesis.score > second_best[3].score
    with pytest.raises(UserError, match="does not implement ngram_file='lm', streaming=True"):
        Speech2Text.from_pretrained(source, ngram_file="lm", streaming=True, lm_file=None)


def test_an_imported_tokenizer_matches_the_original_and_keeps_none_of_its_paths():
    tokenizer, texts = (
        load_bundle(get_espnet_model_path("conformer")).tokenizer,
        list(read_an4_test_set()[1].values()),
    )
    original = SentencePieceProcessor(str(get_espnet_model_path("conformer") / SENTENCEPIECE_PATH))
    assert [
        list(map(tokenizer.get_piece, token_ids)) for token_ids in tokenizer.encode(texts)
    ] == original.encode(texts, out_type=str)
    assert b".txt" in (get_espnet_model_path("conformer") / SENTENCEPIECE_PATH).read_bytes()
    assert b".txt" not in tokenizer.model


def test_a_character_list_keeps_spaces_and_symbols():
    tokenizer = Tokenizer.from_vocabulary(["▁", "क", "ि", "<noise>"], "char")
    assert tokenizer.encode(["कि <noise>?"]) == [[3, 4, 2, 5, 1]]
    assert tokenizer.decode([3, 4, 2, 3]) == "कि क"


def test_a_zip_and_an_imported_bundle_hold_the_same_model(tmp_path, model_directory, voxmake_command):
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "model")
    voxmake_command("import", archive, tmp_path / "bundle")
    assert_has_conformer_weights(load_bundle(tmp_path / "bundle"))
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "bundle").iterdir())
    assert "exists" in voxmake_command("import", archive, tmp_path / "bundle", fails=True)[1]


def test_paths_from_the_training_machine_are_resolved_within_the_model_directory(model_directory):
    edit_config(model_directory, bpemodel=f"/home/someone/egs2/an4/asr1/{SENTENCEPIECE_PATH}")
    (model_directory / EXPERIMENT_DIRECTORY / "valid.acc.ave.pth").symlink_to("not packed.pth")
    (model_directory / EXPERIMENT_DIRECTORY / "3epoch.pth").touch()
    assert_has_conformer_weights(load_bundle(model_directory))


@pytest.mark.parametrize("cache_directory", ["/home/me/zoo/snapshots/1a2b", "C:\\Users\\me\\zoo", "zoo/1a2b"])
def test_a_token_that_the_model_zoo_rewrote_as_a_path_is_restored(model_directory, cache_directory):
    expected = load_bundle(model_directory).tokenizer.get_vocabulary()
    sentencepiece_model = ModelProto.FromString((model_directory / SENTENCEPIECE_PATH).read_bytes())
    next(entry for entry in sentencepiece_model.pieces if entry.piece == expected[5]).piece = "exp"
    (model_directory / SENTENCEPIECE_PATH).write_bytes(sentencepiece_model.SerializeToString())
    # ESPnet's recipes also add symbols that SentencePiece does not know.
    expected[5:7] = "exp", "[noise]"
    tokens = [f"{cache_directory}/exp" if token == "exp" else token for token in expected]
    edit_config(model_directory, token_list=["<blank>", "<unk>", *tokens, "<sos/eos>"])
    assert load_bundle(model_directory).tokenizer.get_vocabulary() == expected


def test_options_that_do_not_affect_espnets_output_are_accepted(model_directory):
    expected = load_bundle(model_directory).model
    edit_config(
        model_directory,
        decoder="rnn",
        decoder_conf={"rnn_type": "lstm"},
        model_conf={"ctc_weight": 1.0},
        ctc_conf={"dropout_rate": 0.1},
        frontend_conf={"fmax": 8000},
        cleaner="tacotron",
    )
    actual = load_bundle(model_directory).model
    assert actual.decoder is None
    torch.testing.assert_close(actual.ctc.state_dict(), expected.ctc.state_dict())


def test_global_normalization_without_norm_vars_only_subtracts_the_mean(tmp_path):
    source = get_espnet_model_path("ebranchformer")
    config = yaml.safe_load((source / EXPERIMENT_DIRECTORY / "config.yaml").read_text())
    config |= {"normalize_conf": {"norm_vars": False}, "bpemodel": str(source / SENTENCEPIECE_PATH)}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "model.pth").symlink_to(source / WEIGHTS_PATH)
    normalized, _ = load_bundle(tmp_path).model.normalize(torch.ones(80), None)
    torch.testing.assert_close(normalized, 1 - torch.load(source / WEIGHTS_PATH)["normalize.mean"].float())


def test_a_directory_with_several_models_requires_a_weights_path(model_directory):
    shutil.copytree(model_directory / EXPERIMENT_DIRECTORY, model_directory / "exp/other")
    with pytest.raises(UserError, match=r"several models.*exp/other/config.yaml"):
        load_bundle(model_directory)
    assert_has_conformer_weights(load_bundle(model_directory / WEIGHTS_PATH))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"encoder": "transformer", "preencoder": "sinc"}, "preencoder: 'sinc'; encoder: 'transformer'"),
        (
            {"encoder_conf": {"zero_triu": True, "brand_new": 1}},
            "encoder_conf.brand_new; encoder_conf.zero_triu: True",
        ),
        ({"encoder_conf": {"input_layer": "conv2d6"}}, "encoder_conf.input_layer: 'conv2d6'"),
        ({"frontend_conf": {"fmax": 7600}}, "frontend_conf.fmax: 7600"),
        ({"frontend_conf": {"frontend_conf": {"use_wpe": True}}}, "frontend_conf.use_wpe"),
        ({"decoder": "rnn"}, "decoder: 'rnn'"),
        ({"decoder": "transducer", "model_conf": {"ctc_weight": 1.0}}, "decoder: 'transducer'"),
        ({"encoder_conf": {"max_pos_emb_len": 100}}, "max_pos_emb_len: 100"),
        ({"normalize_conf": {"norm_means": False}}, "norm_means: False"),
        ({"frontend_conf": {"fs": "8k"}}, "mel filter bank"),
        ({"token_type": "phn"}, "token_type: 'phn'"),
        ({"version": "0.10.6"}, "normalize_conf.norm_vars"),
        ({"version": "202204"}, "22 April 2022 or later, set version: '202205'"),
        ({"encoder_conf": {"num_blocks": 3}}, "holds encoder.encoders.3"),
        ({"encoder_conf": {"num_blocks": 5}}, "lacks encoder.encoders.4"),
        ({"encoder_conf": {"num_blocks": 10**9}}, "too small"),
        ({"encoder_conf": {"linear_units": 128}}, "does not fit the config"),
    ],
)
def test_an_unsupported_config_is_rejected_with_the_reason(model_directory, overrides, message):
    edit_config(model_directory, **overrides)
    with pytest.raises(UserError, match=message):
        load_bundle(model_directory)


def test_an_unsupported_file_in_meta_yaml_is_rejected(model_directory):
    files = {
        "files": {"asr_model_file": WEIGHTS_PATH, "s2t_model_file": "s2t.pth"},
        "yaml_files": {"asr_train_config": f"{EXPERIMENT_DIRECTORY}/config.yaml"},
    }
    (model_directory / "meta.yaml").write_text(yaml.safe_dump(files))
    with pytest.raises(UserError, match="lists s2t_model_file"):
        load_bundle(model_directory)


class FileCreatingPickle:
    def __reduce__(self):
        return open, ("created", "w")


def test_loading_runs_no_code_from_weights_or_config(model_directory, workdir):
    torch.save(
        {"weights": torch.zeros(10**6), "payload": FileCreatingPickle()}, model_directory / WEIGHTS_PATH
    )
    with pytest.raises(UserError, match="could run code"):
        load_bundle(model_directory)
    (model_directory / EXPERIMENT_DIRECTORY / "config.yaml").write_text(
        "encoder: !!python/object/apply:builtins.open [created, w]"
    )
    with pytest.raises(UserError, match="not valid YAML"):
        load_bundle(model_directory)
    assert not (workdir / "created").exists()


def test_a_zip_file_with_an_extreme_compression_ratio_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("model.pth", bytes(101_000_000))
    with pytest.raises(UserError, match="would unpack to over"):
        load_bundle(tmp_path / "bomb.zip")
