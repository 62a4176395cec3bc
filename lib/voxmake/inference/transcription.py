"""Transcribes recordings of any length, by decoding their chunks and joining the results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.chunking import Chunk, InputRecording, create_chunker
from voxmake.inference.decode import DecodeOptions, DecodeResult, check_search, run_search, warn_too_short
from voxmake.inference.encoder_outputs import (
    EncodedBatch,
    group_by_recording,
    iter_chunk_results,
    iter_encoder_outputs,
)
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.multitask import iter_multitask_transcripts
from voxmake.inference.non_speech import find_speech_rows, warn_no_speech
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.inference.transcript import Transcript, Word, join_nbest_lists, make_timed_words
from voxmake.inference.whisper.transcription import iter_whisper_transcripts


def iter_transcripts(
    loaded: LoadedModel,
    recordings: Iterable[InputRecording],
    settings: DecodeSettings,
    options: DecodeOptions,
    prompt: TaskPrompt | None,
) -> Iterator[Transcript]:
    """Yield one transcript for each recording, in order. `prompt` comes from `loaded.create_prompt`."""
    if prompt and loaded.model.whisper:
        return iter_whisper_transcripts(loaded, recordings, settings, options, prompt)
    if prompt:
        return iter_multitask_transcripts(loaded, recordings, settings, options, prompt)
    return _iter_single_task_transcripts(loaded, recordings, settings, options)


def _iter_single_task_transcripts(
    loaded: LoadedModel,
    recordings: Iterable[InputRecording],
    settings: DecodeSettings,
    options: DecodeOptions,
) -> Iterator[Transcript]:
    check_search(loaded.model, settings)

    def process_batch(batch: EncodedBatch) -> list[DecodeResult | None]:
        output = EncoderOutput(batch.encoded, loaded.compute_log_probs(batch.encoded), batch.lengths)
        rows = find_speech_rows(batch.chunks, output.log_probs, output.lengths)
        if not rows:
            return [None] * len(batch.chunks)
        if len(rows) < len(batch.chunks):
            output = EncoderOutput(*(tensor[rows] for tensor in output))
        results = run_search(loaded.model, output, settings, options, loaded.fusion, loaded.precision)
        result_by_row = dict(zip(rows, results, strict=True))
        return [result_by_row.get(row) for row in range(len(batch.chunks))]

    chunker = create_chunker(loaded.model, settings, prompt=None)
    with closing(iter_encoder_outputs(recordings, chunker, process_batch, loaded.precision)) as outputs:
        for results in group_by_recording(iter_chunk_results(outputs)):
            yield _build_transcript(loaded, results, options.nbest)


def _build_transcript(
    loaded: LoadedModel, results: Sequence[tuple[Chunk, DecodeResult | None]], nbest: int
) -> Transcript:
    recording, tokenizer = results[0][0].recording, loaded.bundle.tokenizer
    if recording.error:
        return Transcript(recording.id, error=recording.error)
    nbest_lists: list[list[tuple[str, float]]] = []
    words: list[Word] = []
    for chunk, result in results:
        if result is None:
            # A silent recording has one empty chunk, which needs no warning.
            if len(results) == 1 and chunk.sample_count and chunk.has_speech:
                warn_too_short(chunk, loaded.model.sample_rate)
            continue
        # Different token sequences can spell the same text, which keeps its best score.
        score_by_text: dict[str, float] = {}
        for tokens, score in result.hypotheses:
            score_by_text.setdefault(" ".join(tokenizer.decode(tokens).split()), score)
        nbest_lists.append(list(score_by_text.items()))
        if result.spans:
            words += make_timed_words(
                tokenizer,
                result.hypotheses[0].tokens,
                result.spans,
                first_frame_s=chunk.start_s + loaded.first_frame_s,
                frame_s=loaded.frame_s,
                end_s=chunk.start_s + chunk.sample_count / loaded.model.sample_rate,
            )
    if not nbest_lists and not all(chunk.has_speech for chunk, _ in results):
        warn_no_speech(recording.id)
    alternatives = join_nbest_lists(nbest_lists, nbest, " ".join)
    return Transcript(recording.id, alternatives[0].text, recording.duration, words, alternatives)
