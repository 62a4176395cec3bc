"""Tokenized sentences as a dataset, for the Transformer language model."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from voxmake.data.arrow_dataset import MappedColumn
from voxmake.data.batch import TextBatch
from voxmake.data.batching import BucketingSampler, IntArray
from voxmake.data.dataset import Dataset, DataSplit, Modality, TrainingData, pad_lengths, pad_tokens
from voxmake.data.labels import add_labels
from voxmake.data.utterances import Column
from voxmake.text.tokenizer import Tokenizer

# A longer line is split, since the cost of attention is quadratic in its length.
MAX_SENTENCE_CHARACTERS = 1000
# Messages identify a sentence by this many of its first characters.
ID_CHARACTERS = 40

TEXT_MODALITY = Modality(
    example_name="sentence",
    unit_name="tokens",
    length_per_unit=1,
    settings_key="lm.train",
    long_example_hint="Use a smaller lm.transformer or a larger GPU.",
    micro_batch_hint="Lower lm.train.batch_tokens to {size:.0f} for each GPU, and run again.",
)


class TextExample(NamedTuple):
    id: str
    labels: Sequence[int]


class TextDataset(Dataset[TextExample]):
    """An example's length is the number of tokens to predict: its labels and the end-of-sentence token."""

    def __init__(self, ids: Column, labels: Column, label_counts: IntArray) -> None:
        self.ids = ids
        self.labels = labels
        self.label_counts = label_counts
        self.lengths = label_counts + 1

    @classmethod
    def from_sentences(cls, sentences: Sequence[str], tokenizer: Tokenizer) -> Self:
        texts = pa.array(
            sentence[start : start + MAX_SENTENCE_CHARACTERS]
            for sentence in sentences
            for start in range(0, len(sentence), MAX_SENTENCE_CHARACTERS)
        )
        labels = add_labels(pa.table({"text": texts}), tokenizer)["labels"]
        label_counts = pc.list_value_length(labels).to_numpy().astype(np.int64)
        ids = pc.utf8_slice_codeunits(texts, 0, ID_CHARACTERS)
        return cls(MappedColumn(ids), MappedColumn(labels), label_counts)

    def read_examples(self, indices: IntArray, step: int | None = None) -> list[TextExample]:
        return [TextExample(self.ids[index], self.labels[index]) for index in indices.tolist()]


def collate_text(examples: Sequence[TextExample], row_count: int, padded_length: int) -> TextBatch:
    labels, label_lengths = pad_tokens([example.labels for example in examples], row_count)
    return TextBatch(
        ids=[example.id for example in examples],
        row_cost=padded_length,
        lengths=pad_lengths([len(example.labels) + 1 for example in examples], row_count),
        labels=labels,
        label_lengths=label_lengths,
    )


def create_text_split(dataset: TextDataset) -> DataSplit[TextExample]:
    return DataSplit(dataset, BucketingSampler(dataset.lengths), collate_text)


def create_text_data(train: TextDataset, valid: TextDataset) -> TrainingData:
    return TrainingData(create_text_split(train), create_text_split(valid), TEXT_MODALITY)
