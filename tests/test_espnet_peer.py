"""Against ESPnet itself, which tests/support/install-espnet installs in the directory ESPNET_PEER."""

import math
import os
import subprocess
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import torch
import voxmake
import yaml
from sentencepiece import SentencePieceTrainer
from support import require_dependency
from support.an4 import ESPNET_MODEL_NAMES, EXPERIMENT_DIRECTORY, get_espnet_model_path, read_an4_test_set
from support.bundles import save_random_bundle
from support.language import SENTENCES, make_peaked_lm, sample_english_sentences, write_arpa_file
from support.models import make_noise
from support.training import collate_utterances, read_batch
from voxmake.cli.export import export
from voxmake.config.data import PhonemeSettings
from voxmake.config.training import AugmentSettings, TrainSettings
from voxmake.data.labels import add_labels
from voxmake.data.multitask_dataset import create_multitask_split
from voxmake.data.stored_utterances import read_multitask_annotations
from voxmake.data.task_labels import add_task_labels
from voxmake.data.utterances import UtteranceSet
from voxmake.espnet import CTCSegmentation, Speech2Text, Speech2TextGreedySearch
from voxmake.models.importers.espnet.weights import get_espnet_names
from voxmake.models.importers.loading import load_bundle
from voxmake.models.ngram.arpa import read_arpa
from voxmake.text.phonemes import phonemize
from voxmake.text.symbols import split_prefix, strip_timestamps
from voxmake.training.loss import AsrLoss

pytestmark = pytest.mark.xdist_group("espnet")

TOKENS = ["<blank>", "<unk>", "<space>", *(chr(0x4E00 + number) for number in range(496)), "<sos/eos>"]
SMALL_ENCODER = {"output_size": 32, "linear_units": 48, "num_blocks": 2}
CONFORMER = {**SMALL_ENCODER, "macaron_style": True, "cnn_module_kernel": 7}
VARIANTS = {
    "kathbath": {
        "encoder_conf": {
            "output_size": 256,
            "num_blocks": 12,
            "linear_units": 1024,
            "cgmlp_linear_units": 1024,
        },
        "decoder_conf": {"num_blocks": 6, "linear_units": 2048},
    },
    "legacy 8x": {"encoder_conf": {"rel_pos_type": "legacy", "input_layer": "conv2d8"}, "normalize": None},
    "conformer 2x": {
        "encoder": "conformer",
        "encoder_conf": {**CONFORMER, "rel_pos_type": "latest", "input_layer": "conv2d2"},
        "frontend_conf": {"fs": "16k"},
    },
    "conformer legacy": {
        "encoder": "conformer",
        "encoder_conf": CONFORMER,
        "normalize": "utterance_mvn",
        "normalize_conf": {},
    },
}


@pytest.fixture(scope="module")
def run_espnet_jobs():
    """Yield a function that runs jobs in one process for all tests, because importing ESPnet is slow."""
    peer = Path(os.getenv("ESPNET_PEER", "no peer"))
    require_dependency(
        (peer / "ready").exists(), "ESPNET_PEER to name a directory made by tests/support/install-espnet"
    )
    command = [peer / "bin/python", "-P", Path(__file__).with_name("support") / "espnet_side.py"]

    def run_jobs(directory, jobs):
        torch.save(jobs, directory / "jobs.pt")
        print(directory, file=process.stdin, flush=True)
        output = "".join(takewhile(lambda line: line != f"finished {directory}\n", process.stdout))
        assert (directory / "results.pt").exists(), output
        return torch.load(directory / "results.pt")

    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        yield run_jobs
        process.kill()


def write_config(directory, overrides):
    source = get_espnet_model_path("ebranchformer")
    config = yaml.safe_load((source / EXPERIMENT_DIRECTORY / "config.yaml").read_text())
    config |= {"token_list": TOKENS, "token_type": "char", "specaug": None}
    config["model_conf"] |= {"ctc_weight": 0.3, "report_cer": False, "report_wer": False}
    config["normalize_conf"]["stats_file"] = str(source / config["normalize_conf"]["stats_file"])
    if "encoder" not in overrides:
        overrides = {
            **overrides,
            "encoder_conf": config["encoder_conf"] | SMALL_ENCODER | overrides["encoder_conf"],
        }
    directory.mkdir()
    (directory / "config.yaml").write_text(yaml.safe_dump(config | overrides))


