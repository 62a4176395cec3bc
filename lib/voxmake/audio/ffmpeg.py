"""Runs FFmpeg on many files per process, because starting it costs more than decoding an utterance."""

import math
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ffmpeg

from voxmake.audio.ffmpeg_log import (
    AudioTrack,
    TimeRange,
    WindowPeaks,
    parse_corrupt_ranges,
    parse_tracks,
    read_window_peaks,
    remove_muxer_errors,
)
from voxmake.utils.errors import UserError

MAX_FILES_PER_PROCESS = 50
MAX_CHANNELS = 64
BYTES_PER_SAMPLE = 4
# Each of several inputs has a thread. With the default queue of 8 packets, waking the threads takes a
# quarter of the time.
THREAD_QUEUE_SIZE = 1024
# Playlist formats are excluded, so an input file cannot make FFmpeg open other files or URLs.
ALLOWED_FORMATS = (
    "aac,ac3,act,aiff,alaw,amr,amrnb,amrwb,ape,aptx,asf,au,avi,caf,codec2,dsf,dss,dts,dtshd,dv,eac3,flac,flv,"
    "g722,g723_1,g729,gsm,iff,ilbc,ircam,loas,matroska,mlp,mmf,mov,mp3,mpc,mpc8,mpeg,mpegts,mulaw,mxf,"
    "nistsphere,nut,ogg,oma,qcp,rm,sbc,shn,sln,sox,swf,tak,truehd,tta,voc,w64,wav,wtv,wv,xwma"
)
# The overhead per packet is comparable to the cost of decoding, so samples are grouped into large packets.
LARGE_PACKETS_FILTER = "asetnsamples=n=16384:p=0"
# Floats preserve a NaN, so that it can be detected.
FLOAT_FILTER = "aformat=sample_fmts=flt|fltp"
# Fills a late start or a gap in the timestamps with silence, so that times match those of a media player.
FILL_GAPS_FILTER = "aresample=async=1:first_pts=0"
# The options of an `astats` filter that attaches the requested values to each frame.
FRAME_STATISTICS = "metadata=1:reset=1:measure_perchannel={by_channel}:measure_overall={overall}"
# FFmpeg logs to this file at its level `info`, which leaves standard error to the errors.
LOG_FILE = "ffmpeg.log"
LOG_FILE_LEVEL = 32
# What FFmpeg prints before a message: a memory address, or the file's URL.
MESSAGE_PREFIX = re.compile(r"^(.*: |.* @ 0x\w+\] )")
# Failures of the machine, as opposed to those of an input file.
SYSTEM_ERROR_PATTERN = re.compile(
    "No space left|quota exceeded|Too many open files|temporarily unavailable|error while loading shared"
    "|Immediate exit requested"
)
# The return codes of a subprocess that a signal ended, unless its input can cause that signal.
SIGNAL_RETURN_CODES = tuple(
    -number for number in signal.Signals if number.name not in ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL")
)


class AudioDecodeError(Exception):
    """One input file cannot be decoded."""


class PartialDecodeError(AudioDecodeError):
    """FFmpeg reached the end of the input, but skipped corrupt data."""


class DecodeOptions(NamedTuple):
    sample_rate: int
    stream: str = "a:0"  # FFmpeg's stream specifier
    channel: int | None = None  # counted from 0; None for the mean of all channels
    keeps_channels: bool = False  # whether all channels are output, interleaved
    fills_gaps: bool = False
    # Whether the stream changes its sample rate or channels. FFmpeg restarts its filters at each change,
    # which loses the samples that they buffer, and would fill the elapsed time as a late start.
    has_variable_format: bool = False
    max_end_s: float = math.inf
    channel_count: int = 0  # 0 if unknown
    # Whether `DecodeOutput` gets its `peaks`, and whether it gets its `tracks` and `has_format_change`, which
    # need the peaks. Each adds about a tenth to the time of a short file.
    measures_peaks: bool = False
    reads_log: bool = False


