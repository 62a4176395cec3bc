"""Parakeet CTC, MMS's language adapters, and the export of CTC models. transformers is the oracle."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import voxmake
from safetensors.torch import save_file
from support import require_dependency
from support.an4 import read_an4_test_set
from support.models import SAMPLE_RATE, make_noise, make_tiny_model
from support.stages import build_stage, plan_experiment
from support.upstreams import LARGE_VARIANT, save_tiny_family, save_tiny_upstream
from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TokenSettings
from voxmake.models.bundle import Bundle
from voxmake.models.exporters.transformers_ctc import write_transformers_ctc
from voxmake.models.importers.huggingface import read_upstream
from voxmake.models.importers.loading import load_bundle
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("transformers")

WAVEFORMS = make_noise(2.5, 0.7, 4)
TEXTS = ["the cat sat on the mat", "a rat ate that hat", "that cat ate the rat"] * 5
PARAKEET_PIECES = ["<unk>", "▁a", "ab", "▁ab", "bc", "▁c", "▁", "a", "b", "c", "'"]
PARAKEET_MERGES = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "ab"), ("b", "c"), ("▁", "c")]
MMS_ALPHABETS = {"eng": "abcd", "hin": "कखगघङचछ", "urd-script_arabic": "ابپ", "urd-script_latin": "xyzuv"}


def normalize_text(text, unknown_token):
    return " ".join(text.replace(unknown_token, " ⁇ ").split())


@torch.no_grad()
def transcribe_with_transformers(name, waveforms, **options):
    from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

    extractor = AutoFeatureExtractor.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    model = AutoModelForCTC.from_pretrained(
        name, dtype=torch.float32, ignore_mismatched_sizes=True, **options
    )
    texts = []
    for waveform in waveforms:
        inputs = extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        best_path = (
            model.generate(**inputs)[0] if model.can_generate() else model(**inputs).logits[0].argmax(-1)
        )
        texts.append(normalize_text(tokenizer.decode(best_path), tokenizer.unk_token))
    return texts


def transcribe(model, **options):
    return [
        transcript.text
        for transcript in voxmake.load(model, "cpu", **options).transcribe(WAVEFORMS, vad=False)
    ]


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    import tokenizers
    from transformers import ParakeetTokenizer

    directory = tmp_path_factory.mktemp("parakeet")
    model, extractor = save_tiny_family(directory, "parakeet")
    with torch.no_grad():  # With the mean logits removed, the likeliest token varies from frame to frame.
        inputs = extractor(WAVEFORMS[2], sampling_rate=SAMPLE_RATE, return_tensors="pt")
        model.ctc_head.bias -= model(**inputs).logits[0].mean(0)
    model.save_pretrained(directory)
    ids = {piece: token_id for token_id, piece in enumerate(PARAKEET_PIECES)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, PARAKEET_MERGES, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>").save_pretrained(
        directory
    )
    return directory


def test_parakeet_decodes_and_tokenizes_as_in_transformers(parakeet):
    from transformers import AutoTokenizer

    expected = transcribe_with_transformers(parakeet, WAVEFORMS)
    assert transcribe(parakeet) == expected
    assert len(expected[2]) > 10
    text = "abc cab a'bc bca"
    pieces = load_bundle(parakeet).tokenizer.encode_as_pieces(text)
    assert pieces == AutoTokenizer.from_pretrained(parakeet).tokenize(text)


def test_parakeet_aligns_and_takes_an_ngram(parakeet, tmp_path):
    (line,) = voxmake.load(parakeet, "cpu").align(WAVEFORMS[2], ["Abc, cab."])
    assert [word.text for word in line.words] == ["Abc,", "cab."]
    assert 0 <= line.start < line.end <= 4
    arpa = "\\data\\\nngram 1=4\n\n\\1-grams:\n-99\t<s>\n-1\t</s>\n-0.1\tcab\n-30\t<unk>\n\n\\end\\\n"
    (tmp_path / "words.arpa").write_text(arpa)
    recognizer = voxmake.load(parakeet, "cpu", arpa=tmp_path / "words.arpa")
    transcript = recognizer.transcribe(WAVEFORMS[0], vad=False, ngram_weight=5, word_bonus=10)
    assert set(transcript.text.split()) == {"cab"}


@pytest.mark.slow
def test_parakeet_gets_a_vocabulary_for_a_new_script_that_fits_its_frames(parakeet, workdir):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("कखगघङचछज"), 4)) for _ in range(100)]
    for index, waveform in enumerate(make_noise(*[2] * 40)):
        soundfile.write(f"{index}.wav", waveform, SAMPLE_RATE)
    rows = [f"{index}.wav,{' '.join(rng.choice(words, 3))}" for index in range(40)]
    (workdir / "train.csv").write_text("\n".join(["audio,text", *rows]))
    recipe = {
        "extends": "quick",
        "model": {"from": str(parakeet)},
        "corpus": {"splits": {"train": "train.csv"}},
    }
    experiment = plan_experiment(workdir, language="und", **recipe)
    tokenizer = Tokenizer.load(build_stage(experiment, experiment.model.tokenizer))
    # Characters, at 7 a second, would suit 25 frames a second.
    assert sum(map(len, tokenizer.encode([row.partition(",")[2] for row in rows]))) <= 5.2 * 80


@pytest.mark.slow
def test_parakeet_ctc_matches_the_transcripts_of_transformers(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    name, waveforms = "nvidia/parakeet-ctc-0.6b", list(read_an4_test_set()[0].values())[:3]
    try:
        actual = list(map(str, voxmake.load(name, "cpu").transcribe(waveforms, vad=False)))
    except UserError as error:
        require_dependency(False, f"the Hugging Face Hub ({error})")
    assert actual == transcribe_with_transformers(name, waveforms)
    assert all(actual)


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    """A model with MMS's files: an adapter and a vocabulary for each language."""
    from transformers import AutoModelForCTC, Wav2Vec2CTCTokenizer

    directory = tmp_path_factory.mktemp("mms")
    save_tiny_upstream(directory, with_head=True, adapter_attn_dim=4, **LARGE_VARIANT)
    shapes = {
        name: tensor.shape
        for name, tensor in AutoModelForCTC.from_pretrained(directory)._get_adapters().items()
    }
    vocabularies = {}
    for language, alphabet in MMS_ALPHABETS.items():
        tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *alphabet]
        vocabularies[language] = {token: token_id for token_id, token in enumerate(tokens)}
        shapes |= {"lm_head.weight": (len(tokens), 16), "lm_head.bias": (len(tokens),)}
        adapter = {name: torch.randn(shape) for name, shape in shapes.items()}
        adapter["lm_head.bias"][1:3] = -100
        save_file(adapter, directory / f"adapter.{language}.safetensors")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"pad_token_id": 0}))
    (directory / "vocab.json").write_text(json.dumps(vocabularies))
    (directory / "added_tokens.json").unlink(missing_ok=True)
    Wav2Vec2CTCTokenizer(directory / "vocab.json", target_lang="eng").save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    ("language", "adapter"), [("Hindi", "hin"), ("en-GB", "eng"), ("urd-script_latin",) * 2]
)
def test_the_language_chooses_the_adapter_of_mms(mms, language, adapter):
    expected = transcribe_with_transformers(mms, WAVEFORMS, target_lang=adapter)
    assert transcribe(mms, lang=language) == expected
    assert set(expected[2]) & set(MMS_ALPHABETS[adapter])