def assert_close_relative_to_max(actual, expected, label):
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max(), label


def backward_in_float64(model, batch):
    """In float32, rounding flips a few subsampling ReLUs, which changes that gradient by up to 4e-3."""
    torch.set_default_dtype(torch.float64)
    try:
        with patch.object(torch.Tensor, "float", torch.Tensor.double):
            output = AsrLoss(model.double(), TrainSettings())(replace(batch, audio=batch.audio.double()))
        output.losses.sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)


def test_features_encoder_decoder_losses_and_gradients_match_espnet(tmp_path, run_espnet_jobs):
    rng = np.random.default_rng(0)
    waveforms = [read_an4_test_set()[0][name] for name in list(read_an4_test_set()[0])[:3]]
    labels = [rng.integers(2, 499, count).tolist() for count in (9, 3, 6)]
    arguments = {"waveforms": list(map(torch.tensor, waveforms)), "labels": list(map(torch.tensor, labels))}
    for name, overrides in VARIANTS.items():
        write_config(tmp_path / name, overrides)
    results = run_espnet_jobs(
        tmp_path, [("evaluate_random_asr_model", {"directory": name, **arguments}) for name in VARIANTS]
    )

    batch = collate_utterances(UtteranceSet.from_arrays(waveforms, labels))
    for name, (outputs, gradients) in zip(VARIANTS, results, strict=True):
        model = load_bundle(tmp_path / name).model
        assert name != "kathbath" or sum(parameter.numel() for parameter in model.parameters()) == 35_006_952
        features, _ = model.normalize(*model.frontend(batch.audio, batch.lengths))
        encoded, encoder_lengths = model.encode(batch.audio, batch.lengths)
        logits = model.decoder(
            torch.nn.functional.pad(batch.labels, (1, 0), value=model.eos_id), encoded, encoder_lengths
        )
        losses = AsrLoss(model, TrainSettings())(batch).losses
        for row, (*sequences, loss) in enumerate(outputs):
            for label, actual, expected in zip(
                ("features", "encoder", "decoder"), (features, encoded, logits), sequences, strict=True
            ):
                assert_close_relative_to_max(actual[row, : len(expected)], expected, f"{name}: {label}")
            assert_close_relative_to_max(losses[row], loss, f"{name}: loss")
        backward_in_float64(model, batch)
        espnet_names = get_espnet_names(model)
        for key, parameter in model.named_parameters():
            expected = torch.cat([gradients[espnet_name] for espnet_name in espnet_names[key]]).view_as(
                parameter
            )
            assert_close_relative_to_max(parameter.grad, expected, f"{name}: gradient of {key}")


OWSM_ROWS = [
    {"text": "<eng><asr> good morning", "text_ctc": "good morning", "text_prev": "<na>"},
    {"text": "<deu><st_eng> thank you", "text_ctc": "danke schön", "text_prev": "good morning"},
    {"text": "<deu><st_eng> next topic", "text_ctc": "<na>", "text_prev": "thank you very much"},
]