class DecodeOutput(NamedTuple):
    url: str
    options: DecodeOptions
    raw_path: Path  # little-endian float32 samples
    error: AudioDecodeError | None = None
    tracks: Sequence[AudioTrack] = ()
    peaks: Sequence[WindowPeaks] = ()
    has_format_change: bool = False

    @property
    def has_samples(self) -> bool:
        is_complete = self.error is None or isinstance(self.error, PartialDecodeError)
        return is_complete and self.raw_path.exists() and self.raw_path.stat().st_size > 0


def format_url(path: Path, byte_range: tuple[int, int] | None = None) -> str:
    """Return FFmpeg's seekable URL for a file, or for the part of it at `byte_range` (offset, size)."""
    url = f"file:{path.absolute()}"
    if byte_range is None:
        return url
    offset, size = byte_range
    return f"subfile,,start,{offset},end,{offset + size},,:{url}"


def decode_to_files(
    urls: Sequence[str], options: Sequence[DecodeOptions], output_directory: Path
) -> list[DecodeOutput]:
    """Decode each URL, with its entry of `options`, to a file of raw samples in `output_directory`."""
    outputs = [
        DecodeOutput(url, options[index], output_directory / str(index)) for index, url in enumerate(urls)
    ]
    return _decode_or_bisect(outputs) if outputs else []


def find_corrupt_ranges(url: str, options: DecodeOptions) -> list[TimeRange]:
    """Decode `url` with a log entry for each frame, which gives the errors between them a time."""
    statistics = FRAME_STATISTICS.format(by_channel="none", overall="Number_of_samples")
    filters = ",".join((*_list_trim_filters(options), f"astats={statistics}", "ametadata=print"))
    output = _open_input(url, options).output("-", format="null", af=filters)
    return parse_corrupt_ranges(_run_ffmpeg([output], "repeat+level+info")[1])


def encode_files(conversions: Sequence[tuple[Path, Path]], options: Mapping[str, str | int]) -> None:
    """Encode each (source, target) pair with FFmpeg's output `options`, in one process."""
    streams = [
        ffmpeg.input(format_url(source)).output(format_url(target), **options)
        for source, target in conversions
    ]
    _check_result(*_run_ffmpeg(streams, "error"))


def _decode_or_bisect(outputs: list[DecodeOutput]) -> list[DecodeOutput]:
    """One bad input fails the whole process, so a list that fails is bisected to isolate that input."""
    directory = outputs[0].raw_path.parent
    writes_log = any(output.options.reads_log for output in outputs)
    queue_options = {"thread_queue_size": THREAD_QUEUE_SIZE} if len(outputs) > 1 else {}
    streams = [
        _open_input(output.url, output.options, **queue_options).output(
            format_url(output.raw_path),
            format="f32le",
            ar=output.options.sample_rate,
            af=",".join(_list_filters(output.options, output.raw_path.name)),
            threads=1,
        )
        for output in outputs
    ]
    try:
        return_code, stderr = _run_ffmpeg(streams, "error", directory, writes_log)
        has_variable_format = all(output.options.has_variable_format for output in outputs)
        _check_result(return_code, remove_muxer_errors(stderr) if has_variable_format else stderr)
    except AudioDecodeError as error:
        if middle := len(outputs) // 2:
            return [*_decode_or_bisect(outputs[:middle]), *_decode_or_bisect(outputs[middle:])]
        outputs = [outputs[0]._replace(error=error)]
    return _add_measurements(outputs, directory / LOG_FILE)


def _open_input(url: str, options: DecodeOptions, **input_options: int) -> Any:
    whitelists = {"format_whitelist": ALLOWED_FORMATS, "protocol_whitelist": "file,subfile"}
    return ffmpeg.input(url, threads=1, **whitelists, **input_options)[options.stream]


def _list_trim_filters(options: DecodeOptions) -> list[str]:
    return [f"atrim=end={options.max_end_s:f}"] if options.max_end_s < math.inf else []


