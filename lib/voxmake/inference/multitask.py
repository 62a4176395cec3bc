"""Transcribes or translates recordings with a multitask model, and identifies their language."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import torch

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.batch_size import get_batch_seconds
from voxmake.inference.chunking import InputRecording, RecordingInfo, WindowChunker
from voxmake.inference.decode import DecodeOptions, DecodeResult
from voxmake.inference.encoder_outputs import group_by_recording, iter_encoder_outputs
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.search.hypothesis import TokenSpan
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.inference.transcript import Transcript, Word, join_nbest_lists, make_timed_words
from voxmake.inference.window_decoder import WindowDecoder, WindowResult
from voxmake.models.nn.asr_model import BLANK
from voxmake.text.tokenizer import UNKNOWN_ID


def iter_multitask_transcripts(
    loaded: LoadedModel,
    recordings: Iterable[InputRecording],
    settings: DecodeSettings,
    options: DecodeOptions,
    prompt: TaskPrompt,
    always_overlaps: bool = False,
) -> Iterator[Transcript]:
    """Yield one transcript for each recording, in order. The recordings' windows share batches."""
    chunker = WindowChunker(
        loaded.model,
        get_batch_seconds(loaded.model, settings),
        prompt,
        settings.context_s,
        always_overlaps,
        # A language model has never seen the special tokens that the first frames emit.
        drops_prefix=any(loaded.fusion) and settings.search != "greedy",
        uses_vad=settings.vad,
    )
    decoder, builder = WindowDecoder(loaded, settings, options), _TranscriptBuilder(loaded, options.nbest)
    outputs = iter_encoder_outputs(
        recordings, chunker, decoder.launch_batch, loaded.precision, options.with_layers
    )
    with closing(outputs):
        for results in group_by_recording(decoder.iter_results(outputs)):
            recording = results[0][0].recording
            yield builder.build_transcript(recording, [window for _, window in results if window])


class _TranscriptBuilder:
    def __init__(self, loaded: LoadedModel, nbest: int) -> None:
        self.loaded, self.nbest = loaded, nbest
        self.tokenizer = loaded.bundle.tokenizer
        self.non_text_tokens = {BLANK, UNKNOWN_ID, *self.tokenizer.symbols.values()}

    def build_transcript(self, recording: RecordingInfo, windows: Sequence[WindowResult]) -> Transcript:
        if recording.error:
            return Transcript(recording.id, error=recording.error)
        segments = [window.decoded for window in windows if window.decoded]
        alternatives = join_nbest_lists(
            [segment.hypotheses for segment in segments], self.nbest, self._decode_text
        )
        return Transcript(
            recording.id,
            alternatives[0].text,
            recording.duration,
            self._make_words(segments, recording.duration),
            alternatives,
            languages=self._compute_language_probabilities(windows),
            layers=self._decode_layers(windows),
        )

    def _decode_text(self, token_lists: Iterable[Iterable[int]]) -> str:
        tokens = itertools.chain.from_iterable(token_lists)
        return self.tokenizer.decode([token for token in tokens if token not in self.non_text_tokens])

    def _make_words(self, segments: Sequence[DecodeResult], duration: float) -> list[Word]:
        first_frame_s, frame_s = self.loaded.first_frame_s, self.loaded.frame_s
        max_frame = max(0, int((duration - first_frame_s) / frame_s))

        def clamp_frame(frame: int) -> int:
            # A padded window can emit tokens in its prefix frames, and after the audio ends.
            return min(max(0, frame), max_frame)

        tokens, spans = [], []
        for segment in segments:
            if not segment.spans:
                continue
            for token, span in zip(segment.hypotheses[0].tokens, segment.spans, strict=True):
                if token not in self.non_text_tokens:
                    tokens.append(token)
                    spans.append(
                        TokenSpan(
                            clamp_frame(span.first_frame), clamp_frame(span.last_frame), span.confidence
                        )
                    )
        return make_timed_words(self.tokenizer, tokens, spans, first_frame_s, frame_s, duration)

    def _compute_language_probabilities(self, windows: Sequence[WindowResult]) -> dict[str, float]:
        votes = [window.language_vote for window in windows if window.language_vote is not None]
        if not votes:
            return {}
        assert self.loaded.special_tokens
        totals = functools.reduce(torch.add, votes)
        probabilities = zip(
            self.loaded.special_tokens.languages, (totals / totals.sum()).tolist(), strict=True
        )
        return dict(sorted(probabilities, key=lambda item: -item[1]))

    def _decode_layers(self, windows: Sequence[WindowResult]) -> dict[int, str]:
        path_by_block: dict[int, list[int]] = defaultdict(list)
        for window in windows:
            for block, path in window.layer_paths.items():
                path_by_block[block] += path
        return {
            block: " ".join(self._decode_text([[token for token, _ in itertools.groupby(path)]]).split())
            for block, path in path_by_block.items()
        }