def write_owsm_config(directory):
    """Write a scaled-down version of the published config, and a SentencePiece model."""
    directory.mkdir()
    symbols = ["<na>", "<nolang>", "<eng>", "<deu>", "<asr>", "<st_eng>", "<0.00>", "<30.00>"]
    texts = ["good morning", "thank you very much", "next topic", "danke schön"]
    options = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "user_defined_symbols": symbols}
    SentencePieceTrainer.train(sentence_iterator=iter(texts), model_prefix=str(directory / "bpe"), **options)
    pieces = [line.split("\t")[0] for line in (directory / "bpe.vocab").read_text().splitlines()]
    asr_config = yaml.safe_load(
        (get_espnet_model_path("ebranchformer") / EXPERIMENT_DIRECTORY / "config.yaml").read_text()
    )
    asr_config["normalize_conf"]["stats_file"] = str(
        get_espnet_model_path("ebranchformer") / asr_config["normalize_conf"]["stats_file"]
    )
    overrides = {
        "token_list": ["<blank>", "<unk>", *pieces[3:], "<sos>", "<eos>", "<sop>"],
        "bpemodel": str(directory / "bpe.model"),
        "specaug": None,
        "frontend_conf": {"fs": "16k", "n_fft": 512, "win_length": 400, "hop_length": 160},
        "preprocessor": "s2t_ctc",
        "preprocessor_conf": {"fs": 16000, "speech_length": 4, "speech_init_silence": 4},
        "encoder": "e_branchformer_ctc",
        "encoder_conf": {
            **SMALL_ENCODER,
            "num_blocks": 4,
            "input_layer": "conv2d8",
            "attention_layer_type": "selfattn",
            "pos_enc_layer_type": "abs_pos",
            "cgmlp_linear_units": 64,
            "use_ffn": True,
            "macaron_ffn": True,
            "merge_conv_kernel": 31,
            "interctc_layer_idx": [1, 2, 3],
            "interctc_use_conditioning": True,
            "use_cross_attention": [False, True, False, True],
        },
        "promptencoder": "transformer",
        "promptencoder_conf": {
            "output_size": 16,
            "linear_units": 24,
            "num_blocks": 2,
            "use_flash_attn": False,
        },
        "model": "espnet_ctc",
        "model_conf": {"interctc_weight": 0.8, "ctc_asr_only": [True, True, False, False], "sym_na": "<na>"},
    }
    base_config = {key: value for key, value in asr_config.items() if not key.startswith("decoder")}
    (directory / "config.yaml").write_text(yaml.safe_dump(base_config | overrides))


def make_owsm_batch(bundle, waveforms):
    texts = [split_prefix(row["text"]) for row in OWSM_ROWS]
    table = pa.table(dict(zip(("lang", "task", "text"), zip(*texts, strict=True), strict=True)))
    for name, key in (("transcript", "text_ctc"), ("prompt", "text_prev")):
        table = table.append_column(name, pa.array(strip_timestamps(row[key]) for row in OWSM_ROWS))
    table = add_task_labels(add_labels(table, bundle.tokenizer), bundle.tokenizer)
    for name in ("lang", "task"):
        table = table.set_column(table.column_names.index(name), name, table[name].dictionary_encode())
    utterances = UtteranceSet.from_arrays(waveforms, table["labels"].to_pylist())
    utterances = replace(utterances, multitask=read_multitask_annotations(table, bundle.tokenizer))
    split = create_multitask_split(utterances, bundle.settings.model, AugmentSettings(), 0)
    return read_batch(split)


