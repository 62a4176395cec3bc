"""How the tokenizer files of a transformers CTC model are interpreted. transformers is the oracle."""

import json

import pytest
import torch
import voxmake
from safetensors.torch import load_file, save_file
from support.models import SAMPLE_RATE, make_noise
from support.stages import plan_experiment
from support.upstreams import save_tiny_upstream
from voxmake.models.importers.loading import load_bundle
from voxmake.pipeline.planning.sources import create_model_source
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("transformers")

TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C", "'"]
FAIRSEQ_TOKENS = ["<s>", "<pad>", *TOKENS[2:]]
(WAVEFORM,) = make_noise(1.5)


def save_model(directory, tokens, blank_id=0, pad_token_id=0, **json_files):
    """Save a model that emits no id below 2 but `blank_id`. `json_files` are its other tokenizer files."""
    save_tiny_upstream(directory, with_head=True)
    weights = load_file(directory / "model.safetensors")
    weights["lm_head.bias"][:2] = -20
    weights["lm_head.bias"][blank_id] = 0
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    (directory / "added_tokens.json").unlink(missing_ok=True)
    config = json.loads((directory / "config.json").read_text()) | {"pad_token_id": pad_token_id}
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    for name, content in (
        {"config": config, "vocab": vocabulary, "tokenizer_config": {}} | json_files
    ).items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def transcribe_with_transformers(directory, **tokenizer_options):
    from transformers import AutoFeatureExtractor, AutoModelForCTC, Wav2Vec2CTCTokenizer

    extractor = AutoFeatureExtractor.from_pretrained(directory)
    inputs = extractor(WAVEFORM, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
    with torch.no_grad():
        best_path = AutoModelForCTC.from_pretrained(directory)(inputs).logits[0].argmax(-1)
    tokenizer = Wav2Vec2CTCTokenizer.from_pretrained(directory, **tokenizer_options)
    text = " ".join(tokenizer.decode(best_path).replace(tokenizer.unk_token, " ⁇ ").split())
    assert len(text) > 10
    return text


def transcribe(directory):
    return voxmake.load(directory, "cpu").transcribe([WAVEFORM], vad=False)[0].text


@pytest.mark.parametrize(("blank_id", "pad_token_id"), [(0, 0), (0, 1), (1, 1)])
def test_the_blank_of_a_fairseq_vocabulary_is_the_one_that_the_model_emits(tmp_path, blank_id, pad_token_id):
    save_model(tmp_path, FAIRSEQ_TOKENS, blank_id, pad_token_id)
    assert transcribe(tmp_path) == transcribe_with_transformers(tmp_path, pad_token=FAIRSEQ_TOKENS[blank_id])


def test_the_configs_pad_token_id_can_name_another_blank_than_the_tokenizer(tmp_path):
    save_model(tmp_path, [*TOKENS[:-1], "<blank>"], blank_id=8, pad_token_id=8)
    assert transcribe(tmp_path) == transcribe_with_transformers(tmp_path, pad_token="<blank>")


@pytest.mark.parametrize(
    ("tokens", "json_files"),
    [
        (TOKENS, {"tokenizer_config": {"do_lower_case": True, "word_delimiter_token": "C"}}),
        ([*TOKENS[:-2], " ", ""], {}),
        (TOKENS[:-1], {"added_tokens": {"[noise]": 8, "<late>": 5}}),
        (
            ["[PAD]", "[UNK]", "D", "E", *TOKENS[4:]],
            {"special_tokens_map": {"pad_token": "[PAD]", "unk_token": "[UNK]"}},
        ),
    ],
    ids=["case and delimiter", "space and empty token", "added tokens", "special_tokens_map"],
)
def test_tokenizer_options_give_the_transcript_of_transformers(tmp_path, tokens, json_files):
    save_model(tmp_path, tokens, **json_files)
    assert transcribe(tmp_path) == transcribe_with_transformers(tmp_path)


def test_only_a_model_whose_tokens_are_corrected_gets_a_new_hash(workdir):
    for name, tokens in {"regular": TOKENS, "fairseq": FAIRSEQ_TOKENS}.items():
        save_model(workdir / name, tokens)
        (stage,) = plan_experiment(workdir, model={"from": name}).model.pretrained
        assert (stage.source.fingerprint == create_model_source(name).fingerprint) == (name == "regular")


def test_weights_that_hold_more_than_tensors_are_not_unpickled(tmp_path):
    weights_path = save_model(tmp_path, TOKENS) / "model.safetensors"
    torch.save(load_file(weights_path) | {"extra": range(3)}, tmp_path / "pytorch_model.bin")
    weights_path.unlink()
    with pytest.raises(UserError, match="could run code"):
        load_bundle(tmp_path)
