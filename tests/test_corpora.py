"""LibriTTS and the Microsoft corpus, in archives with their real layouts, and their published recipes."""

import io
import zipfile

import pytest
import torch
from support.corpus import encode_wav, make_tar, make_tone, write_tree
from support.stages import build_stage, read_tsv_rows
from support.workflow import parse_job_counts, run_snakemake
from voxmake.config.loading import Config
from voxmake.config.upstream import UpstreamInfo
from voxmake.data.stored_utterances import open_utterances
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_arrow_table

LIBRITTS_SUBSETS = [
    "train-clean-100",
    "train-clean-360",
    "train-other-500",
    "dev-clean",
    "dev-other",
    "test-clean",
    "test-other",
]
HUBERT_LARGE = {
    "model_type": "hubert",
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}


def read_utterances(source, recipe, language, split):
    """Return {id: (text, speaker, number of samples)}, read as training and decoding read a split."""
    corpus = recipe.partition("-")[0]
    config = Config({"sources": {corpus: str(source)}, "recipes": {recipe: {"corpus": {"train_parts": 2}}}})
    experiment = Planner(config).get_experiment(recipe, language)
    shards, manifest = experiment.data.plan_split(split)
    table = read_arrow_table(build_stage(experiment, manifest) / "manifest.parquet")
    utterances = open_utterances(table, [build_stage(experiment, shard) for shard in shards])
    return {
        row["id"]: (row["text"], row["speaker"], len(waveform))
        for row, waveform in zip(table.to_pylist(), utterances.read_waveforms(range(len(table))), strict=True)
    }


def make_libritts_files(subset):
    speaker = 10 + LIBRITTS_SUBSETS.index(subset)
    stem = f"LibriTTS/{subset}/{speaker}/7/{speaker}_7"
    return {
        "LibriTTS/SPEAKERS.txt": b"; a comment",
        f"{stem}_000001_000000.wav": encode_wav(make_tone(speaker / 10, sample_rate=24000), 24000),
        f"{stem}_000001_000000.normalized.txt": b'"Two," he said.',
        f"{stem}_000001_000000.original.txt": b'"2," he said.',
        f"LibriTTS/{subset}/{speaker}/7/._{speaker}_7_000001_000000.normalized.txt": b"\0\5\xff",
        f"{stem}.trans.tsv": f"{speaker}_7_000009_000000\tno audio\tno audio\n".encode(),
    }


@pytest.mark.parametrize("is_packed", [True, False])
def test_libritts_joins_its_subsets(workdir, is_packed):
    for subset in LIBRITTS_SUBSETS:
        files = make_libritts_files(subset)
        write_tree(workdir / "corpus", {f"{subset}.tar.gz": make_tar(files, "w:gz")} if is_packed else files)
    phonemes = '"tˈuː," hiː sˈɛd.'
    for split, speakers in {"train": (10, 11, 12), "valid": (13, 14), "test-other": (16,)}.items():
        assert read_utterances(workdir / "corpus", "libritts", "en", split) == {
            f"{speaker}_7_000001_000000": (phonemes, str(speaker), 1600 * speaker) for speaker in speakers
        }


def make_microsoft_files(train_count):
    files = {}
    for index, language in enumerate(("te", "ta", "gu")):
        for split, ids in (("Train", range(train_count)), ("Test", range(2))):
            directory = f"microsoftspeechcorpusindianlanguages/{language}-in-{split}"
            files |= {
                f"{directory}/Audios/{number:09d}.wav": encode_wav(make_tone(0.2 + index / 10))
                for number in ids
            }
            files[f"{directory}/transcription.txt"] = "".join(
                f"{number:09d}\t{language} {number}\r\n" for number in reversed(ids)
            ).encode()
    return files | {"microsoftspeechcorpusindianlanguages/te-in-Measurement/Audios/000000001.wav": b""}