@pytest.mark.parametrize(
    ("language", "message"),
    [
        (None, "has adapters for 4 languages. Name one with --lang"),
        ("iba", "no adapter for iba"),
        ("ur", "several adapters for ur: urd-script_arabic, urd-script_latin"),
    ],
)
def test_a_missing_or_ambiguous_language_of_mms_is_rejected(mms, language, message):
    with pytest.raises(UserError, match=message):
        load_bundle(mms, language)


@pytest.mark.slow
def test_the_commands_take_the_language_of_mms(mms, tmp_path, voxmake_command):
    voxmake_command("import", mms, tmp_path / "hindi", "--lang", "hi")
    assert transcribe(tmp_path / "hindi") == transcribe(mms, lang="hin")
    soundfile.write(tmp_path / "noise.wav", WAVEFORMS[0], SAMPLE_RATE, "FLOAT")
    voxmake_command(
        "transcribe", mms, tmp_path / "noise.wav", "--lang", "hi", "--no-vad", "--out", tmp_path / "out"
    )
    assert transcribe(mms, lang="hin")[0] in next((tmp_path / "out").iterdir()).read_text()
    with pytest.raises(UserError, match="has the adapter for hin, and not for eng"):
        voxmake.load(tmp_path / "hindi", "cpu").transcribe(WAVEFORMS, lang="eng")


