"""Transcription with Whisper, and the recipes that score it."""

import itertools
import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import voxmake
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import require_dependency
from support.corpus import encode_wav, make_tone
from support.snapshots.corpus import write_user_corpus
from support.speech import SAMPLE_RATE, encode_with_ffmpeg, join_sentences, synthesize_sentence
from support.stages import build_stage
from support.whisper import (
    CONTEXT_SIZE,
    generate_with_transformers,
    plan_whisper_experiment,
    save_tiny_whisper,
)
from voxmake.config.bundle import BundleSettings
from voxmake.inference.chunking import InputRecording
from voxmake.inference.decode import DecodeOptions
from voxmake.inference.whisper import transcription
from voxmake.inference.whisper.search import MIN_LOOP_TOKENS, find_loop
from voxmake.inference.whisper.word_times import find_first_frames
from voxmake.models.importers.loading import load_bundle
from voxmake.pipeline.planning import model_check
from voxmake.text.whisper_tokenizer import find_language_code
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("transformers")

# voxmake's limit for the 0.3 s of `make_short_waveforms`. It is too short to hold a loop.
SHORT_TOKEN_COUNT = 25


def make_short_waveforms(count):
    rng = np.random.default_rng(0)
    tones = (make_tone(0.3, rng.uniform(100, 4000)) for _ in range(count))
    return [(tone * rng.uniform(0.001, 1)).astype(np.float32) for tone in tones]


def has_loop(text):
    return bool(re.search(r"(.+?)\1{15}", text))


@pytest.fixture(scope="module")
def recognizer(tiny_whisper):
    return voxmake.load(tiny_whisper, "cpu")


@pytest.mark.parametrize(
    ("variant", "options", "transformers_options"),
    [
        ({}, {}, {"task": "transcribe"}),
        (
            {"mel_count": 128, "languages": ("en", "yue")},
            {"lang": "yue", "task": "st_eng"},
            {"language": "yue", "task": "translate"},
        ),
        ({"is_multilingual": False}, {"prompt": "a thin one"}, {"prompt": "a thin one"}),
    ],
)
def test_greedy_search_gives_the_text_of_transformers(tmp_path, variant, options, transformers_options):
    directory, waveforms = save_tiny_whisper(tmp_path, **variant), make_short_waveforms(3)

    transcripts = voxmake.load(directory, "cpu").transcribe(waveforms, vad=False, words=False, **options)

    expected = generate_with_transformers(
        directory, waveforms, max_new_tokens=SHORT_TOKEN_COUNT, **transformers_options
    )
    assert list(map(str, transcripts)) == expected
    assert all(expected) and len(set(expected)) > 1


def test_a_transcript_does_not_depend_on_its_batch(recognizer):
    speech = synthesize_sentence(0)[1]
    waveforms = [speech[:length] for length in (2000, 7000, 1000, 4000)]

    together, alone = (recognizer.transcribe(waveforms, vad=False, batch_s=size) for size in (150, 30))

    assert len({len(transcript.text) for transcript in together}) > 2  # The rows finish at different steps.
    for actual, expected in zip(together, alone, strict=True):
        assert actual.text == expected.text
        assert [word[:3] for word in actual.words] == [word[:3] for word in expected.words]
        assert actual.languages == pytest.approx(expected.languages, abs=1e-4)


