"""A serializable description of a training run, from which each rank builds its model and data."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors.torch import load_file

from voxmake.config.bundle import WEIGHTS_FILE
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.model import ModelSettings
from voxmake.config.training import TrainSettings
from voxmake.data.arrow_dataset import read_examples
from voxmake.data.dataset import TrainingData
from voxmake.data.lm_dataset import TextDataset, create_text_data
from voxmake.data.lm_text import read_sentences
from voxmake.data.ssl_cache import SslFeatureCache
from voxmake.data.statistics import STATISTICS_FILE
from voxmake.data.stored_utterances import (
    compute_sampling_weights,
    open_utterances,
    read_multitask_annotations,
)
from voxmake.data.utterances import UtteranceSet
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.text.whisper_tokenizer import load_tokenizer
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.distributed import DistributedContext
from voxmake.training.finetune import load_pretrained_weights, select_trained_parameters
from voxmake.training.initialization import init_xavier
from voxmake.training.signals import StopCondition
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer
from voxmake.utils.devices import get_device_name

log = logging.getLogger(__name__)

SPLITS = ("train", "valid")


class SpeechTask(BaseModel):
    """A speech model and its inputs. Each path is a stage's output, and an empty list means none."""

    model: ModelSettings
    pretrained: list[Path]
    upstream: list[Path]
    labels: Path
    statistics: list[Path]
    features: list[Path]
    shards: dict[str, list[Path]]  # by split

    def create_trainer_inputs(
        self, tokenizer: Tokenizer, train: TrainSettings, device: torch.device
    ) -> tuple[AsrModel, TrainingData]:
        model = self.create_model(tokenizer, train).to(device)
        train_set, valid_set = (self.load_utterances(split, tokenizer, train) for split in SPLITS)
        return model, create_speech_data(model, train_set, valid_set, train)

    def create_model(self, tokenizer: Tokenizer, train: TrainSettings) -> AsrModel:
        """Return the model on the CPU, with its initial weights."""
        model = AsrModel(self.model, len(tokenizer))
        if train.init == "xavier":
            init_xavier(model)
        for directory in self.upstream:
            model.load_upstream(load_file(directory / WEIGHTS_FILE))
        for directory in self.pretrained:
            load_pretrained_weights(model, tokenizer, Bundle.load(directory))
        select_trained_parameters(model, train)
        for directory in self.statistics:
            model.normalize.load_state_dict(load_file(directory / STATISTICS_FILE))
        return model

    def load_utterances(self, split: str, tokenizer: Tokenizer, train: TrainSettings) -> UtteranceSet:
        examples = read_examples(self.labels / split)
        utterances = open_utterances(examples, self.shards[split])
        utterances = replace(utterances, word_separator=tokenizer.word_separator)
        if self.model.multitask:
            utterances = replace(utterances, multitask=read_multitask_annotations(examples, tokenizer))
        if train.weights and split == "train":
            utterances = replace(utterances, weights=compute_sampling_weights(examples, train.weights))
        if self.upstream and not self.model.finetunes_upstream:
            utterances = replace(utterances, is_ssl_cacheable=True)
        for directory in self.features:
            cache_path = directory / f"{split}.bin"
            if cache_path.exists():  # The stage writes none if the layers exceed `train.cache_gb`.
                ssl_cache = SslFeatureCache.open(cache_path, examples["id"].to_pylist())
                utterances = replace(utterances, ssl_cache=ssl_cache)
        return utterances


class TextTask(BaseModel):
    """A Transformer language model and the directory of its sentences."""

    lm: TransformerLmSettings
    text: Path

    def create_trainer_inputs(
        self, tokenizer: Tokenizer, _train: TrainSettings, device: torch.device
    ) -> tuple[LanguageModel, TrainingData]:
        train_set, valid_set = (
            TextDataset.from_sentences(read_sentences(self.text, split), tokenizer) for split in SPLITS
        )
        return LanguageModel(self.lm, len(tokenizer)).to(device), create_text_data(train_set, valid_set)


class TrainingJob(BaseModel):
    task: SpeechTask | TextTask
    train: TrainSettings
    tokenizer: Path
    run_directory: Path
    deadline: float | None = None  # the Unix time at which to save a checkpoint and stop


def train_on_rank(job: TrainingJob, distributed: DistributedContext, device: torch.device) -> None:
    """Run `job` as one rank, until it is finished or stopped."""
    torch.manual_seed(job.train.seed)
    model, data = job.task.create_trainer_inputs(load_tokenizer(job.tokenizer), job.train, device)
    parameter_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    log.info(
        "Training %s parameters on %d %ss, with %d x %s, in %s.",
        f"{parameter_count:,}",
        data.train.dataset.source_count,
        data.modality.example_name,
        distributed.world_size,
        get_device_name(device),
        job.run_directory,
    )
    stop = StopCondition(job.deadline, stop_with_parent=distributed.world_size > 1)
    Trainer(model, data, job.train, CheckpointManager(job.run_directory), distributed).train(stop)
