"""A multitask model's examples: windows of one length, each with its language, task and prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from voxmake.config.model import PREFIX_FRAMES, ModelSettings
from voxmake.config.training import AugmentSettings
from voxmake.data.batch import MultitaskBatch
from voxmake.data.batching import FixedLengthSampler, IntArray
from voxmake.data.dataset import DataSplit, pad_lengths, pad_tokens
from voxmake.data.speech_dataset import UtteranceDataset, count_rows_by_speed
from voxmake.data.speed_perturbation import SpeedPerturbation
from voxmake.data.utterances import MultitaskAnnotations, UtteranceSet, Waveform

# Filling a window ends once this many sampled utterances did not fit in the remaining space.
MAX_REJECTIONS = 4


class WindowExample(NamedTuple):
    id: str  # of the first utterance
    waveform: Waveform  # at its original speed
    offset: int  # samples of silence before the waveform
    speed_index: int
    prefix: Sequence[int]
    prompt: Sequence[int]
    labels: Sequence[int]
    transcript: Sequence[int]


class MultitaskDataset(UtteranceDataset[WindowExample]):
    def __init__(
        self, utterances: UtteranceSet, model: ModelSettings, augment: AugmentSettings, seed: int
    ) -> None:
        assert utterances.multitask
        self.utterances = utterances
        self.annotations = utterances.multitask
        self.speeds = augment.speeds
        self.augment = augment
        self.seed = seed
        self.window_samples = model.window_samples
        self.window_frames = model.framing.count_encoder_frames(model.window_samples)
        self.sample_rate = model.frontend.sample_rate
        self.lengths = np.broadcast_to(np.int64(self.window_samples), len(utterances) * len(self.speeds))

    def read_examples(self, indices: IntArray, step: int | None = None) -> list[WindowExample]:
        return [self._read_window(index, step) for index in indices.tolist()]

    def _read_window(self, index: int, step: int | None) -> WindowExample:
        """The random draws depend only on `step` and `index`, whichever rank reads the example."""
        utterances, annotations = self.utterances, self.annotations
        speed_index, first_utterance = divmod(index, len(utterances))
        max_samples = int(self.window_samples * self.speeds[speed_index])
        utterance_indices, offset = [first_utterance], 0
        prompt = annotations.prompts[first_utterance]
        prefix = list(utterances.labels[first_utterance][:PREFIX_FRAMES])
        if step is not None:
            rng = np.random.default_rng([self.seed, step, index])
            utterance_indices, offset = self._sample_layout(first_utterance, max_samples, rng)
            if rng.random() < self.augment.drop_prompt:
                prompt = []
            if rng.random() < self.augment.drop_language:
                prefix[0] = annotations.no_language_token
        return WindowExample(
            id=utterances.ids[first_utterance],
            waveform=np.concatenate(utterances.read_waveforms(utterance_indices))[:max_samples],
            offset=offset,
            speed_index=speed_index,
            prefix=prefix,
            prompt=prompt or [annotations.no_text_token],
            labels=_join_labels([utterances.labels[member] for member in utterance_indices]),
            transcript=_join_labels([annotations.transcripts[member] for member in utterance_indices]),
        )

    def _sample_layout(
        self, first_utterance: int, max_samples: int, rng: np.random.Generator
    ) -> tuple[list[int], int]:
        """Return the utterances of a window, and the samples of silence before them."""
        sample_counts, utterance_indices = self.utterances.sample_counts, [first_utterance]
        free_samples = max_samples - sample_counts[first_utterance]
        if rng.random() < self.augment.fill_window:
            candidates = self._indices_by_group[self.annotations.group_ids[first_utterance]]
            # Half of the frames, so that a blank fits between any two labels.
            free_labels = self.window_frames // 2 - self._count_labels(first_utterance)
            rejection_count = 0
            while rejection_count < MAX_REJECTIONS:
                candidate = int(candidates[rng.integers(len(candidates))])
                if sample_counts[candidate] <= free_samples and self._count_labels(candidate) <= free_labels:
                    utterance_indices.append(candidate)
                    free_samples -= sample_counts[candidate]
                    free_labels -= self._count_labels(candidate)
                else:
                    rejection_count += 1
        max_offset = min(free_samples, int(self.augment.leading_silence_s * self.sample_rate))
        return utterance_indices, int(rng.integers(max(0, max_offset) + 1))

    def _count_labels(self, utterance_index: int) -> int:
        """Count the tokens after the prefix, in the labels or the transcript, whichever is longer."""
        label_count = int(self.utterances.label_counts[utterance_index])
        return max(label_count, len(self.annotations.transcripts[utterance_index])) - PREFIX_FRAMES

    @cached_property
    def _indices_by_group(self) -> dict[int, IntArray]:
        group_ids = self.annotations.group_ids
        order = np.argsort(group_ids, kind="stable")
        unique_ids, starts = np.unique(group_ids[order], return_index=True)
        return dict(zip(unique_ids.tolist(), np.split(order, starts[1:]), strict=True))


@dataclass(frozen=True)
class MultitaskCollator:
    """Pads every row to the full window, whatever the padded length that the sampler asks for."""

    window_samples: int
    speeds: Sequence[float]
    annotations: MultitaskAnnotations

    def __call__(
        self, examples: Sequence[WindowExample], row_count: int, _padded_length: int
    ) -> MultitaskBatch:
        no_text_token = self.annotations.no_text_token
        audio = np.zeros((row_count, math.ceil(self.window_samples * max(self.speeds))), np.float32)
        prefix = np.full((row_count, PREFIX_FRAMES), no_text_token)
        for row, example in enumerate(examples):
            audio[row, example.offset : example.offset + len(example.waveform)] = example.waveform
            prefix[row] = example.prefix
        labels, label_lengths = pad_tokens([example.labels for example in examples], row_count)
        transcripts, transcript_lengths = pad_tokens([example.transcript for example in examples], row_count)
        # Attention over no token is NaN, so empty rows get a prompt too.
        empty_prompts = [[no_text_token]] * (row_count - len(examples))
        prompts, prompt_lengths = pad_tokens(
            [*(example.prompt for example in examples), *empty_prompts], row_count
        )
        return MultitaskBatch(
            ids=[example.id for example in examples],
            row_cost=self.window_samples,
            lengths=pad_lengths([self.window_samples] * len(examples), row_count),
            labels=labels,
            label_lengths=label_lengths,
            audio=torch.from_numpy(audio),
            row_counts_by_speed=count_rows_by_speed(
                [example.speed_index for example in examples], self.speeds
            ),
            prefix=torch.from_numpy(prefix),
            prompts=prompts,
            prompt_lengths=prompt_lengths,
            transcripts=transcripts,
            transcript_lengths=transcript_lengths,
            # With this weight, the transcript loss is a mean over the utterances that have a transcript.
            transcript_weights=(transcript_lengths > 0) / (self.annotations.transcribed_fraction or 1.0),
        )


def create_multitask_split(
    utterances: UtteranceSet, model: ModelSettings, augment: AugmentSettings, seed: int
) -> DataSplit[WindowExample]:
    """Return a split of `MultitaskBatch`. `seed` and the step determine the augmentation of a window."""
    dataset = MultitaskDataset(utterances, model, augment, seed)
    sampler = FixedLengthSampler(len(dataset.lengths), model.window_samples, dataset.get_sampling_weights())
    collate = MultitaskCollator(model.window_samples, augment.speeds, dataset.annotations)
    return DataSplit(dataset, sampler, collate, SpeedPerturbation(augment.speeds))


def _join_labels(sequences: Sequence[list[int]]) -> list[int]:
    """Concatenate label sequences, keeping only the first one's prefix."""
    first, *rest = sequences
    return [*first, *(token for sequence in rest for token in sequence[PREFIX_FRAMES:])]