def make_zip(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_microsoft_pools_languages_and_holds_out_the_same_dev_set_from_any_copy(workdir):
    (workdir / "all.zip").write_bytes(make_zip(make_microsoft_files(40)))
    train, valid, dev = (
        read_utterances("all.zip", "microsoft-fbank", "te", split) for split in ("train", "valid", "dev")
    )
    assert valid == dev
    assert sorted([*train, *dev]) == [f"{number:09d}" for number in range(40)]
    larger_corpus = write_tree(workdir / "tree", make_microsoft_files(400))
    larger_dev = read_utterances(larger_corpus, "microsoft-fbank", "te", "dev")
    assert {name: utterance for name, utterance in larger_dev.items() if int(name) < 40} == dev != {}
    assert 10 <= len(larger_dev) <= 30
    pooled = read_utterances("all.zip", "microsoft-fbank", "multi", "test")
    assert len(pooled) == 6
    assert (pooled["ta_000000001"], pooled["gu_000000000"]) == (("ta 1", "", 4800), ("gu 0", "", 6400))


def test_a_truncated_zip_is_rejected(workdir):
    (workdir / "all.zip").write_bytes(make_zip(make_microsoft_files(2))[:-99])
    with pytest.raises(UserError, match=r"all\.zip is not a valid archive"):
        read_utterances("all.zip", "microsoft-fbank", "te", "test")


def test_dry_runs_plan_every_recipe_and_explain_how_to_get_the_microsoft_corpus(tmp_path):
    output = run_snakemake(tmp_path, "-n", "results/microsoft/te/wer.tsv", succeeds=False)
    assert "microsoft.com" in output
    assert "sources.microsoft" in output
    (tmp_path / "all.zip").touch()
    recipes = ("libritts", "microsoft", "microsoft-wav2vec2", "microsoft-fbank")
    targets = [f"results/{recipe}/wer.tsv" for recipe in recipes]
    job_counts = parse_job_counts(run_snakemake(tmp_path, "-n", *targets, sources={"microsoft": "all.zip"}))
    expected = {"download": 7, "train": 13, "upstream": 2, "features": 0, "tune": 12, "score": 28}
    expected |= {"train_lm": 5, "ngram": 5, "phonemize": 6}
    assert {rule: job_counts.get(rule, 0) for rule in expected} == expected


def count_trainable_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("name", "language", "parameter_count", "lm_parameter_count"),
    [
        ("libritts", "en", 141_386_952, None),
        ("microsoft", "te", 44_353_529, 50_634_440),
        ("microsoft-wav2vec2", "ta", 31_795_193, 50_634_440),
        ("microsoft-fbank", "gu", 43_091_856, 50_634_440),
        ("microsoft-fbank", "multi", 43_245_856, 50_762_640),
    ],
)
@pytest.mark.xdist_group("transformers")
def test_the_models_have_the_published_sizes(name, language, parameter_count, lm_parameter_count):
    recipe = Config({}).get_recipe(name, language)
    settings, vocabulary_size = recipe.model, recipe.tokens.size
    if settings.upstream:
        info = UpstreamInfo(hub_id=None, standardizes=True, architecture=HUBERT_LARGE)
        settings = settings.model_copy(
            update={"upstream": settings.upstream.model_copy(update={"fetched": info})}
        )
    with torch.device("meta"):
        model = AsrModel(settings, vocabulary_size)
        lm = LanguageModel(recipe.lm.transformer, vocabulary_size) if recipe.lm.transformer else None
    assert count_trainable_parameters(model) == parameter_count
    assert (count_trainable_parameters(lm) if lm else None) == lm_parameter_count


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["demo-libritts/en", "demo-microsoft/te"])
def test_the_synthetic_demos_reach_a_low_error_rate(tmp_path, experiment):
    run_snakemake(tmp_path, f"results/{experiment}/wer.tsv", "--cores", "1")
    assert all(float(row["err"]) < 15 for row in read_tsv_rows(tmp_path / f"results/{experiment}/wer.tsv"))
