"""The `voxmake transcribe` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import voxmake
from voxmake.cli.commands.arguments import Device, Model
from voxmake.utils.errors import UserError
from voxmake.utils.startup import import_and_freeze_gc


def transcribe(
    model: Model,
    audio: Annotated[
        list[Path], Argument(help="Audio files, directories, tables or Kaldi data directories.")
    ],
    language: Annotated[
        str | None, Option("--lang", help="The spoken language, such as eng. Default: identify it.")
    ] = None,
    task: Annotated[
        str | None, Option(help="asr, lid to identify the language, or st_deu to translate into deu.")
    ] = None,
    prompt: Annotated[str | None, Option(help="The text that precedes the audio.")] = None,
    with_layers: Annotated[
        bool, Option("--layers", help="Add the hypothesis of each intermediate CTC block.")
    ] = False,
    context_s: Annotated[float | None, Option(help="Seconds of context at each end of a window.")] = None,
    search: Annotated[
        Literal["greedy", "prefix", "joint"] | None,
        Option(help="The search algorithm. Default: the bundle's."),
    ] = None,
    beam: Annotated[int | None, Option(min=1, help="The beam size.")] = None,
    ctc_weight: Annotated[
        float | None, Option(min=0, max=1, help="The weight of CTC in joint search.")
    ] = None,
    arpa_path: Annotated[
        Path | None,
        Option("--arpa", exists=True, dir_okay=False, help="An n-gram in ARPA format to search with."),
    ] = None,
    ngram_weight: Annotated[float | None, Option(min=0, help="The weight of the n-gram.")] = None,
    lm_weight: Annotated[
        float | None, Option(min=0, help="The weight of the bundle's Transformer LM.")
    ] = None,
    length_bonus: Annotated[float | None, Option(help="The score added for each token.")] = None,
    uses_vad: Annotated[
        bool | None,
        Option(
            "--vad/--no-vad",
            help="Whether to suppress words where no speech is detected. Default: the bundle's.",
        ),
    ] = None,
    nbest: Annotated[int, Option(min=1, help="The maximum number of hypotheses, in tsv or json.")] = 1,
    output_format: Annotated[
        Literal["tsv", "json", "srt", "vtt", "ctm"], Option("--format", help="The output format.")
    ] = "tsv",
    output_directory: Annotated[
        Path | None,
        Option("--out", file_okay=False, help="Write one file for each recording to this directory."),
    ] = None,
    batch_s: Annotated[float | None, Option(help="Seconds of audio in a batch.")] = None,
    device: Device = None,
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"], Option(help="The floating-point precision.")
    ] = "fp32",
) -> None:
    """Print `id<TAB>text` for recordings of any length and format.

    The options from --lang to --context-s are for a multitask model, such as OWSM-CTC. Whisper takes
    --lang, --task and --prompt, and MMS takes --lang.

    Example: voxmake transcribe results/an4/en/model talk.m4a --format srt
    """
    from voxmake.corpora.formats.inputs import find_segments
    from voxmake.inference.formats import SUBTITLE_FORMATS, select_formatter
    from voxmake.inference.output import get_output_path, write_transcripts

    recordings = find_segments(audio)
    if output_format in SUBTITLE_FORMATS and len(recordings) > 1 and not output_directory:
        raise UserError(
            f"One {output_format} file holds one recording, and there are {len(recordings)}. "
            "Add --out DIRECTORY."
        )
    identifies_language = task == "lid"
    if (nbest > 1 or identifies_language or with_layers) and output_format not in ("tsv", "json"):
        raise UserError(
            f"--format {output_format} cannot hold several hypotheses, languages or layers. "
            "Use --format tsv or json."
        )
    if identifies_language and (language or with_layers):
        raise UserError("--task lid cannot be combined with --lang or --layers.")
    search_options = search, beam, ctc_weight, arpa_path, ngram_weight, lm_weight, length_bonus
    if identifies_language and output_format == "tsv" and any(value is not None for value in search_options):
        raise UserError(
            "--task lid prints no transcript, so --search, --beam, --arpa and the weights have no effect."
        )
    if identifies_language and output_format == "json" and nbest > 1:
        raise UserError("With --task lid, --nbest has no effect on --format json, which has every language.")
    if arpa_path and search == "greedy":
        raise UserError("--arpa has no effect with --search greedy. Use prefix or joint search.")
    if with_layers and nbest > 1 and output_format == "tsv":
        raise UserError("For both --layers and --nbest, use --format json.")
    if output_directory:
        for recording in recordings:
            # Existing subtitles may have been corrected by hand.
            output_path = get_output_path(output_directory, recording.id, output_format)
            if output_path.exists():
                raise UserError(f"{output_path} exists. Remove it, or choose another --out.")
    import_and_freeze_gc("voxmake.inference.recognizer")
    recognizer = voxmake.load(model, device, precision, arpa_path, language)
    transcripts = recognizer.stream(
        recordings,
        lang=recognizer.loaded.get_unspecified_language() if identifies_language else language,
        task=None if identifies_language else task,
        prompt=prompt,
        layers=with_layers,
        context_s=context_s,
        nbest=1 if identifies_language else nbest,
        words=output_format != "tsv",
        search=search,
        beam=beam,
        ctc_weight=ctc_weight,
        ngram_weight=ngram_weight,
        lm_weight=lm_weight,
        length_bonus=length_bonus,
        vad=uses_vad,
        batch_s=batch_s,
    )
    formatter = select_formatter(output_format, nbest, identifies_language)
    error_count = write_transcripts(transcripts, len(recordings), formatter, output_format, output_directory)
    if error_count:
        raise UserError(f"{error_count} of {len(recordings)} recordings could not be read.")