def test_owsm_ctc_losses_posteriors_tokens_and_long_form_text_match_espnet(tmp_path, run_espnet_jobs):
    speech = np.concatenate(list(read_an4_test_set()[0].values())[:8])
    waveforms, recordings = (
        [speech[:30000], speech[30000:94000], speech[100000:140000]],
        [speech, speech[:38400]],
    )
    write_owsm_config(tmp_path / "owsm")
    arguments = {
        "waveforms": list(map(torch.tensor, waveforms)),
        "recordings": list(map(torch.tensor, recordings)),
    }
    (espnet_results,) = run_espnet_jobs(
        tmp_path, [("evaluate_random_owsm_model", {"directory": "owsm", "rows": OWSM_ROWS, **arguments})]
    )
    bundle = load_bundle(tmp_path / "owsm")

    output = AsrLoss(bundle.model, TrainSettings(intermediate_weight=0.8))(make_owsm_batch(bundle, waveforms))
    output.losses.mean().backward()
    assert output.losses.mean().item() == pytest.approx(espnet_results["loss"], rel=1e-5)
    assert_close_relative_to_max(
        output.heads["ctc"].logits.log_softmax(-1), espnet_results["log_probs"], "posteriors"
    )
    espnet_names = get_espnet_names(bundle.model)
    for key, parameter in bundle.model.named_parameters():
        expected = torch.cat([espnet_results["gradients"][espnet_name] for espnet_name in espnet_names[key]])
        assert (parameter.grad - expected.view_as(parameter)).abs().max() <= 5e-3 * expected.abs().max(), key

    speech2text = Speech2Text.from_pretrained(tmp_path / "owsm", generate_interctc_outputs=True, beam_size=3)
    recognizer = voxmake.load(tmp_path / "owsm")
    for waveform, row, expected in zip(waveforms, OWSM_ROWS, espnet_results["best_path"], strict=True):
        lang, task, _ = split_prefix(row["text"])
        results, layers = speech2text.best_path(waveform, row["text_prev"], f"<{lang}>", f"<{task}>")
        assert (results[0][1:3], layers) == (expected[0][0][1:3], expected[1])
        transcript = recognizer.transcribe(waveform, lang=lang, task=task, prompt=row["text_prev"], vad=False)
        assert transcript.text.split() == results[0][3].split() == expected[0][0][3].split()
    assert (
        speech2text.best_path(waveforms[1], None, "<deu>", "<st_eng>")[0][0][2]
        != espnet_results["best_path"][1][0][0][2]
    )
    assert speech2text(waveforms[0])[0][0][2] == espnet_results["searched"]
    for waveform, ((_, duration, text),) in zip(recordings, espnet_results["long"], strict=True):
        assert text.split()
        assert speech2text.decode_long(waveform, 2, 0.8, "<deu>", "<st_eng>") == [
            (0, duration, " ".join(text.split()))
        ]
    assert (
        recognizer.transcribe(speech, lang="de", task="st_en", context_s=0.8, vad=False).text.split()
        == espnet_results["long"][0][0][2].split()
    )
    actual = Speech2TextGreedySearch.from_pretrained(tmp_path / "owsm").batch_decode(
        recordings, context_len_in_secs=0.4
    )
    assert list(map(str.split, actual)) == list(map(str.split, espnet_results["batch"]))

    files = {"s2t_train_config": "config.yaml", "s2t_model_file": "valid.cer_ctc.ave.pth"}
    aligner = CTCSegmentation(
        **{key: tmp_path / "owsm" / name for key, name in files.items()}, context_len_in_secs=0.8
    )
    ((start, end, score),) = aligner(
        speech, f"all {recognizer.transcribe(speech, lang='en', context_s=0.8, vad=False)}"
    ).segments
    assert start < 2 and end > len(speech) / 16000 - 2 and score > -3


def test_espnet_loads_exported_packs_and_gives_the_same_hypotheses(tmp_path, run_espnet_jobs):
    speech = list(read_an4_test_set()[0].values())[:8]
    cases = [
        (get_espnet_model_path(name), speech, {"ctc_weight": 0.3, "nbest": 3}) for name in ESPNET_MODEL_NAMES
    ]
    cases += [
        (
            get_espnet_model_path("conformer"),
            speech[:3],
            {"beam_size": 4, "penalty": 0.5, "minlenratio": 0.15},
        ),
        (get_espnet_model_path("conformer"), speech[:3], {"beam_size": 4, "maxlenratio": -3.0}),
        (save_random_bundle(tmp_path / "narrow"), make_noise(0.5, 1), {"beam_size": 3}),
        (
            save_random_bundle(tmp_path / "ctc", decoder=None, normalize="utterance"),
            make_noise(0.5),
            {"beam_size": 3, "ctc_weight": 1.0},
        ),
    ]
    asr_bundle = load_bundle(get_espnet_model_path("conformer"))
    lm = make_peaked_lm(len(asr_bundle.tokenizer))
    fused_directory = tmp_path / "fused"
    fused_directory.mkdir()
    replace(asr_bundle, settings=asr_bundle.settings.model_copy(update={"lm": lm.settings}), lm=lm).save(
        fused_directory
    )
    cases += [
        (fused_directory, speech, {"beam_size": 5, "ctc_weight": 0.5, "lm_weight": 0.6, "nbest": 2}),
        (fused_directory, speech[:3], {"beam_size": 5, "ctc_weight": 1.0, "lm_weight": 0.3}),
    ]
    jobs = []
    for index, (model_path, waveforms, options) in enumerate(cases):
        export(str(model_path), tmp_path / f"{index}.zip", None)
        jobs.append(
            (
                "decode_pack",
                {"pack": f"{index}.zip", "waveforms": list(map(torch.tensor, waveforms)), **options},
            )
        )

    for index, espnet_results in enumerate(run_espnet_jobs(tmp_path, jobs)):
        model_path, waveforms, options = cases[index]
        speech2text = Speech2Text.from_pretrained(
            tmp_path / f"{index}.zip" if model_path == fused_directory else model_path, **options
        )
        for waveform, expected in zip(waveforms, espnet_results, strict=True):
            actual = speech2text(waveform)
            assert [result[0].split() for result in actual] == [result[0].split() for result in expected], (
                options
            )
            assert [result[2] for result in actual] == [result[2] for result in expected]
            assert [result[3].score.item() for result in actual] == pytest.approx(
                [result[3] for result in expected], abs=2e-3
            )


