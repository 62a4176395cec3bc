"""Exporting to ONNX, ESPnet packs and Kaldi data directories."""

import json
import shutil
from itertools import groupby

import numpy as np
import pytest
import soundfile
import torch
import voxmake
from support import ROOT
from support.an4 import get_espnet_model_path, read_an4_test_set, read_espnet_transcripts
from support.bundles import save_bundle, save_random_bundle
from support.corpus import make_kathbath_files, write_tree
from support.models import make_noise, make_tiny_model
from support.stages import build_stage, plan_experiment
from support.upstreams import save_tiny_upstream
from voxmake.data.utterances import UtteranceSet
from voxmake.models.importers.huggingface import read_upstream
from voxmake.models.importers.loading import load_bundle
from voxmake.pipeline.stages import publish


def create_onnx_session(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path)


def run_onnx(session, waveforms):
    audio, lengths = UtteranceSet.from_arrays(waveforms).read_padded(range(len(waveforms)))
    return session.run(None, {"audio": audio.numpy(), "lengths": lengths.numpy()})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conformer", "ebranchformer"])
def test_onnxruntime_transcripts_match_espnet_at_any_batch_size(tmp_path, voxmake_command, name):
    path = tmp_path / "model.onnx"
    voxmake_command("export", get_espnet_model_path(name), path)
    session, (waveforms_by_id, _) = create_onnx_session(path), read_an4_test_set()
    tokens = json.loads(session.get_modelmeta().custom_metadata_map["tokens"])
    waveforms, texts = list(waveforms_by_id.values()), []
    for batch in (waveforms[:1], waveforms[1:9], waveforms[9:]):
        for log_probs, frame_count in zip(*run_onnx(session, batch), strict=True):
            decoded_tokens = (tokens[token_id] for token_id, _ in groupby(log_probs[:frame_count].argmax(-1)))
            texts.append(" ".join("".join(decoded_tokens).replace("▁", " ").split()))
    assert dict(zip(waveforms_by_id, texts, strict=True)) == read_espnet_transcripts(name, "greedy")
    assert str(ROOT).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    "block",
    [
        "e_branchformer",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gated_conv", "separable_conv", "context_conv")
        ),
    ],
)
def test_onnx_output_matches_pytorch_from_one_frame_to_30_seconds(tmp_path, voxmake_command, block):
    directory = save_random_bundle(tmp_path / "model", block=block)
    voxmake_command("export", directory, tmp_path / "model.onnx")
    session, model = create_onnx_session(tmp_path / "model.onnx"), load_bundle(directory).model
    for waveforms in (make_noise(0.07), make_noise(30, 0.3)):
        encoded, encoder_lengths = model.encode(
            *UtteranceSet.from_arrays(waveforms).read_padded(range(len(waveforms)))
        )
        log_probs, onnx_lengths = run_onnx(session, waveforms)
        assert onnx_lengths.tolist() == encoder_lengths.tolist()
        np.testing.assert_allclose(
            log_probs[-1, : encoder_lengths[-1]],
            model.compute_ctc_log_probs(encoded)[-1, : encoder_lengths[-1]].detach(),
            atol=5e-3,
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [True, False])
def test_onnx_output_matches_pytorch_for_an_upstream(tmp_path, voxmake_command, is_frozen):
    directory = save_tiny_upstream(tmp_path / "source", with_head=True)
    bundle = load_bundle(directory)
    if is_frozen:
        info, upstream = read_upstream(directory, None, None)
        model = make_tiny_model(len(bundle.tokenizer), upstream={"fetched": info}, normalize="utterance")
        model.load_upstream(upstream.state_dict())
        directory = save_bundle(tmp_path / "frozen", model, bundle.tokenizer)
        bundle = load_bundle(directory)
    voxmake_command("export", directory, tmp_path / "model.onnx")
    waveforms = make_noise(4, 0.7)
    encoded, encoder_lengths = bundle.model.encode(*UtteranceSet.from_arrays(waveforms).read_padded(range(2)))
    log_probs, _ = run_onnx(create_onnx_session(tmp_path / "model.onnx"), waveforms)
    expected = bundle.model.compute_ctc_log_probs(encoded).detach()
    np.testing.assert_allclose(
        log_probs[1, : encoder_lengths[1]], expected[1, : encoder_lengths[1]], atol=5e-3
    )


@pytest.mark.parametrize("overrides", [{}, {"block": "conformer", "decoder": None}, {"normalize": "none"}])
def test_an_espnet_pack_round_trips(tmp_path, voxmake_command, overrides):
    directory, waveforms = save_random_bundle(tmp_path / "model", **overrides), make_noise(0.4, 1)
    voxmake_command("export", directory, tmp_path / "pack")
    before, after = (voxmake.load(path, "cpu") for path in (directory, tmp_path / "pack"))
    batch = UtteranceSet.from_arrays(waveforms).read_padded([0, 1])
    torch.testing.assert_close(before.model.encode(*batch), after.model.encode(*batch), atol=1e-4, rtol=0)
    assert list(map(str, before.transcribe(waveforms, search="prefix", vad=False))) == list(
        map(str, after.transcribe(waveforms, search="prefix", vad=False))
    )


def test_exporting_a_block_that_espnet_lacks_fails_and_leaves_no_file(tmp_path, voxmake_command):
    directory = save_random_bundle(tmp_path / "model", block="gated_conv")
    assert (
        "no encoder of gated_conv"
        in voxmake_command("export", directory, tmp_path / "pack.zip", fails=True)[1]
    )
    assert list(tmp_path.iterdir()) == [directory]


def test_a_prepared_split_is_exported_as_a_kaldi_directory(workdir, voxmake_command):
    experiment = plan_experiment(
        write_tree(workdir / "corpus", make_kathbath_files()), corpus={"test_sets": ["test"]}
    )
    publish.run(
        build_stage(experiment, experiment.evaluation.summary), workdir / "results/changed/hindi/.origin-data"
    )
    voxmake_command("export", "results/changed/hindi/train", "data")
    shutil.rmtree("results/store/shard")
    files = {
        name: [line.split(" ", 1) for line in (workdir / "data" / name).read_text().splitlines()]
        for name in ("wav.scp", "text", "utt2spk", "spk2utt", "utt2dur")
    }
    ids = [name for name, _ in files["text"]]
    assert len(ids) == 8
    assert ids == sorted(ids) == [name for name, _ in files["wav.scp"]]
    # Kaldi requires that utterance order and speaker order agree.
    assert files["utt2spk"] == [
        [name, speaker] for speaker, names in files["spk2utt"] for name in names.split()
    ]
    assert [soundfile.info(path).duration for _, path in files["wav.scp"]] == [
        float(duration) for _, duration in files["utt2dur"]
    ]
    assert (
        "Did you mean 'test'"
        in voxmake_command("export", "results/changed/hindi/tset", "other", fails=True)[1]
    )