@pytest.mark.slow
def test_whisper_tiny_matches_transformers_and_times_its_words(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    name, (waveform, spans) = "openai/whisper-tiny", join_sentences([0, 2])
    try:
        recognizer = voxmake.load(name, "cpu")
    except UserError as error:
        require_dependency(False, f"the Hugging Face Hub ({error})")

    transcript = recognizer.transcribe(waveform)

    assert [transcript.text] == generate_with_transformers(name, [waveform])
    assert transcript.language == "en"
    assert " ".join(word.text for word in transcript.words) == transcript.text
    counts = [
        sum(start - 0.2 <= word.start < word.end <= end + 0.2 for word in transcript.words)
        for start, end in spans
    ]
    assert min(counts) >= 3 and sum(counts) == len(transcript.words)


def test_half_precision_gives_timed_words(tiny_whisper):
    (waveform,) = make_short_waveforms(1)
    transcript = voxmake.load(tiny_whisper, "cpu", "bf16").transcribe(waveform, vad=False)
    assert [word.text for word in transcript.words] == transcript.text.split() != []


def test_a_loop_is_left(tiny_whisper, tmp_path):
    path = shutil.copytree(tiny_whisper, tmp_path / "model") / "model.safetensors"
    weights = load_file(path)
    # Each token then depends only on the previous one.
    for name in filter(re.compile(r"decoder.*(embed_positions|self_attn.out_proj)").search, weights):
        weights[name] = 0 * weights[name]
    save_file(weights, path)
    waveform = synthesize_sentence(1)[1][: int(1.5 * SAMPLE_RATE)]
    (looping_text,) = generate_with_transformers(
        path.parent, [waveform], task="transcribe", max_new_tokens=80
    )

    text = voxmake.load(path.parent, "cpu").transcribe(waveform, vad=False, words=False).text

    assert has_loop(looping_text) and not has_loop(text)
    assert text[0] == looping_text[0] and not looping_text.startswith(text)


@given(st.lists(st.integers(0, 3), max_size=9), st.lists(st.integers(4, 60), min_size=1, unique=True))
def test_a_loop_is_found_at_its_first_repetition_but_a_few_repetitions_are_not_one(opening, unit):
    tokens = opening + unit * MIN_LOOP_TOKENS
    indices = (find_loop(tokens[:length]) for length in range(1, len(tokens) + 1))
    assert next(filter(None, indices)) == len(opening) + len(unit)
    assert find_loop(opening + unit * 4) is None


@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 1000))
def test_time_warping_finds_the_best_monotonic_path(token_count, frame_count, seed):
    similarities = np.random.default_rng(seed).normal(size=(token_count, frame_count))

    def iter_paths(path):
        token, frame = path[-1]
        if (token, frame) == (token_count - 1, frame_count - 1):
            yield path
        for cell in ((token + 1, frame), (token, frame + 1), (token + 1, frame + 1)):
            if cell[0] < token_count and cell[1] < frame_count:
                yield from iter_paths([*path, cell])

    best_path = max(iter_paths([(0, 0)]), key=lambda path: sum(similarities[cell] for cell in path))
    expected = [next(cells)[1] for _, cells in itertools.groupby(best_path, key=lambda cell: cell[0])]
    assert find_first_frames(similarities) == expected


def test_non_speech_gives_no_text(recognizer, caplog):
    silence = np.zeros(SAMPLE_RATE, np.float32)
    noise = np.random.default_rng(0).normal(0, 0.05, SAMPLE_RATE).astype(np.float32)

    assert list(map(str, recognizer.transcribe([silence, noise]))) == ["", ""]
    assert caplog.text.count("No speech was detected") == 1
    assert [bool(item.text) for item in recognizer.transcribe([silence, noise], vad=False)] == [False, True]


def test_a_known_utterance_is_never_discarded_as_a_hallucination(recognizer, monkeypatch, caplog):
    monkeypatch.setattr(transcription, "MAX_TOKENS_PER_S", 2)
    monkeypatch.setattr(transcription, "MIN_NO_SPEECH_PROBABILITY", -1.0)
    monkeypatch.setattr(transcription, "MAX_HALLUCINATION_LOG_PROB", 1.0)
    loaded, waveform = recognizer.loaded, synthesize_sentence(0)[1]
    recordings = [InputRecording("file", waveform), InputRecording("utterance", waveform, is_utterance=True)]

    transcripts = transcription.iter_whisper_transcripts(
        loaded, recordings, loaded.bundle.decode_settings, DecodeOptions(), loaded.create_prompt()
    )

    assert [bool(transcript.text) for transcript in transcripts] == [False, True]
    assert re.findall(r"No speech was detected in (\w+)", caplog.text) == ["file"]


