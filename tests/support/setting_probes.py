"""Probes that reduce a recipe to what it does: its planned stages, its training steps or its search results.

Each runs in a working directory that `write_probe_inputs` has filled, and returns a comparable value.
"""

import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from voxmake.config.bundle import BundleSettings
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.model import PretrainedSettings
from voxmake.config.resolved import ResolvedConfig
from voxmake.data.lm_dataset import create_text_data
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.decode import DecodeOptions, decode_utterances
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.models.bundle import Bundle
from voxmake.models.importers.loading import load_bundle
from voxmake.models.ngram.estimate import estimate_ngrams
from voxmake.models.ngram.model import NgramModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.resources import ResourceEstimator
from voxmake.pipeline.stages._model import resolve_model_settings
from voxmake.text.tokenizer import WORD_MARK, Tokenizer
from voxmake.training.auto_config import adapt_config
from voxmake.training.auto_model import CorpusProfile
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.job import SpeechTask
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer

from support.models import make_noise, make_peaked_model, make_tiny_model, make_tone_dataset
from support.multitask import SYMBOLS, make_multitask_tone_dataset
from support.snapshots.corpus import write_user_corpus
from support.snapshots.hashes import plan_every_stage
from support.stages import build_stage
from support.training import make_text_dataset
from support.upstreams import save_tiny_upstream

EXPERIMENT = "changed", "urdu"
STEP_COUNT = 2
WORDS = [WORD_MARK + word for word in "abcd"]


def write_probe_inputs():
    """Write a corpus, two upstreams, and the models `ctc-model` and `wav2vec2-model` for `model.from`."""
    write_user_corpus()
    shutil.copy("test.csv", "other.csv")
    Path("other.txt").write_text("ca\tc a\n")
    Path("g2p.py").write_text("def convert(text):\n    return text\n")
    save_tiny_upstream(Path("upstream"), with_head=True, num_hidden_layers=2)
    save_tiny_upstream(Path("other-upstream"), num_hidden_layers=1)
    model = make_tiny_model(len(make_tokenizer()), decoder=None, normalize="utterance")
    bundles = {
        "ctc-model": Bundle(BundleSettings(text={}, model=model.settings), make_tokenizer(), model),
        "wav2vec2-model": load_bundle("upstream"),
    }
    for name, bundle in bundles.items():
        Path(name).mkdir()
        bundle.save(Path(name))


@cache
def make_tokenizer():
    return Tokenizer.from_vocabulary(WORDS, "word").with_symbols(SYMBOLS)


def probe_plan(config):
    """Return the planned stages' paths, and what the GPU stages request from a cluster."""
    stages = plan_every_stage(config, "/".join(EXPERIMENT)).store.stages
    estimator = ResourceEstimator(config.cluster, lambda partition: [])
    return {
        path: stage.spec.estimate_resources
        and (estimator.get_placement(stage), estimator.estimate_runtime_minutes(stage, 1))
        for path, stage in stages.items()
    }


def probe_tokenizer(config):
    texts = ["the cat sat on the mat", "a rat ate that hat", "that cat ate the rat"] * 5
    return Tokenizer.train(texts, config.get_recipe(*EXPERIMENT).tokens).get_vocabulary()


def resolve_training(config):
    """Return a `SpeechTask` and the settings that the train stage would resolve, on a very fast machine."""
    recipe, upstream = config.get_recipe(*EXPERIMENT), []
    pretrained = [Path(recipe.model.source)] if isinstance(recipe.model, PretrainedSettings) else []
    if not pretrained and recipe.model.upstream:
        experiment = Planner(config).get_experiment(*EXPERIMENT)
        upstream = [build_stage(experiment, stage) for stage in experiment.model.upstream]
    resolved = ResolvedConfig(
        model=resolve_model_settings(recipe.model, pretrained, upstream), train=recipe.train
    )
    if recipe.adapt:
        explicit_keys = recipe.get_explicit_keys("model", "train")
        corpus = CorpusProfile(1, np.array([16000]), np.array([8]))
        resolved = adapt_config(resolved, explicit_keys, corpus, bool(pretrained), lambda *_: (1e-9, 25))
    task = SpeechTask(
        model=resolved.model,
        pretrained=pretrained,
        upstream=upstream,
        labels=Path(),
        statistics=[],
        features=[],
        shards={},
    )
    return task, resolved.train


