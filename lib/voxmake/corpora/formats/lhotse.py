"""Parses Lhotse manifests: cuts, or recordings with supervisions. Lhotse's own parser imports torch."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from voxmake.audio.segment import ChannelSource
from voxmake.corpora.formats.cells import convert_cell
from voxmake.corpora.formats.jsonl import JsonObject, iter_json_objects
from voxmake.corpora.formats.lhotse_transforms import (
    SourceCut,
    compute_time_scale,
    describe_distortion,
    get_original_id,
    iter_source_cuts,
    list_transforms,
)
from voxmake.corpora.formats.notices import warn_once
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import (
    PATH_SAMPLE_SIZE,
    AudioRoot,
    create_url_error,
    find_audio_root,
    split_command,
    validate_command,
)
from voxmake.corpora.formats.row import InputRow, RowError, normalize_unicode, quote_value
from voxmake.corpora.formats.times import parse_time_range
from voxmake.utils.errors import UserError

CUTS, RECORDINGS, SUPERVISIONS = "cuts", "recordings", "supervisions"
# A generic table may have some of these keys too, but it also has a key for the audio.
SUPERVISION_KEYS = frozenset(
    ("id", "recording_id", "start", "duration", "channel", "text", "language", "speaker", "gender")
) | {"custom", "alignment"}
SUPPORTED_CUT_TYPES = ("Cut", "MonoCut", "MultiCut")
# The exceptions that a record with a missing or mistyped field raises.
MALFORMED_RECORD_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
REWRITE_HINT = "Write the manifest again with Lhotse."
SAVE_AUDIO_HINT = "Save the audio as files first, as CutSet.save_audios does."


class ParsedSupervision(NamedTuple):
    row: InputRow
    is_copy: bool = False  # whether Lhotse derived its cut from one that the manifest may also have


def detect_lhotse_type(path: Path) -> str | None:
    """Return CUTS, RECORDINGS or SUPERVISIONS, or None if `path` is not a Lhotse manifest."""
    for _, record in islice(iter_json_objects(path), PATH_SAMPLE_SIZE):
        if isinstance(record, dict):
            if "supervisions" in record or "tracks" in record:
                return CUTS
            if {"sources", "sampling_rate"} <= record.keys():
                return RECORDINGS
            has_time_range = {"recording_id", "start", "duration"} <= record.keys()
            return SUPERVISIONS if has_time_range and record.keys() <= SUPERVISION_KEYS else None
    return None


def list_lhotse_files(path: Path) -> list[Path]:
    """Return the cuts or recordings file, then any supervisions file. `path` may be either of a pair."""
    manifest_type = detect_lhotse_type(path)
    if manifest_type == CUTS:
        return [path]
    if manifest_type == RECORDINGS:
        supervisions = path.with_name(path.name.replace(RECORDINGS, SUPERVISIONS))
        return [path, supervisions] if supervisions != path and supervisions.is_file() else [path]
    recordings = path.with_name(path.name.replace(SUPERVISIONS, RECORDINGS))
    if recordings != path and recordings.is_file():
        return [recordings, path]
    raise UserError(
        f"{path} contains Lhotse supervisions, but its directory has no matching recordings file. "
        "Give the two matching names, such as supervisions_train.jsonl.gz and recordings_train.jsonl.gz."
    )


def find_lhotse_audio_root(path: Path) -> AudioRoot:
    names = []
    for _, record in islice(iter_json_objects(list_lhotse_files(path)[0]), PATH_SAMPLE_SIZE):
        if isinstance(record, RowError):
            continue
        try:
            cut = next(iter_source_cuts(record)).cut
            source = cut.get("recording", cut)["sources"][0]
            name = convert_cell(source["source"], "source")
            names += split_command(name) if source["type"] == "command" else [name]
        except (*MALFORMED_RECORD_ERRORS, RowError, StopIteration):
            continue
    return find_audio_root(path.parent, names)


def read_lhotse_rows(path: Path, options: ManifestOptions) -> Iterator[InputRow]:
    """Yield each utterance once. An augmented copy is used only if the manifest lacks its original."""
    parser = _SupervisionParser(find_lhotse_audio_root(path), options)
    original_ids = set()
    # An utterance's copies are one segment, but the ids of unrelated segments may collide.
    copies: dict[tuple[str, str | None], InputRow] = {}
    copy_count = 0
    for row, is_copy in _iter_supervision_rows(path, parser, options):
        if not is_copy:
            original_ids.add(row.id)
            yield row
            continue
        copy_count += 1
        key = row.id, row.text
        if key not in copies or (copies[key].test_error and not row.test_error):
            copies[key] = row
    yield from (row for row in copies.values() if row.id not in original_ids)
    if copy_count:
        warn_once(
            f"{path}: {copy_count} supervisions are in transformed, padded or mixed cuts. Each utterance is "
            "read once, from its original audio. `train.augment` augments it during training."
        )


def _iter_supervision_rows(
    path: Path, parser: "_SupervisionParser", options: ManifestOptions
) -> Iterator[ParsedSupervision]:
    audio_manifest, *supervision_manifests = list_lhotse_files(path)
    has_cuts = detect_lhotse_type(audio_manifest) == CUTS
    if not (has_cuts or supervision_manifests) and options.needs_text:
        raise UserError(
            f"{path} contains Lhotse recordings, but no matching supervisions file gives their text."
        )
    recordings: dict[str, JsonObject] = {}
    for line_number, record in iter_json_objects(audio_manifest):
        location = f"{audio_manifest}:{line_number}"
        if isinstance(record, RowError):
            yield ParsedSupervision(InputRow("", location, None, error=record))
        elif has_cuts:
            for supervision, source_cut in _list_cut_supervisions(record):
                yield parser.parse(location, supervision, source_cut)
        elif supervision_manifests:
            recordings.setdefault(normalize_unicode(str(record.get("id"))), record)
        else:
            yield parser.parse(location, {**record, "start": 0}, SourceCut({"recording": record}))
    for manifest in supervision_manifests:
        for line_number, record in iter_json_objects(manifest):
            location = f"{manifest}:{line_number}"
            if isinstance(record, RowError):
                yield ParsedSupervision(InputRow("", location, None, error=record))
            else:
                recording = recordings.get(normalize_unicode(str(record.get("recording_id"))))
                yield parser.parse(location, record, SourceCut({"recording": recording}))


def _list_cut_supervisions(cut: JsonObject) -> list[tuple[Any, SourceCut]]:
    """A cut without supervisions gets one that spans it and has no text."""
    try:
        supervisions = [
            (supervision, source_cut)
            for source_cut in iter_source_cuts(cut)
            if isinstance(source_cut.cut.get("supervisions"), list)
            for supervision in source_cut.cut["supervisions"]
        ]
    except MALFORMED_RECORD_ERRORS:
        supervisions = []
    return supervisions or [
        ({"id": cut.get("id"), "start": 0, "duration": cut.get("duration")}, SourceCut(cut))
    ]


class _SupervisionParser:
    def __init__(self, audio_root: AudioRoot, options: ManifestOptions) -> None:
        self._audio_root = audio_root
        self._allow_commands = options.allow_commands

    def parse(self, location: str, supervision: Any, source_cut: SourceCut) -> ParsedSupervision:
        row, is_copy = InputRow("", location, None), source_cut.is_track
        try:
            utterance_id, text, speaker, language = (
                convert_cell(supervision.get(key), key) for key in ("id", "text", "speaker", "language")
            )
            reference = None if supervision.get("text") is None else text
            row = InputRow(utterance_id, location, None, text=reference, speaker=speaker, lang=language)
            if not utterance_id:
                raise RowError("the record has no id", REWRITE_HINT)
            recording = _get_recording(source_cut.cut)
            distortion = source_cut.distortion or describe_distortion(recording)
            if distortion or list_transforms(recording):
                row, is_copy = row._replace(id=get_original_id(utterance_id) or utterance_id), True
            if distortion:
                reason = f"the audio is {distortion}, which only Lhotse can reproduce"
                row = row._replace(test_error=RowError(reason, SAVE_AUDIO_HINT))
            row = self._add_audio(row, supervision, source_cut.cut)
        except RowError as error:
            row = row.with_audio_error(error)
        except MALFORMED_RECORD_ERRORS as error:
            reason = f"a field is missing or malformed ({quote_value(error)})"
            row = row.with_audio_error(RowError(reason, REWRITE_HINT))
        return ParsedSupervision(row, is_copy)

    def _add_audio(self, row: InputRow, supervision: JsonObject, cut: JsonObject) -> InputRow:
        recording = cut["recording"]
        absolute_start = round(float(cut.get("start", 0)) + float(supervision["start"]), 7)
        start, end = parse_time_range(str(absolute_start), "", str(float(supervision["duration"])))
        if end and abs(end - float(recording["duration"])) < 1e-6:
            end = None
        if (scale := compute_time_scale(recording)) != 1:
            start, end = parse_time_range(str(start * scale), str(end * scale) if end else "")
        channels = _select_channels(recording["sources"], supervision.get("channel", cut.get("channel")))
        sources = [self._locate_source(source, channel) for source, channel in channels]
        return row._replace(start=start, end=end).with_channels(sources)

    def _locate_source(self, source: JsonObject, channel: int | None) -> ChannelSource:
        name = convert_cell(source["source"], "source")
        if source["type"] == "command":
            command = validate_command(name, self._allow_commands)
            return ChannelSource(self._audio_root.directory, channel, command)
        if source["type"] == "url":
            raise create_url_error(name)
        if source["type"] != "file":
            raise RowError(f"the audio's source is of type {quote_value(source['type'])}", SAVE_AUDIO_HINT)
        return ChannelSource(self._audio_root.resolve_path(name), channel)


def _get_recording(cut: JsonObject) -> JsonObject:
    if cut.get("type", "Cut") not in SUPPORTED_CUT_TYPES:
        raise RowError(
            f"the cut is a {quote_value(cut['type'])}, which only Lhotse can play", SAVE_AUDIO_HINT
        )
    if not cut.get("recording"):
        raise RowError("the manifest has no recording for it", "Add the recording, or remove the line.")
    return cut["recording"]


def _select_channels(sources: list[JsonObject], channel: Any) -> list[tuple[JsonObject, int | None]]:
    """For `channel`, a number or a list, return each one's source and its index there, or None for all."""
    if channel is None:
        channel = sources[0]["channels"]
    requested = list(dict.fromkeys(map(int, channel if isinstance(channel, list) else [channel])))
    locations: dict[int, tuple[JsonObject, int | None]] = {}
    for source in sources:
        available = list(map(int, source["channels"]))
        if set(available) == set(requested):
            return [(source, None)]
        for index, number in enumerate(available):
            locations.setdefault(number, (source, index if len(available) > 1 else None))
    if not (requested and locations.keys() >= set(requested)):
        reason = f"no one file holds just the channels {quote_value(requested)}"
        raise RowError(
            reason, f"Give the supervision channels of its recording, which has {sorted(locations)}."
        )
    return [locations[number] for number in requested]
