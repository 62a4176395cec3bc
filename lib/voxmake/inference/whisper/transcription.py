"""Transcribes or translates recordings with Whisper, and identifies their language."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from voxmake.config.decoding import DecodeSettings
from voxmake.data.utterances import Waveform
from voxmake.inference.chunking import Chunk, ChunkAudio, InputRecording, RecordingInfo
from voxmake.inference.decode import DecodeOptions, check_search
from voxmake.inference.encoder_outputs import (
    EncodedBatch,
    group_by_recording,
    iter_chunk_results,
    iter_encoder_outputs,
)
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.non_speech import warn_no_speech
from voxmake.inference.precision import autocast, check_scores
from voxmake.inference.segmentation import find_middle_pause
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.inference.transcript import Alternative, Transcript, Word
from voxmake.inference.whisper.chunking import create_whisper_chunker
from voxmake.inference.whisper.prompt import UNDETECTED, create_prefix
from voxmake.inference.whisper.search import TextHypothesis, complete_hypotheses
from voxmake.inference.whisper.word_times import time_words
from voxmake.models.nn.whisper_decoder import DecoderCache

# No speech has more tokens: a script that Whisper spells in bytes takes three for each character.
MAX_TOKENS_PER_S = 50
EXTRA_TOKEN_COUNT = 10
# The thresholds of Whisper's authors for a hallucination: on the probability of the no-speech token, and on
# the mean log-probability of the text's tokens.
MIN_NO_SPEECH_PROBABILITY = 0.6
MAX_HALLUCINATION_LOG_PROB = -1.0


class ChunkResult(NamedTuple):
    text: str
    score: float
    words: list[Word]
    # If the language is detected: each one's probability times the sample count, summed over this chunk and
    # the earlier ones of its recording. So a short chunk does not switch the language.
    language_votes: Tensor | None = None


def iter_whisper_transcripts(
    loaded: LoadedModel,
    recordings: Iterable[InputRecording],
    settings: DecodeSettings,
    options: DecodeOptions,
    prompt: TaskPrompt,
) -> Iterator[Transcript]:
    """Yield one transcript for each recording, in order. The recordings' chunks share batches."""
    check_search(loaded.model, settings)
    transcriber = _Transcriber(loaded, settings, options, prompt)
    outputs = iter_encoder_outputs(
        recordings, transcriber.chunker, transcriber.decode_batch, loaded.precision
    )
    with closing(outputs):
        for results in group_by_recording(iter_chunk_results(outputs)):
            yield transcriber.build_transcript(results)