def test_a_long_recording_is_decoded_where_it_has_speech_and_in_any_batch(recognizer, monkeypatch):
    monkeypatch.setattr(transcription, "MAX_TOKENS_PER_S", 2)
    waveform, spans = join_sentences(range(3), pause_s=9)
    recordings = [waveform, synthesize_sentence(4)[1]]

    together, alone = (recognizer.transcribe(recordings, batch_s=size) for size in (120, 30))

    counts = [
        sum(start - 0.5 <= word.start <= word.end <= end + 0.5 for word in together[0].words)
        for start, end in spans
    ]
    assert all(counts) and sum(counts) == len(together[0].words)
    for actual, expected in zip(together, alone, strict=True):
        assert actual.text == expected.text
        assert actual.languages == pytest.approx(expected.languages, abs=1e-4)
    assert together[1].languages == pytest.approx(recognizer.identify(recordings[1]), abs=1e-4)


def test_a_chunk_whose_text_exceeds_the_context_is_decoded_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(transcription, "MAX_TOKENS_PER_S", 2)
    recognizer = voxmake.load(save_tiny_whisper(tmp_path, max_target_positions=22), "cpu")
    waveform, _ = join_sentences(range(2), pause_s=0.6)
    # With one token, a text has no end.
    whisper = recognizer.model.whisper
    only_token = recognizer.bundle.tokenizer.encode(["a"])[0][0]
    suppressed_tokens = tuple(set(range(len(recognizer.bundle.tokenizer))) - {only_token})
    whisper.settings = whisper.settings.model_copy(update={"suppressed_tokens": suppressed_tokens})

    transcript = recognizer.transcribe(waveform)

    assert len(transcript.words) == len(transcript.text.split()) > 22
    starts = [word.start for word in transcript.words]
    assert starts == sorted(starts) and starts[-1] > transcript.duration / 2


def test_the_tokenizer_agrees_with_transformers_and_spells_special_tokens(tiny_whisper, recognizer):
    import transformers

    texts, tokenizer = ["the other's  a", "یہ ایک", "你好 [noise]"], recognizer.bundle.tokenizer
    reference = transformers.WhisperTokenizer.from_pretrained(tiny_whisper)
    assert tokenizer.encode(texts) == [
        reference.encode(f" {text}", add_special_tokens=False) for text in texts
    ]
    texts += ["", "<|endoftext|> <|0.02|>"]
    assert list(map(tokenizer.decode, tokenizer.encode(texts))) == texts


def test_a_language_is_found_by_any_of_its_names():
    codes = ("en", "pt", "id", "ms", "ur", "no", "nn", "tl", "jw", "zh", "yue")
    expected = {"EN": "en", "eng": "en", "pt-BR": "pt", "Urdu": "ur", "msa": "ms", "ind": "id", "nb": "no"}
    expected |= {"fil": "tl", "jv": "jw", "mandarin": "zh", "yue": "yue", "iba": None, "und": None}
    expected |= {"zlm": "ms", "zsm": "ms", "nno": "nn"}
    assert {name: find_language_code(name, codes) for name in expected} == expected


