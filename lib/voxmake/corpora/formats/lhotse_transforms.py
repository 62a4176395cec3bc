"""Traces an augmented Lhotse cut to its original audio. voxmake augments during training instead."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxmake.corpora.formats.jsonl import JsonObject

# These scale every time by the inverse of their `factor`.
TIME_TRANSFORMS = frozenset({"Speed", "Tempo"})
# A test set with any other transform measures robustness to it, so its original audio is no substitute.
NEUTRAL_TRANSFORMS = TIME_TRANSFORMS | {"Resample", "Volume", "LoudnessNormalization"}
# What Lhotse's transforms append to an id.
ID_SUFFIX_PATTERN = re.compile(r"(_((sp|tp|vp|ln|cl)-?\d+(\.\d+)?|rvb|wpe|nb_(mulaw|lpc10)))+$")
# Tracks that overlap by less than this are concatenated, and not mixed.
MIN_OVERLAP_S = 0.001


class SourceCut(NamedTuple):
    """A cut of one recording, which may be a track of a mixed cut."""

    cut: JsonObject
    is_track: bool = False
    # What the mixed cut does to this track's audio, such as "mixed with other audio".
    distortion: str = ""


def iter_source_cuts(cut: JsonObject, distortion: str = "", is_track: bool = False) -> Iterator[SourceCut]:
    """Yield `cut` itself, or the audible tracks of a mixed cut."""
    if "tracks" not in cut:
        yield SourceCut(cut, is_track, distortion)
        return
    tracks = [
        track for track in cut["tracks"] if not track.get("mute") and _get_track_type(track) != "PaddingCut"
    ]
    distortion = distortion or describe_distortion(cut)
    if _has_overlap(tracks):
        distortion = "mixed with other audio"
    for track in tracks:
        yield from iter_source_cuts(track["cut"], distortion, is_track=True)


def list_transforms(owner: JsonObject) -> list[Any]:
    """Return the transforms of a recording or a mixed cut that make it an augmented copy."""
    return [transform for transform in owner.get("transforms") or () if transform["name"] != "Resample"]


def compute_time_scale(recording: JsonObject) -> float:
    """Return the seconds of original audio in each second of `recording`."""
    transforms = list_transforms(recording)
    return math.prod(
        float(item["kwargs"]["factor"]) for item in transforms if item["name"] in TIME_TRANSFORMS
    )


def describe_distortion(owner: JsonObject) -> str:
    names = {str(transform["name"]) for transform in list_transforms(owner)} - NEUTRAL_TRANSFORMS
    return f"transformed by {min(names)}" if names else ""


def get_original_id(supervision_id: str) -> str:
    return ID_SUFFIX_PATTERN.sub("", supervision_id)


def _get_track_type(track: JsonObject) -> str:
    return track.get("type") or track["cut"].get("type", "")


def _has_overlap(tracks: list[JsonObject]) -> bool:
    """A nested mixed cut has no duration of its own, and is assumed to overlap the later tracks."""
    previous_end = 0.0
    for track in sorted(tracks, key=lambda track: float(track.get("offset", 0))):
        offset = float(track.get("offset", 0))
        if offset < previous_end - MIN_OVERLAP_S:
            return True
        previous_end = offset + float(track["cut"].get("duration", math.inf))
    return False