def probe_training(config):
    task, train = resolve_training(config)
    torch.manual_seed(train.seed)
    model = task.create_model(make_tokenizer(), train)
    utterances = _make_utterances(is_multitask=bool(task.model.multitask))
    return _take_steps(model, create_speech_data(model, utterances, utterances, train), train)


def probe_lm_training(config):
    lm = config.get_recipe(*EXPERIMENT).lm
    if not lm.transformer:
        return None
    torch.manual_seed(lm.train.seed)
    dataset = make_text_dataset([[2, 3, 4], [5, 4], [3, 3, 2, 5], [4, 2]] * 2)
    return _take_steps(
        LanguageModel(lm.transformer, 8), create_text_data(dataset, dataset), lm.train.to_train_settings()
    )


def probe_search(config):
    recipe = config.get_recipe(*EXPERIMENT)
    model, transformer, ngram = _make_search_models()
    if recipe.lm.ngram and recipe.lm.ngram.unit == "word":
        ngram = NgramModel.from_levels(*estimate_ngrams([["b"]], 2))
    fusion = ShallowFusion.from_models(
        torch.device("cpu"),
        recipe.lm.transformer and transformer,
        recipe.lm.ngram and ngram,
        make_tokenizer(),
    )
    utterances = UtteranceSet.from_arrays(make_noise(0.5))
    (result,) = decode_utterances(model, utterances, recipe.decode, DecodeOptions(nbest=3), fusion)
    return [(hypothesis.tokens, hypothesis.score) for hypothesis in result.hypotheses]


def _take_steps(model, data, settings):
    """Return the weights after a few steps, and what else the settings decide about the run."""
    trainer = Trainer(model, data, settings, CheckpointManager(Path("unused")))
    plans = islice(trainer.sampler.iter_plans(trainer.state), 20)
    batch_sizes = [plan.example_count for plan in plans if plan.split == "train"]
    is_compiled = trainer._should_compile() and bool(model.get_layers(include_pretrained=False))
    saved_shapes = []  # Activation checkpointing saves fewer tensors.

    def record_shape(tensor):
        saved_shapes.append(tensor.shape)
        return tensor.detach()

    with (
        closing(trainer.iter_steps()) as steps,
        torch.autograd.graph.saved_tensors_hooks(record_shape, lambda x: x),
    ):
        for plan, batches, _ in islice((step for step in steps if step[0].split == "train"), STEP_COUNT):
            trainer.run_step(plan, batches)
            trainer.state.step += 3  # The next step is then after the warm-up.
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    assert weights.isfinite().all()
    return hash(weights.numpy().tobytes()), batch_sizes, is_compiled, len(saved_shapes)


@cache
def _make_utterances(is_multitask):
    utterances = (make_multitask_tone_dataset if is_multitask else make_tone_dataset)(6)
    # With one tone's label, every utterance has enough frames at any subsampling.
    labels = [tokens[: 3 if is_multitask else 1] for tokens in utterances.labels]
    return replace(utterances, labels=labels, label_counts=np.array(list(map(len, labels))))


@cache
def _make_search_models():
    model = make_peaked_model(len(make_tokenizer()), seed=0)
    sizes = {"blocks": 1, "heads": 2, "ffn_units": 16, "width": 16, "embedding": 8}
    transformer = LanguageModel(TransformerLmSettings(**sizes), len(make_tokenizer()))
    ngram = NgramModel.from_levels(
        *estimate_ngrams([WORDS, WORDS[::-1]], 2, [*make_tokenizer().get_vocabulary(), WORD_MARK])
    )
    return model, transformer, ngram