def test_the_command_transcribes_identifies_and_imports(tiny_whisper, workdir, voxmake_command):
    encode_with_ffmpeg(synthesize_sentence(0)[1][:SAMPLE_RATE], "talk.wav")
    voxmake_command("import", tiny_whisper, "bundle")

    direct, imported = (
        voxmake_command("transcribe", model, "talk.wav", "--lang", "urd", "--format", "srt")
        for model in (tiny_whisper, "bundle")
    )

    assert " --> " in direct and direct == imported
    assert re.fullmatch(
        r"talk\t(en|de|ur)\t[\d.]+\n", voxmake_command("transcribe", "bundle", "talk.wav", "--task", "lid")
    )
    assert not any(str(tiny_whisper).encode() in path.read_bytes() for path in Path("bundle").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["transcribe", "talk.wav", "--lang", "iba"], "no token for the language 'iba'.*de, en, ur"),
        (["transcribe", "talk.wav", "--task", "st_deu"], "no task 'st_deu'"),
        (["transcribe", "talk.wav", "--prompt", "x" * CONTEXT_SIZE], "Shorten it to 47"),
        (["transcribe", "talk.wav", "--beam", "5"], "beam has no effect, because Whisper has only greedy"),
        (["transcribe", "talk.wav", "--search", "joint"], "Whisper has only greedy search"),
        (["transcribe", "talk.wav", "--nbest", "2"], "Omit nbest"),
        (["transcribe", "talk.wav", "--arpa", "text.txt"], "n-gram language model needs a CTC head"),
        (["align", "talk.wav", "text.txt"], "Aligning a text needs a CTC head"),
        (["export", "model.onnx"], "ONNX needs a CTC head"),
        (["export", "pack.zip"], "ESPnet pack needs a CTC head"),
    ],
)
def test_what_whisper_cannot_do_is_refused(tiny_whisper, workdir, voxmake_command, arguments, message):
    Path("talk.wav").write_bytes(encode_wav(make_tone(0.3)))
    Path("text.txt").write_text("line-1 a b\n")
    command, *rest = arguments
    assert re.search(message, voxmake_command(command, tiny_whisper, *rest, fails=True)[1])


def test_an_english_only_model_refuses_other_languages_and_tasks(tmp_path):
    recognizer = voxmake.load(save_tiny_whisper(tmp_path, is_multilingual=False), "cpu")
    for options, message in (({"lang": "de"}, "only English"), ({"task": "st_eng"}, "only transcribes")):
        with pytest.raises(UserError, match=message):
            recognizer.transcribe([], **options)
    with pytest.raises(UserError, match="multilingual Whisper"):
        recognizer.identify([])


@pytest.mark.parametrize(
    ("file_name", "overrides", "message"),
    [
        ("config.json", {"tie_word_embeddings": False}, "does not implement: tie_word_embeddings"),
        ("config.json", {"architectures": ["WhisperForAudioClassification"]}, "has no decoder"),
        ("config.json", {"decoder_layers": 3}, "lack decoder.layers.2"),
        ("config.json", {"decoder_layers": 10**9}, "decoder_layers: 1000000000 .* from 1 to 256"),
        ("config.json", {"vocab_size": "many"}, "vocab_size: 'many' .* must be an integer"),
        ("config.json", {"vocab_size": 20}, "20 embeddings, but its tokenizer has"),
        ("tokenizer.json", {"model": 1}, "tokenizer .* cannot be loaded"),
    ],
)
def test_an_unsupported_model_is_rejected_with_the_reason(
    tiny_whisper, tmp_path, file_name, overrides, message
):
    path = shutil.copytree(tiny_whisper, tmp_path / "model") / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(UserError, match=message):
        load_bundle(path.parent)


def test_a_checkpoint_with_only_vocab_json_and_its_own_language_loads(tiny_whisper, recognizer, tmp_path):
    directory = shutil.copytree(tiny_whisper, tmp_path / "model")
    content = json.loads((directory / "tokenizer.json").read_text())
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.json").write_text(json.dumps(content["model"]["vocab"]))
    (directory / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in content["model"]["merges"]))
    added_tokens = {token["content"]: token["id"] for token in content["added_tokens"]}
    (directory / "added_tokens.json").write_text(json.dumps(added_tokens))
    path = directory / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"language": "urdu"}))
    (waveform,) = make_short_waveforms(1)

    transcript = voxmake.load(directory, "cpu").transcribe(waveform, vad=False)

    assert transcript == recognizer.transcribe(waveform, vad=False, lang="ur")


