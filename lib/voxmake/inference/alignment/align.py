"""Aligns the lines of a text to one recording."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from voxmake.audio.recordings import Audio, AudioError
from voxmake.corpora.formats.inputs import find_segments
from voxmake.inference.alignment.boundaries import LineSpan, refine_boundaries
from voxmake.inference.alignment.emissions import compute_posteriors
from voxmake.inference.alignment.id_check import check_ids_are_unspoken
from voxmake.inference.alignment.line_words import TextWord, build_words
from voxmake.inference.alignment.lines import TextLine
from voxmake.inference.alignment.result import Alignment, Failure, Segment
from voxmake.inference.alignment.targets import assign_labels
from voxmake.inference.alignment.text_search import Lines, align_words
from voxmake.inference.alignment.token_spans import TokenAlignment
from voxmake.inference.alignment.tokenization import (
    NON_SPEECH_ID,
    WILDCARD_IDS,
    tokenize_lines,
)
from voxmake.inference.alignment.words import AlignedWord, assign_word_times
from voxmake.inference.inputs import AudioArray, AudioPath, is_single_recording, open_inputs
from voxmake.inference.loaded_model import LoadedModel
from voxmake.models.bundle import Bundle
from voxmake.text.tokenizer import UNKNOWN_ID
from voxmake.utils.errors import UserError

MAX_HOURS = 24
ARRAY_RECORDING_ID = "audio"


def align_lines(
    loaded: LoadedModel,
    audio: AudioArray | AudioPath,
    lines: Sequence[TextLine],
    *,
    sample_rate: int | None = None,
    language: str | None = None,
    context_s: float | None = None,
) -> tuple[Alignment, TokenAlignment]:
    """The alignment of the lines, and that of their tokens.

    `sample_rate` is that of an array. `language` and `context_s` are for a multitask model.
    """
    bundle, model_sample_rate = loaded.bundle, loaded.model.sample_rate
    bundle.settings.model.require_ctc("Aligning a text")
    prompt = loaded.create_prompt(language)
    line_words = _build_line_words([line.text for line in lines], bundle)
    lines_with_ids = _build_line_words(
        [f"{line.id} {line.text}" for line in lines if line.has_ambiguous_id], bundle
    )
    if not _collect_tokens(line_words) - set(bundle.tokenizer.tags.values()):
        raise UserError(
            f"The model's tokenizer can encode nothing in the text, from {lines[0].location} on. "
            "Use a model of the text's language."
        )
    used_tokens = _collect_tokens([*line_words, *lines_with_ids])
    label_by_token = assign_labels(used_tokens, bundle.tokenizer)
    recording_id = get_recording_id(audio)
    with _open_recording(audio, recording_id, sample_rate, model_sample_rate) as samples:
        posteriors = compute_posteriors(loaded, samples, label_by_token, prompt, context_s)
        line_words, token_alignment = align_words(line_words, bundle.tokenizer, used_tokens, posteriors)
        if lines_with_ids:
            _, alignment_with_ids = align_words(lines_with_ids, bundle.tokenizer, used_tokens, posteriors)
            check_ids_are_unspoken(lines, token_alignment, alignment_with_ids)
        span_by_line = _find_line_spans(token_alignment, line_words)
        boundaries = refine_boundaries(list(span_by_line.values()), posteriors, samples, model_sample_rate)
        duration = round(len(samples) / model_sample_rate, 3)
    boundaries_by_line = dict(zip(span_by_line, boundaries, strict=True))
    segments, failures = [], []
    for index, (line, word_offsets) in enumerate(
        zip(lines, token_alignment.targets.word_offsets, strict=True)
    ):
        if index in boundaries_by_line:
            segments.append(
                _build_segment(
                    line, line_words[index], word_offsets, token_alignment, *boundaries_by_line[index]
                )
            )
        else:
            reason = _describe_failure(line, word_offsets[-1] - word_offsets[0], len(posteriors))
            failures.append(Failure(line.id, line.text, line.location, reason))
    return Alignment(recording_id, duration, segments, failures), token_alignment


def get_recording_id(audio: AudioArray | AudioPath) -> str:
    """Raises UserError unless `audio` is one recording."""
    if not isinstance(audio, str | os.PathLike):
        if not is_single_recording(audio):
            raise UserError("A text is aligned to one recording. Give one path or one array.")
        return ARRAY_RECORDING_ID
    if not is_single_recording(audio):
        raise UserError(
            f"{audio} is a directory or a table. A text is aligned to one recording, so name that."
        )
    return find_segments([Path(audio)])[0].id


@contextmanager
def _open_recording(
    audio: AudioArray | AudioPath, recording_id: str, array_sample_rate: int | None, sample_rate: int
) -> Iterator[Audio]:
    if array_sample_rate is not None and array_sample_rate <= 0:
        raise UserError("Give the array's sample rate as `rate`, in hertz.")
    # The loop runs once. A file's samples stay readable until the iterator advances.
    for recording in open_inputs(audio, array_sample_rate, sample_rate):
        if isinstance(recording.audio, AudioError):
            raise UserError(f"{recording_id}: {recording.audio.message}.")
        if len(recording.audio) > MAX_HOURS * 3600 * sample_rate:
            raise UserError(f"{recording_id} lasts over {MAX_HOURS} hours. Align a chapter at a time.")
        yield recording.audio


def _build_line_words(texts: list[str], bundle: Bundle) -> Lines:
    line_tokens = tokenize_lines(texts, bundle.tokenizer, bundle.settings.phonemes) if texts else []
    return [
        build_words(text, tokens, bundle.tokenizer) for text, tokens in zip(texts, line_tokens, strict=True)
    ]


def _collect_tokens(line_words: Lines) -> set[int]:
    return {token for words in line_words for word in words for token in word.tokens} - set(WILDCARD_IDS)


def _find_line_spans(token_alignment: TokenAlignment, line_words: Lines) -> dict[int, LineSpan]:
    """By the index of each line that has an aligned token."""
    spans = {}
    for index, word_offsets in enumerate(token_alignment.targets.word_offsets):
        if frames := token_alignment.get_frames(word_offsets[0], word_offsets[-1]):
            tokens = [token for word in line_words[index] for token in word.tokens if token != NON_SPEECH_ID]
            spans[index] = LineSpan(
                *token_alignment.get_time_range(frames),
                starts_with_wildcard=tokens[0] == UNKNOWN_ID
                and token_alignment.has_speech_near(frames.start, word_offsets[0]),
                ends_with_wildcard=tokens[-1] == UNKNOWN_ID
                and token_alignment.has_speech_near(frames.stop, word_offsets[-1]),
            )
    return spans


def _build_segment(
    line: TextLine,
    text_words: Sequence[TextWord],
    word_offsets: list[int],
    token_alignment: TokenAlignment,
    start_s: float,
    end_s: float,
) -> Segment:
    words = []
    for word, offsets in zip(text_words, itertools.pairwise(word_offsets), strict=True):
        frames = token_alignment.get_frames(*offsets)
        time_range = token_alignment.get_time_range(frames) if frames else None
        confidence = token_alignment.compute_confidence(*offsets) if frames else 0.0
        words.append(AlignedWord(word.text, word.is_spoken, time_range, confidence))
    # Adding 0.0 turns -0.0 into 0.0.
    score = round(token_alignment.compute_score(word_offsets[0], word_offsets[-1]), 4) + 0.0
    timed_words = assign_word_times(words, start_s, end_s)
    return Segment(line.id, line.text, round(start_s, 3), round(end_s, 3), score, timed_words)


def _describe_failure(line: TextLine, token_count: int, frame_count: int) -> str:
    if not line.text:
        return "has no text"
    if not token_count:
        return "has nothing that the model's tokenizer can encode. Write it out as it is spoken"
    if token_count > frame_count:
        return f"has {token_count} tokens, and the audio has only {frame_count} encoder frames"
    return "was not found between its neighbours. Check its words and its position in the text"
