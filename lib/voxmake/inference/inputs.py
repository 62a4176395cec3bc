"""The forms of audio that the Python API accepts."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from voxmake.audio.recordings import convert_array, open_segments
from voxmake.audio.segment import AudioSegment
from voxmake.corpora.formats.inputs import find_segments
from voxmake.corpora.formats.splits import is_split
from voxmake.inference.chunking import InputRecording

# Floats in [-1, 1] or PCM integers: (samples,), or two-dimensional with the channels on the shorter axis.
AudioArray = NDArray[Any] | Tensor
# An audio file, a directory of them, or a table or Kaldi directory that lists them.
AudioPath = str | os.PathLike[str]
AudioSource = AudioArray | AudioPath | AudioSegment
AudioSources = Sequence[AudioSource] | Iterator[AudioSource]


def open_inputs(
    audio: AudioSource | AudioSources, array_sample_rate: int | None, sample_rate: int
) -> Iterator[InputRecording]:
    """Open each recording lazily, at `sample_rate`. An array's id is its index in `audio`.

    A recording's audio can be read until the next recording is requested.
    """
    sources = audio if _is_collection(audio) else [audio]
    for are_paths, consecutive in itertools.groupby(enumerate(sources), lambda pair: _is_path(pair[1])):
        if are_paths:
            paths = (source for _, source in consecutive if _is_path(source))
            segments = find_segments(
                [path if isinstance(path, AudioSegment) else Path(path) for path in paths]
            )
            yield from itertools.starmap(InputRecording, open_segments(segments, sample_rate))
            continue
        for index, array in consecutive:
            samples = convert_array(cast(AudioArray, array), array_sample_rate or sample_rate, sample_rate)
            # An iterator can refill one buffer while its earlier contents still wait for their batch.
            if isinstance(sources, Iterator) and isinstance(samples, np.ndarray):
                samples = samples.copy()
            yield InputRecording(str(index), samples)


def is_single_recording(audio: AudioSource | AudioSources) -> bool:
    if isinstance(audio, str | os.PathLike):
        return not (Path(audio).is_dir() or is_split(Path(audio)))
    return not _is_collection(audio)


def _is_collection(audio: object) -> TypeGuard[AudioSources]:
    return isinstance(audio, list | tuple | Iterator) and not _is_path(audio)


def _is_path(source: object) -> TypeGuard[AudioPath | AudioSegment]:
    return isinstance(source, str | os.PathLike | AudioSegment)