def test_forced_decoder_ids_give_the_default_language(tiny_whisper, tmp_path):
    path = shutil.copytree(tiny_whisper, tmp_path / "model") / "generation_config.json"
    options = json.loads(path.read_text()) | {"alignment_heads": 1}
    task_entry = [2, options["task_to_id"]["transcribe"]]
    for token, expected in ((options["lang_to_id"]["<|ur|>"], "ur"), (None, None), (-1, None)):
        path.write_text(json.dumps(options | {"forced_decoder_ids": [[1, token], task_entry]}))
        assert load_bundle(path.parent).settings.model.whisper.default_language == expected


def test_a_recipe_scores_whisper_in_the_language_of_its_corpus(tiny_whisper, workdir):
    write_user_corpus()
    get_experiment = plan_whisper_experiment(tiny_whisper)
    experiment = get_experiment("changed", "urdu")

    scores = build_stage(experiment, experiment.evaluation.plan_score("test"))

    bundle_directory = Path(experiment.model.bundle.path)
    assert BundleSettings.read(bundle_directory).model.whisper.default_language == "ur"
    expected = voxmake.load(tiny_whisper, "cpu").transcribe("test.csv", lang="ur", vad=False, words=False)
    hypotheses = dict(line.split(" ", 1) for line in (scores / "hyp.txt").read_text().splitlines())
    assert hypotheses == {transcript.id: transcript.text for transcript in expected}
    assert "case-folded, punctuation removed" in (scores / "errors.txt").read_text()
    assert get_experiment("derived", "urdu").recipe.model.language == "urdu"


def test_model_language_overrides_the_language_of_the_corpus(tiny_whisper, workdir):
    def import_model(**changes):
        experiment = plan_whisper_experiment(tiny_whisper, "iba", **changes)("changed", "iba")
        return BundleSettings.read(build_stage(experiment, experiment.model.bundle)).model.whisper

    assert import_model().default_language is None
    assert import_model(model={"language": "German"}).default_language == "de"
    with pytest.raises(UserError, match=r"model\.language is ms.*Use one of de, en, ur"):
        import_model(model={"language": "ms"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm": {"ngram": {"order": 2}}}, "takes no language model"),
        ({"decode": {"search": "joint"}}, "only search is greedy"),
        ({"train": {}, "decode": {"beam": 4}}, "decode.beam has no effect, because Whisper"),
        ({"train": {}, "tokens": {"type": "char"}}, "keeps its own tokens.*model.upstream.name"),
        ({"train": {"label_smoothing": 0.2}}, "label_smoothing has no effect, because Whisper"),
        ({"train": {"criterion": "ctc_error"}}, "no CTC head"),
        ({"train": {}, "corpus": {"unlabeled": "test.csv"}}, "Remove corpus.unlabeled"),
    ],
)
def test_planning_refuses_what_whisper_cannot_do(tiny_whisper, workdir, changes, message):
    with pytest.raises(UserError, match=message):
        plan_whisper_experiment(tiny_whisper, **changes)("changed", "urdu")


def test_planning_refuses_suspects_before_whisper_is_trained(tiny_whisper, workdir):
    write_user_corpus()
    evaluation = plan_whisper_experiment(tiny_whisper, train={})("changed", "urdu").evaluation
    with pytest.raises(UserError, match=r"suspects\.tsv needs a CTC head"):
        _ = evaluation.suspects


@pytest.mark.parametrize("model", [{}, {"language": "de"}])
def test_whisper_is_not_imported_if_planning_could_not_read_it(tiny_whisper, workdir, monkeypatch, model):
    monkeypatch.setattr(model_check, "open_config", lambda _model: nullcontext((None, None)))
    experiment = plan_whisper_experiment(tiny_whisper, model=model)("changed", "urdu")
    with pytest.raises(UserError, match="did not plan for Whisper"):
        build_stage(experiment, experiment.model.pretrained[0])
