"""Parses Kaldi data directories, including OWSM's."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from voxmake.audio.segment import ChannelSource
from voxmake.corpora.formats.channels import parse_channels
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import (
    PATH_SAMPLE_SIZE,
    AudioRoot,
    find_audio_root,
    split_command,
    validate_command,
)
from voxmake.corpora.formats.row import (
    InputRow,
    RowError,
    normalize_unicode,
    parse_translation_language,
    quote_value,
)
from voxmake.corpora.formats.times import parse_time_range
from voxmake.text.symbols import ASR, split_prefix, strip_timestamps
from voxmake.utils.errors import UserError
from voxmake.utils.lines import KeyedEntry, iter_keyed_lines

WAV_SCP, SEGMENTS, RECORDING_SIDES = "wav.scp", "segments", "reco2file_and_channel"
AUDIO_FILES = (WAV_SCP, SEGMENTS, RECORDING_SIDES)
SUPERVISION_FILES = ("text", "text.ctc", "text.prev", "utt2spk", "utt2lang")
# NIST's scoring tools count sides from A or from 1.
CHANNELS_BY_SIDE = {"a": 0, "b": 1, "1": 0, "2": 1}
ARK_ENTRY_PATTERN = re.compile(r"(?P<path>.+\.ark):(?P<offset>\d{1,18})")


class _KeyedFile:
    """Looks up a file's entries by id. It reads lazily, so files in the same order need constant memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.exists = path.is_file()
        self._lines = iter_keyed_lines(path) if self.exists else iter(())
        self._skipped: dict[str, KeyedEntry] = {}
        self._duplicates: list[tuple[str, KeyedEntry]] = []
        self._last_skipped_key = ""

    def pop(self, utterance_id: str) -> KeyedEntry | None:
        if not self.exists:
            return None
        if utterance_id in self._skipped:
            return self._skipped.pop(utterance_id)
        # Stop early in a sorted file. Otherwise one missing line would load all the later ones into memory.
        while not (self._last_skipped_key > utterance_id and self._is_sorted):
            line = next(self._lines, None)
            if not line:
                break
            key, entry = line
            if key == utterance_id:
                return entry
            self._last_skipped_key = key
            if key in self._skipped:
                self._duplicates.append(line)
            else:
                self._skipped[key] = entry
        return None

    def pop_value(self, utterance_id: str) -> str:
        entry = self.pop(utterance_id)
        return entry.value if entry else ""

    def iter_remaining(self) -> Iterator[tuple[str, KeyedEntry]]:
        yield from self._skipped.items()
        yield from self._lines
        yield from self._duplicates

    @cached_property
    def _is_sorted(self) -> bool:
        return all(
            first <= second for first, second in pairwise(key for key, _ in iter_keyed_lines(self.path))
        )


class KaldiDirectory(NamedTuple):
    path: Path
    prefix: str = ""  # of each file's name, as in train_wav.scp

    def get_file(self, name: str) -> Path:
        return self.path / f"{self.prefix}{name}"

    def list_files(self) -> dict[str, Path]:
        """Return the files that determine the rows, by their names without the prefix."""
        names = (path.name for path in sorted(self.path.iterdir()) if path.is_file())
        return {
            name: self.get_file(name)
            for name in (name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix))
            if name in (*AUDIO_FILES, *SUPERVISION_FILES) or parse_translation_language(name)
        }

    def find_audio_root(self) -> AudioRoot:
        names = []
        for _, entry in islice(iter_keyed_lines(self.get_file(WAV_SCP)), PATH_SAMPLE_SIZE):
            value = entry.value
            names += split_command(value) if _is_command(value) else [_split_ark_offset(value)[0]]
        return find_audio_root(self.path, names)


def find_kaldi_directory(path: Path) -> KaldiDirectory | None:
    """`path` is a data directory, or its wav.scp. Return None if it is neither."""
    if not path.is_dir():
        is_scp_file = path.name.endswith(WAV_SCP) and path.is_file()
        return KaldiDirectory(path.parent, path.name.removesuffix(WAV_SCP)) if is_scp_file else None
    if (path / WAV_SCP).is_file():
        return KaldiDirectory(path)
    scp_files = sorted(path.glob(f"[!.]*{WAV_SCP}"))
    if len(scp_files) > 1:
        raise UserError(
            f"{path} has both {scp_files[0].name} and {scp_files[1].name}. Name one as the split."
        )
    return find_kaldi_directory(scp_files[0]) if scp_files and scp_files[0].is_file() else None


