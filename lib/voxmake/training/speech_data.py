"""Chooses the dataset, sampler and collate function that suit a speech model and its device."""

from typing import Any

from voxmake.config.training import AugmentSettings, TrainSettings
from voxmake.data.composite_utterances import add_composites
from voxmake.data.dataset import DataSplit, TrainingData
from voxmake.data.feature_cache import CachedFeatureDataset, create_log_mel_split
from voxmake.data.multitask_dataset import create_multitask_split
from voxmake.data.speech_dataset import create_audio_modality, create_waveform_split
from voxmake.data.ssl_dataset import SslLayerExtractor, create_ssl_split
from voxmake.data.utterances import UtteranceSet
from voxmake.data.whisper_dataset import create_window_split
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.frontend import LogMel

# GPU libraries plan their kernels for each new shape, so padded lengths are multiples of this many hops.
GPU_PADDING_HOPS = 16


def create_speech_data(
    model: AsrModel, train: UtteranceSet, valid: UtteranceSet, settings: TrainSettings
) -> TrainingData:
    """Return the trainer's data. `model` must already be on its device. Only `train` is augmented."""
    train = add_composites(train, settings.augment, model.sample_rate, settings.seed)
    return TrainingData(
        _create_split(model, train, settings.augment, settings.seed),
        _create_split(model, valid, AugmentSettings.from_baselines(), settings.seed),
        create_audio_modality(model.sample_rate),
    )


def _create_split(
    model: AsrModel, utterances: UtteranceSet, augment: AugmentSettings, seed: int
) -> DataSplit[Any]:
    if model.settings.multitask:
        return create_multitask_split(utterances, model.settings, augment, seed)
    if model.whisper:
        return create_window_split(utterances, augment.speeds, model.settings.window_samples)
    is_cuda = model.device.type == "cuda"
    length_multiple = GPU_PADDING_HOPS * model.hop_length if is_cuda else 1
    framing = model.settings.framing
    if utterances.ssl_cache:
        return create_ssl_split(utterances, utterances.ssl_cache, framing, augment.speeds, length_multiple)
    if utterances.is_ssl_cacheable and model.upstream and not is_cuda:
        extractor = SslLayerExtractor(model.upstream, utterances, augment.speeds)
        return create_ssl_split(utterances, extractor, framing, augment.speeds)
    if not is_cuda and isinstance(model.frontend, LogMel):
        dataset = CachedFeatureDataset(utterances, augment.speeds, model.frontend)
        if dataset.fits_in_memory:
            return create_log_mel_split(dataset)
    return create_waveform_split(utterances, augment.speeds, length_multiple)
