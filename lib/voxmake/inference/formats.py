"""The output formats of `voxmake transcribe`."""

import html
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Literal

from voxmake.inference.subtitles import build_cues
from voxmake.inference.transcript import Transcript

OutputFormat = Literal["tsv", "json", "srt", "vtt", "ctm"]
Formatter = Callable[[Transcript], str]
# A file in one of these formats holds one recording.
SUBTITLE_FORMATS = ("srt", "vtt")

# JSON has no -inf, which is the score where a search's length limits left no hypothesis.
MIN_JSON_SCORE = -1e30


def format_tsv(transcript: Transcript) -> str:
    return "\t".join((transcript.id, transcript.text, *transcript.layers.values())) + "\n"


def format_language_tsv(transcript: Transcript, language_count: int) -> str:
    likeliest = islice(transcript.languages.items(), language_count)
    return "".join(f"{transcript.id}\t{language}\t{probability:.4f}\n" for language, probability in likeliest)


def format_nbest_tsv(transcript: Transcript) -> str:
    ranked = enumerate(transcript.alternatives, start=1)
    return "".join(f"{transcript.id}\t{text}\t{rank}\t{score:.3f}\n" for rank, (text, score) in ranked)


def format_json_line(transcript: Transcript) -> str:
    content: dict[str, object] = {
        "id": transcript.id,
        "text": transcript.text,
        "duration": round(transcript.duration, 3),
        "words": [word._asdict() for word in transcript.words],
        "alternatives": [
            {"text": text, "score": round(max(score, MIN_JSON_SCORE), 3)}
            for text, score in transcript.alternatives
        ],
    }
    if transcript.languages:
        rounded = {language: round(probability, 4) for language, probability in transcript.languages.items()}
        content["language"] = transcript.language
        content["languages"] = {
            language: probability for language, probability in rounded.items() if probability
        }
    if transcript.layers:
        content["layers"] = transcript.layers
    return json.dumps(content, ensure_ascii=False) + "\n"


def format_ctm(transcript: Transcript) -> str:
    recording_id = "_".join(transcript.id.split())
    return "".join(
        f"{recording_id} 1 {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence:.3f}\n"
        for word in transcript.words
    )


def format_srt(transcript: Transcript) -> str:
    # SRT has no escapes, and players read `<` as the start of markup.
    cues = enumerate(_iter_cues(transcript), start=1)
    return "".join(
        f"{number}\n{timing.replace('.', ',')}\n{text.replace('<', '‹').replace('>', '›')}\n\n"
        for number, (timing, text) in cues
    )


def format_vtt(transcript: Transcript) -> str:
    cues = (f"{timing}\n{html.escape(text, quote=False)}\n\n" for timing, text in _iter_cues(transcript))
    return "WEBVTT\n\n" + "".join(cues)


FORMATTERS: dict[OutputFormat, Formatter] = {
    "tsv": format_tsv,
    "json": format_json_line,
    "srt": format_srt,
    "vtt": format_vtt,
    "ctm": format_ctm,
}


def select_formatter(output_format: OutputFormat, nbest: int, identifies_language: bool) -> Formatter:
    if output_format == "tsv" and identifies_language:
        return partial(format_language_tsv, language_count=nbest)
    if output_format == "tsv" and nbest > 1:
        return format_nbest_tsv
    return FORMATTERS[output_format]


def _iter_cues(transcript: Transcript) -> Iterator[tuple[str, str]]:
    """Yield each cue's WebVTT timing line and text."""
    for cue in build_cues(transcript):
        yield f"{_format_timestamp(cue.start)} --> {_format_timestamp(cue.end)}", cue.text


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