class _Transcriber:
    """Decodes one stream of chunks, which must arrive in order."""

    def __init__(
        self, loaded: LoadedModel, settings: DecodeSettings, options: DecodeOptions, prompt: TaskPrompt
    ) -> None:
        assert loaded.model.whisper
        self.loaded, self.options, self.prompt, self.uses_vad = loaded, options, prompt, settings.vad
        self.decoder, self.whisper = loaded.model.whisper, loaded.model.whisper.settings
        self.chunker = create_whisper_chunker(loaded.model, settings)
        self._pending_votes: Tensor | None = None  # of the recording that the last batch left unfinished

    def decode_batch(self, batch: EncodedBatch) -> list[ChunkResult]:
        with autocast(self.loaded.model.device, self.loaded.precision):
            cache = self.decoder.create_cache(batch.encoded)
            language_probs, no_speech_probs = self._classify_chunks(cache, len(batch.chunks))
            votes = self._accumulate_votes(batch.chunks, language_probs)
            hypotheses = list(map(self._start_hypothesis, batch.chunks, votes))
            complete_hypotheses(self.decoder, batch.encoded, cache, hypotheses)
        del cache
        results = []
        for row, hypothesis in enumerate(hypotheses):
            item = ChunkAudio(batch.chunks[row], batch.waveforms[row])
            may_be_non_speech = self._may_be_non_speech(item.chunk.recording)
            if may_be_non_speech and _is_hallucination(hypothesis, no_speech_probs[row]):
                result = ChunkResult("", 0.0, [])
            else:
                result = self._finish_chunk(item, batch.encoded[row], hypothesis)
            results.append(result._replace(language_votes=votes[row]))
        # This comes last, because a batch that runs out of memory is repeated in parts.
        self._pending_votes = None if batch.chunks[-1].is_last else votes[-1]
        return results

    def build_transcript(self, results: Sequence[tuple[Chunk, ChunkResult | None]]) -> Transcript:
        last_chunk, last_result = results[-1]
        recording = last_chunk.recording
        if recording.error:
            return Transcript(recording.id, error=recording.error)
        text, score, words, _ = _join_results([result for _, result in results if result])
        if not text and (last_result or not last_chunk.has_speech) and self._may_be_non_speech(recording):
            warn_no_speech(recording.id)
        languages = {}
        if last_result and (votes := last_result.language_votes) is not None:
            probabilities = zip(self.whisper.languages, (votes / votes.sum()).tolist(), strict=True)
            languages = dict(sorted(probabilities, key=lambda item: -item[1]))
        return Transcript(
            recording.id, text, recording.duration, words, [Alternative(text, score)], languages=languages
        )

    def _may_be_non_speech(self, recording: RecordingInfo) -> bool:
        """A test set's utterance is speech, so its text is scored whatever its probability is."""
        return self.uses_vad and not recording.is_utterance

    def _classify_chunks(self, cache: DecoderCache, row_count: int) -> tuple[Tensor, list[float]]:
        """Return each language's probability (B, languages), and the probabilities of non-speech."""
        tokens = self.whisper.tokens
        inputs = torch.full((row_count, 1), tokens.start, device=self.loaded.model.device)
        logits = self.decoder.compute_next_logits(inputs, cache)
        language_probs = logits[:, tokens.languages.start : tokens.languages.stop].softmax(1)
        return language_probs.cpu(), logits.softmax(1)[:, tokens.no_speech].tolist()

    def _accumulate_votes(self, chunks: Sequence[Chunk], language_probs: Tensor) -> list[Tensor | None]:
        if self.prompt.language != UNDETECTED:
            return [None] * len(chunks)
        votes: list[Tensor | None] = []
        earlier_votes = self._pending_votes
        for chunk, probabilities in zip(chunks, language_probs, strict=True):
            total = probabilities * chunk.sample_count + (0 if earlier_votes is None else earlier_votes)
            votes.append(total)
            earlier_votes = None if chunk.is_last else total
        return votes

    def _start_hypothesis(self, chunk: Chunk, language_votes: Tensor | None) -> TextHypothesis:
        prompt = self.prompt
        if language_votes is not None:
            prompt = prompt._replace(language=self.whisper.tokens.languages[int(language_votes.argmax())])
        return self._create_hypothesis(chunk, create_prefix(self.whisper, prompt))

    def _create_hypothesis(self, chunk: Chunk, prefix: list[int]) -> TextHypothesis:
        return TextHypothesis(
            prefix, min(self._count_max_tokens(chunk), self.whisper.context_size - len(prefix))
        )

    def _count_max_tokens(self, chunk: Chunk) -> int:
        return EXTRA_TOKEN_COUNT + MAX_TOKENS_PER_S * chunk.sample_count // self.loaded.model.sample_rate

    def _finish_chunk(self, item: ChunkAudio, encoded: Tensor, hypothesis: TextHypothesis) -> ChunkResult:
        """A chunk whose text exceeds the decoder's context is decoded again, in two parts."""
        check_scores([hypothesis.score], self.loaded.precision)
        chunk, waveform, _ = item
        if hypothesis.is_truncated and hypothesis.max_token_count < self._count_max_tokens(chunk):
            sample_rate = self.loaded.model.sample_rate
            if cut := find_middle_pause(waveform, sample_rate):
                parts = (waveform[:cut], chunk.start_s), (waveform[cut:], chunk.start_s + cut / sample_rate)
                return _join_results([self._decode_part(chunk, *part, hypothesis.prefix) for part in parts])
        words = []
        if self.options.with_spans and hypothesis.tokens:
            words = time_words(self.loaded, hypothesis, encoded, waveform, chunk.start_s)
        return ChunkResult(self.loaded.bundle.tokenizer.decode(hypothesis.tokens), hypothesis.score, words)

    def _decode_part(
        self, chunk: Chunk, waveform: Waveform, start_s: float, prefix: list[int]
    ) -> ChunkResult:
        item = ChunkAudio(chunk._replace(sample_count=len(waveform), start_s=start_s), waveform)
        hypothesis = self._create_hypothesis(item.chunk, prefix)
        with autocast(self.loaded.model.device, self.loaded.precision):
            encoded, _ = self.chunker.encode([item], hook=None)
            complete_hypotheses(self.decoder, encoded, self.decoder.create_cache(encoded), [hypothesis])
        return self._finish_chunk(item, encoded[0], hypothesis)


def _is_hallucination(hypothesis: TextHypothesis, no_speech_probability: float) -> bool:
    mean_log_prob = hypothesis.score / (len(hypothesis.tokens) + 1)
    return no_speech_probability > MIN_NO_SPEECH_PROBABILITY and mean_log_prob < MAX_HALLUCINATION_LOG_PROB


def _join_results(results: Sequence[ChunkResult]) -> ChunkResult:
    return ChunkResult(
        " ".join(word for result in results for word in result.text.split()),
        sum((result.score for result in results), 0.0),
        [word for result in results for word in result.words],
    )
