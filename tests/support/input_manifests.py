"""One small corpus in each input manifest format, written without voxmake's code."""

import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.tables import read_table

from support.corpus import encode_wav, make_tone, write_tree
from support.stages import build_stage

HEADER = ["id", "audio", "text", "speaker"]
CORPUS = [
    ["007", "clips/007.wav", "NA", "01"],
    ["1e3", "clips/1e3.wav", "null", "01"],
    ["café_1", "clips/café 1.wav", 'Él dijo "sí", y no; tal vez', "Zoë"],
    ["x", "clips/x.wav", '"an open quote', "Zoë"],
]
DURATION_S = 0.25
WAVEFORMS = [make_tone(DURATION_S, 300 + 70 * index) for index in range(len(CORPUS))]


def write_audio_files(directory):
    files = {row[1]: encode_wav(waveform) for row, waveform in zip(CORPUS, WAVEFORMS, strict=True)}
    return write_tree(directory, files)


def encode_delimited(rows, delimiter=",", **options):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, **{"lineterminator": "\n", **options}).writerows(rows)
    return content.getvalue().encode()


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_workbook(**sheets):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(content)
    return content.getvalue()


def encode_parquet(records):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), content)
    return content.getvalue()


def encode_keyed_lines(entries):
    return "".join(f"{key} {value}\n" for key, value in entries).encode()


def make_lhotse_recording(recording_id, source, duration=DURATION_S, source_type="file", channels=(0,)):
    sources = [{"type": source_type, "channels": list(channels), "source": source}]
    return {"id": recording_id, "sources": sources, "sampling_rate": 16000, "duration": duration}


def make_lhotse_supervision(supervision_id, recording_id, text, start=0, **overrides):
    segment = {"recording_id": recording_id, "start": start, "duration": DURATION_S, "channel": 0}
    return {"id": supervision_id, **segment, "text": text, **overrides}


def make_formats():
    """Return each format's split path and files. The audio is in clips/, and concatenated in long.wav."""
    table, records = [HEADER, *CORPUS], [dict(zip(HEADER, row, strict=True)) for row in CORPUS]
    kaldi = {
        "text": encode_keyed_lines((utterance_id, text) for utterance_id, _, text, _ in CORPUS),
        "utt2spk": encode_keyed_lines((utterance_id, speaker) for utterance_id, *_, speaker in CORPUS),
    }
    segments = encode_keyed_lines(
        (row[0], f"long {index * DURATION_S} {(index + 1) * DURATION_S}") for index, row in enumerate(CORPUS)
    )
    common_voice = [["client_id", "path", "sentence_id", "sentence", "up_votes"]]
    common_voice += [[speaker, Path(audio).name, "f3", text, "2"] for _, audio, text, speaker in CORPUS]
    nemo = [
        {"audio_filepath": audio, "duration": 0.2, "text": text, "speaker": speaker}
        for _, audio, text, speaker in CORPUS
    ]
    nemo_offsets = [
        {
            **record,
            "audio_filepath": "long.wav",
            "duration": DURATION_S,
            **({"offset": index * DURATION_S} if index else {}),
        }
        for index, record in enumerate(nemo)
    ]
    supervisions = [
        make_lhotse_supervision(utterance_id, utterance_id, text, speaker=speaker)
        for utterance_id, _, text, speaker in CORPUS
    ]
    long_recording = make_lhotse_recording("long", "long.wav", DURATION_S * len(CORPUS))
    cut = {"duration": DURATION_S, "channel": 0, "recording": long_recording, "type": "MonoCut"}
    cuts = [
        {"id": f"cut-{index}", "start": index * DURATION_S, "supervisions": [supervision], **cut}
        for index, supervision in enumerate(supervisions)
    ]
    audiofolder = [["file_name", "transcription", "speaker"], *(row[1:] for row in CORPUS)]
    return {
        "csv": ("a.csv", {"a.csv": encode_delimited(table)}),
        "tsv": ("a.tsv", {"a.tsv": encode_delimited(table, "\t")}),
        "excel": ("a.xlsx", {"a.xlsx": encode_workbook(Notes=[["Recorded in May"]], Data=table)}),
        "jsonl": ("a.jsonl", {"a.jsonl": encode_json_lines(records)}),
        "json": ("a.json", {"a.json": json.dumps(records, indent=2).encode()}),
        "parquet": ("a.parquet", {"a.parquet": encode_parquet(records)}),
        "sidecars": ("clips", {audio.replace(".wav", ".txt"): text.encode() for _, audio, text, _ in CORPUS}),
        "kaldi": ("data", {"wav.scp": encode_keyed_lines(row[:2] for row in CORPUS), **kaldi}),
        "segments": ("data", {"wav.scp": b"long long.wav\n", "segments": segments, **kaldi}),
        "common-voice": (
            "dev.tsv",
            {"dev.tsv": "".join("\t".join(row) + "\n" for row in common_voice).encode()},
        ),
        "nemo": ("a.json", {"a.json": encode_json_lines(nemo)}),
        "nemo-offsets": ("a.json", {"a.json": encode_json_lines(nemo_offsets)}),
        "lhotse": (
            "supervisions_dev.jsonl.gz",
            {
                "recordings_dev.jsonl.gz": encode_json_lines(
                    make_lhotse_recording(*row[:2]) for row in CORPUS
                ),
                "supervisions_dev.jsonl.gz": encode_json_lines(supervisions),
            },
        ),
        "cuts": ("cuts.jsonl.gz", {"cuts.jsonl.gz": encode_json_lines(cuts)}),
        "audiofolder": (".", {"metadata.csv": encode_delimited(audiofolder)}),
    }


def write_format(directory, split, files):
    """Write one entry of `make_formats`, and return the split's path."""
    prefix = "data/" if split == "data" else ""
    contents = {
        prefix + name: gzip.compress(content) if name.endswith(".gz") else content
        for name, content in files.items()
    }
    return write_tree(directory, contents) / split


def plan_custom_experiment(splits, languages=("en",), language="en", **corpus_settings):
    """Plan an experiment on {split name: path of its input manifest}."""
    corpus = {
        "name": "mine",
        "reader": "listed",
        "splits": {name: str(path) for name, path in splits.items()},
        **corpus_settings,
    }
    recipe = {"extends": "an4", "languages": list(languages), "corpus": corpus}
    return Planner(Config({"recipes": {"mine": recipe}})).get_experiment("mine", language)


def prepare_split(experiment, split="test"):
    """Return the split's manifest and its table of rejections."""
    directory = build_stage(experiment, experiment.data.plan_split(split).manifest)
    return read_table(directory / "manifest.parquet"), read_table(directory / "rejected.parquet")


def read_shard_waveforms(experiment, split="test"):
    """Return the stored samples of each utterance that has audio, by its text."""
    manifest, _ = prepare_split(experiment, split)
    shards = [
        Path(shard.path, "audio.tar").read_bytes() for shard in experiment.data.plan_split(split).shards
    ]
    return {
        row.text: soundfile.read(io.BytesIO(shards[row.shard][row.offset : row.offset + row.size]))[0]
        for row in manifest[manifest["samples"] > 0].itertuples()
    }