@pytest.mark.slow
def test_options_that_espnet_ignores_or_that_disable_statistics_match_espnet(tmp_path, run_espnet_jobs):
    statistics = str(next(get_espnet_model_path("ebranchformer").rglob("feats_stats.npz")))
    variants = [
        {"decoder": "rnn", "decoder_conf": {"hidden_size": 8}, "model_conf": {"ctc_weight": 1.0}},
        {"normalize_conf": {"stats_file": statistics, "norm_vars": False}},
        {"normalize_conf": {"stats_file": statistics, "norm_means": False, "eps": 20.0}},
        {"normalize": "utterance_mvn", "normalize_conf": {"norm_means": False}},
        {"frontend_conf": {"fs": "16k", "fmax": 8000, "frontend_conf": {"use_wpe": False, "taps": 3}}},
        {"ctc_conf": {"dropout_rate": 0.5}, "cleaner": "tacotron", "encoder_conf": {"max_pos_emb_len": 20}},
    ]
    waveform = next(iter(read_an4_test_set()[0].values()))
    jobs = []
    for index, overrides in enumerate(variants):
        write_config(tmp_path / str(index), {"encoder_conf": {}} | overrides)
        arguments = {"directory": str(index), "waveform": torch.tensor(waveform)}
        jobs.append(("compute_random_ctc_log_probs", arguments))
    for index, expected in enumerate(run_espnet_jobs(tmp_path, jobs)):
        model = load_bundle(tmp_path / str(index)).model
        encoded, _ = model.encode(torch.tensor(waveform)[None], torch.tensor([len(waveform)]))
        assert_close_relative_to_max(model.compute_ctc_log_probs(encoded), expected, variants[index])


def test_phonemes_match_espnet_and_ngram_scores_match_kenlm(tmp_path, run_espnet_jobs):
    texts, sentences = sample_english_sentences(1000), [*SENTENCES[150:], ["new", "ab", "new"]]
    files = [
        write_arpa_file(tmp_path / f"{order}.arpa", SENTENCES[:200], order, order == 4) for order in (2, 4, 5)
    ]
    jobs = [("score_with_kenlm", {"arpa": str(path), "sentences": sentences}) for path in files]
    phonemes, *scores = run_espnet_jobs(tmp_path, [("phonemize_texts", {"texts": texts}), *jobs])
    actual = phonemize(texts, PhonemeSettings(espeak="en-us"), workers=2, keeps_tags=False)
    assert [actual[text].phonemes.split() for text in texts] == [sentence.split() for sentence in phonemes]
    for model, expected in zip(map(read_arpa, files), scores, strict=True):
        totals = [model.score_sentences([sentence])[0] / math.log(10) for sentence in sentences]
        assert totals == pytest.approx(expected, abs=1e-4)
