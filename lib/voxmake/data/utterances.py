"""A set of utterances as training and decoding read it, whether it is stored in shards or in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

if TYPE_CHECKING:
    from voxmake.data.ssl_cache import SslFeatureCache

Waveform = NDArray[np.float32]


class Column(Protocol):
    """One value for each utterance: a list, or a memory-mapped Arrow column."""

    def __getitem__(self, index: int, /) -> Any: ...


class MultitaskAnnotations(NamedTuple):
    """What a multitask model needs besides the labels, which start with the language and task tokens."""

    transcripts: Column  # with the same two tokens first, or empty if the utterance has no transcript
    prompts: Column  # empty if the utterance has no prompt
    group_ids: NDArray[Any]  # Utterances of one group may share a window.
    transcribed_fraction: float  # of the utterances, those that have a transcript
    no_text_token: int
    no_language_token: int


@dataclass(frozen=True)
class UtteranceSet:
    ids: Column
    sample_counts: NDArray[np.int64]  # each utterance's length, known without reading it
    read_waveforms: Callable[[Sequence[int]], list[Waveform]]
    labels: Column = ()
    label_counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    ssl_cache: "SslFeatureCache | None" = None
    is_ssl_cacheable: bool = False  # whether there would be an `ssl_cache`, given enough disk space
    multitask: MultitaskAnnotations | None = None
    weights: NDArray[np.float32] | None = None  # the expected number of draws in one iteration over the set
    word_separator: Sequence[int] = ()  # the tokens between the labels of two joined utterances
    composite_count: int = 0  # This many utterances at the end were made by `add_composites`.

    @classmethod
    def from_arrays(
        cls, waveforms: Sequence[Waveform], labels: Sequence[Sequence[int]] = (), ids: Sequence[str] = ()
    ) -> Self:
        """Wrap waveforms in memory. Without `ids`, the utterances are named by their indices."""
        return cls(
            ids or [f"utterance-{index}" for index in range(len(waveforms))],
            np.array([len(waveform) for waveform in waveforms], np.int64),
            lambda indices: [waveforms[index] for index in indices],
            labels,
            np.array([len(tokens) for tokens in labels], np.int64),
        )

    def __len__(self) -> int:
        return len(self.sample_counts)

    def read_padded(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the samples (B, N) and the lengths (B,) of the utterances at `indices`."""
        waveforms = [torch.from_numpy(waveform) for waveform in self.read_waveforms(indices)]
        lengths = torch.tensor([len(waveform) for waveform in waveforms])
        return pad_sequence(waveforms, batch_first=True), lengths