def read_kaldi_rows(directory: KaldiDirectory, options: ManifestOptions) -> Iterator[InputRow]:
    if not options.needs_text:
        yield from _read_audio_rows(directory, options)
        return
    texts, transcripts, prompts, speakers, languages = (
        _KeyedFile(directory.get_file(name)) for name in SUPERVISION_FILES
    )
    if not texts.exists:
        raise UserError(
            f"{directory.path} has no file named `{texts.path.name}`. "
            "Write one, with an id and its words on each line."
        )
    translations = {
        language: _KeyedFile(path)
        for name, path in directory.list_files().items()
        if (language := parse_translation_language(name))
    }
    for row in _read_audio_rows(directory, options):
        speaker = speakers.pop_value(row.id)
        text_entry = texts.pop(row.id)
        if not text_entry:
            yield row._replace(lang=languages.pop_value(row.id))
            continue
        language, task, text = split_prefix(text_entry.value)
        transcript_entry, prompt_entry = transcripts.pop(row.id), prompts.pop(row.id)
        if transcripts.exists and not task:
            reason = "the text must start with a language and a task, since there is a text.ctc"
            row = row.with_text_error(RowError(reason, "Start it with a prefix such as <eng><asr>."))
        for file, entry in ((transcripts, transcript_entry), (prompts, prompt_entry)):
            if file.exists and not entry:
                reason = f"{file.path.name} has no line for it"
                row = row.with_text_error(RowError(reason, "Add one; its value may be <na>."))
        default_transcript = text if task == ASR else ""
        yield row._replace(
            location=text_entry.location if row.audio else row.location,
            text=text,
            # By Kaldi's convention, a speaker that equals the utterance id is unknown.
            speaker="" if speaker == row.id else speaker,
            lang=language or languages.pop_value(row.id),
            translations={code: file.pop_value(row.id) for code, file in translations.items()},
            prompt=strip_timestamps(prompt_entry.value) if prompt_entry else "",
            task=task,
            transcript=strip_timestamps(transcript_entry.value) if transcript_entry else default_transcript,
        )
    for utterance_id, text_entry in texts.iter_remaining():
        language, task, text = split_prefix(text_entry.value)
        language = language or languages.pop_value(utterance_id)
        yield InputRow(utterance_id, text_entry.location, None, text=text, lang=language, task=task)


def _read_audio_rows(directory: KaldiDirectory, options: ManifestOptions) -> Iterator[InputRow]:
    """Yield a row without text for each line of `segments`, or of wav.scp if there is no such file."""
    recordings = _read_wav_scp(directory, options)
    if not directory.get_file(SEGMENTS).is_file():
        yield from recordings
        return
    recordings_by_id: dict[str, InputRow] = {}
    for recording in recordings:
        if recording.id in recordings_by_id:
            # The segments could refer to either line.
            reason = f"the recording {quote_value(recording.id)} is also on an earlier line"
            recording = recording.with_audio_error(RowError(reason, "Remove one of the two lines."))
        recordings_by_id[recording.id] = recording
    for utterance_id, entry in iter_keyed_lines(directory.get_file(SEGMENTS)):
        try:
            yield _parse_segment(utterance_id, entry, recordings_by_id)
        except RowError as error:
            yield InputRow(utterance_id, entry.location, None).with_audio_error(error)


def _read_wav_scp(directory: KaldiDirectory, options: ManifestOptions) -> Iterator[InputRow]:
    audio_root = directory.find_audio_root()
    resolve_path = lru_cache(4096)(audio_root.resolve_path)
    channels = _read_recording_channels(directory)
    for recording_id, entry in iter_keyed_lines(directory.get_file(WAV_SCP)):
        row = InputRow(
            recording_id,
            entry.location,
            None,
            channel=channels.get(recording_id),
            recording_location=entry.location,
        )
        try:
            if _is_command(entry.value):
                command = validate_command(entry.value.strip("| \t"), options.allow_commands)
                yield row._replace(audio=audio_root.directory, command=command)
            else:
                path, ark_offset = _split_ark_offset(entry.value)
                yield row._replace(audio=resolve_path(path), ark_offset=ark_offset)
        except RowError as error:
            yield row.with_audio_error(error)


def _read_recording_channels(directory: KaldiDirectory) -> dict[str, int]:
    """Return the channel of each recording that shares its audio with the other side of its call.

    Kaldi itself uses the sides only to score. A recording whose entry in wav.scp differs from the other
    side's has already selected its channel, as `sph2pipe -c 2` does.
    """
    sides_path = directory.get_file(RECORDING_SIDES)
    if not sides_path.is_file():
        return {}
    sides = {key: entry.value.lower().split()[-1:] for key, entry in iter_keyed_lines(sides_path)}
    channels_by_audio: dict[str, dict[str, int]] = {}
    for recording_id, entry in iter_keyed_lines(directory.get_file(WAV_SCP)):
        for side in sides.get(recording_id, ()):
            if side in CHANNELS_BY_SIDE:
                channels_by_audio.setdefault(entry.value, {})[recording_id] = CHANNELS_BY_SIDE[side]
    return {
        recording_id: channel
        for channels in channels_by_audio.values()
        if len(set(channels.values())) > 1
        for recording_id, channel in channels.items()
    }


def _parse_segment(utterance_id: str, entry: KeyedEntry, recordings: dict[str, InputRow]) -> InputRow:
    fields = entry.value.split()
    if len(fields) not in (3, 4):
        hint = "Give an id, a recording, a start, an end, and optionally a channel."
        raise RowError("the line does not have four fields", hint)
    recording = recordings.get(normalize_unicode(fields[0]))
    if not recording:
        raise RowError(f"wav.scp has no recording {quote_value(fields[0])}", "Add it, or correct the line.")
    start, end = parse_time_range(fields[1], fields[2])
    location = recording.location if recording.error else entry.location
    row = recording._replace(
        id=utterance_id, location=location, segment_location=entry.location, start=start, end=end
    )
    if row.audio and len(fields) == 4 and (channels := parse_channels(fields[3])):
        return row.with_channels([ChannelSource(row.audio, channel, row.command) for channel in channels])
    return row


def _is_command(value: str) -> bool:
    return value.endswith("|") or value.startswith("|")


def _split_ark_offset(value: str) -> tuple[str, int | None]:
    match = ARK_ENTRY_PATTERN.fullmatch(value)
    return (match["path"], int(match["offset"])) if match else (value, None)