def _list_filters(options: DecodeOptions, output_name: str) -> list[str]:
    if options.has_variable_format:
        filters = [*_list_trim_filters(options), FLOAT_FILTER]
    else:
        filters = [FILL_GAPS_FILTER] if options.fills_gaps else []
        filters += [*_list_trim_filters(options), LARGE_PACKETS_FILTER, FLOAT_FILTER]
    if options.keeps_channels:
        return filters
    downmix = _format_downmix_filter(options)
    if not options.measures_peaks:
        return [*filters, downmix]
    return [
        *filters,
        "astats=" + FRAME_STATISTICS.format(by_channel="Peak_level", overall="none"),
        downmix,
        f"astats@output{output_name}=" + FRAME_STATISTICS.format(by_channel="none", overall="Peak_level"),
        f"ametadata=print:file={output_name}.peaks",
    ]


def _format_downmix_filter(options: DecodeOptions) -> str:
    if options.channel is not None:
        # FFmpeg outputs silence for a channel that the file lacks, and the caller checks the channel count.
        return f"pan=mono|c0=c{min(options.channel, MAX_CHANNELS - 1)}"
    # FFmpeg's default downmix drops the channel that it assumes is LFE, and rejects more than eight channels.
    # A shorter sum is faster, but only the peaks can confirm the channel count.
    channel_count = options.channel_count if options.measures_peaks else 0
    channels = range(min(channel_count, MAX_CHANNELS) or MAX_CHANNELS)
    return "pan=mono|c0<" + "+".join(f"c{channel}" for channel in channels)


def _add_measurements(outputs: list[DecodeOutput], log_path: Path) -> list[DecodeOutput]:
    log = log_path.read_text(encoding="utf-8", errors="replace") if log_path.exists() else ""
    log_path.unlink(missing_ok=True)
    tracks = parse_tracks(log)
    # A filter logs a summary when it is destroyed, and a change of format creates the filters again.
    summarized_names = re.findall(r"output(\d+) @ \w+\] Peak level", log)
    return [
        output._replace(
            tracks=sorted(tracks.get(index, ())),
            peaks=read_window_peaks(output.raw_path.with_suffix(".peaks")) if output.has_samples else (),
            has_format_change=summarized_names.count(output.raw_path.name) > 1,
        )
        if output.options.measures_peaks
        else output
        for index, output in enumerate(outputs)
    ]


def _check_result(return_code: int, stderr: str) -> None:
    # FFmpeg skips corrupt audio and exits with 0. Its -xerror would also reject a WAV written to a pipe.
    if return_code or stderr:
        error_type = AudioDecodeError if return_code else PartialDecodeError
        raise error_type(MESSAGE_PREFIX.sub("", stderr.partition("\n")[0]).rstrip(".") or "it crashed")


def _run_ffmpeg(
    outputs: list[Any], log_level: str, working_directory: Path | None = None, writes_log: bool = False
) -> tuple[int, str]:
    """Return the exit status and standard error. With `writes_log`, the process also writes LOG_FILE."""
    flags = ("-nostdin", "-nostats", "-y", "-loglevel", log_level, "-filter_threads", "1")
    program = Path(shutil.which("ffmpeg") or "ffmpeg").absolute()
    process = subprocess.run(
        ffmpeg.merge_outputs(*outputs).global_args(*flags).compile(str(program)),
        # Relative file names need no escaping within filters.
        cwd=working_directory,
        env=os.environ | {"FFREPORT": f"file={LOG_FILE}:level={LOG_FILE_LEVEL}"} if writes_log else None,
        stderr=subprocess.PIPE,
    )
    stderr = process.stderr.decode(errors="replace").strip()
    # A signal or a full disk must not be stored as an error of the input file. FFmpeg exits with 255 on a
    # signal, but from version 7 also on an internal -1, which it reports as "Operation not permitted".
    was_killed = process.returncode in (*SIGNAL_RETURN_CODES, 255) and "Operation not permitted" not in stderr
    if was_killed or SYSTEM_ERROR_PATTERN.search(stderr):
        raise UserError(f"FFmpeg could not finish (status {process.returncode}). {stderr[-2000:]}")
    return process.returncode, stderr