def test_an_experiment_takes_the_adapter_of_its_language_unless_the_recipe_names_one(mms, workdir):
    def import_vocabulary(**model):
        experiment = plan_experiment(workdir, model={"from": str(mms), **model})
        return Tokenizer.load(build_stage(experiment, experiment.model.pretrained[0])).get_vocabulary()

    assert "क" in import_vocabulary()
    assert "a" in import_vocabulary(language="eng")


def test_a_missing_adapter_file_is_named(mms, tmp_path):
    shutil.copytree(mms, tmp_path / "mms", ignore=shutil.ignore_patterns("adapter.hin.*"))
    with pytest.raises(UserError, match=r"lacks adapter\.hin\.safetensors"):
        load_bundle(tmp_path / "mms", "hin")


def make_ctc_bundle(directory, family, token_type, texts=TEXTS, **info_overrides):
    (save_tiny_upstream if family == "hubert" else save_tiny_family)(directory, family)
    info, upstream = read_upstream(directory, None, 2)
    tokenizer = Tokenizer.train(texts, TokenSettings(type=token_type, size=25))
    settings = {"upstream": {"fetched": info.model_copy(update=info_overrides)}, "normalize": "none"}
    model = make_tiny_model(len(tokenizer), block="upstream", decoder=None, **settings)
    model.load_upstream(upstream.state_dict())
    with torch.no_grad():
        encoded, _ = model.encode(torch.tensor(WAVEFORMS[2])[None], torch.tensor([len(WAVEFORMS[2])]))
        model.ctc.bias -= model.ctc(encoded)[0].mean(0)
        model.ctc.bias[-1] = -100  # Training never makes the end token likely.
    return Bundle(BundleSettings(text={}, model=model.settings), tokenizer, model)


@pytest.mark.parametrize(
    ("family", "token_type", "texts"),
    [
        ("hubert", "char", TEXTS),
        ("hubert", "char", ["a | b", "b | a", "ab"]),
        ("hubert", "word", TEXTS),
        ("w2v-bert", "unigram", TEXTS),
        ("parakeet", "bpe", TEXTS),
        ("parakeet", "char", ["a b", "b a", "ab"]),
    ],
)
def test_an_exported_model_gives_the_same_transcripts_in_transformers_and_when_imported(
    tmp_path, voxmake_command, family, token_type, texts
):
    from transformers import AutoTokenizer

    bundle = make_ctc_bundle(tmp_path / "source", family, token_type, texts, upsampling=1)
    (tmp_path / "bundle").mkdir()
    bundle.save(tmp_path / "bundle")
    voxmake_command("export", tmp_path / "bundle", tmp_path / "exported", "--format", "transformers")
    expected = transcribe(tmp_path / "bundle")
    assert len(expected[2].split()) > 1
    assert transcribe_with_transformers(tmp_path / "exported", WAVEFORMS) == expected
    assert transcribe(tmp_path / "exported") == expected
    token_ids = AutoTokenizer.from_pretrained(tmp_path / "exported")(texts[:3]).input_ids
    assert token_ids == bundle.tokenizer.encode(texts[:3])


def test_a_model_that_transformers_lacks_is_not_exported(tmp_path):
    parakeet_bundle = make_ctc_bundle(tmp_path / "parakeet", "parakeet", "char")
    bundles = {
        "higher frame rate": parakeet_bundle,
        "no CTC model on Whisper": make_ctc_bundle(tmp_path / "whisper", "whisper", "char"),
        "own encoder": replace(parakeet_bundle, settings=BundleSettings(text={}, model={})),
    }
    for message, bundle in bundles.items():
        with pytest.raises(UserError, match=message):
            write_transformers_ctc(bundle, tmp_path / "exported")
