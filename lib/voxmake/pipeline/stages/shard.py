from operator import itemgetter
from pathlib import Path

from voxmake.audio.convert import get_utterance_path
from voxmake.data.shards import AUDIO_FILE, ORIGINS_FILE, UTTERANCE_ORDER, UTTERANCES_FILE, write_shard
from voxmake.utils.tables import build_table_from_rows, read_arrow_table, write_arrow_table

BYTE_RANGE_COLUMNS: dict[str, type] = {"offset": int, "size": int}


def run(converted_audio: Path, output_directory: Path) -> None:
    """Pack one shard's WAV files into a tar file of FLAC."""
    table = read_arrow_table(converted_audio / UTTERANCES_FILE)
    rows = table.to_pylist()
    rows_with_audio = sorted((row for row in rows if row["samples"]), key=itemgetter(*UTTERANCE_ORDER))
    audio_files = [_find_audio_file(converted_audio, row["id"]) for row in rows_with_audio]
    byte_ranges = write_shard(audio_files, output_directory / AUDIO_FILE)
    for row, byte_range in zip(rows_with_audio, byte_ranges, strict=True):
        row["byte_range"] = byte_range

    # An older conversion of a built-in corpus has no `origin` column.
    origins = [
        (row["origin"], row["digest"], *row["byte_range"]) for row in rows_with_audio if row.get("origin")
    ]
    if origins:
        origin_columns = {"origin": str, "digest": str} | BYTE_RANGE_COLUMNS
        write_arrow_table(build_table_from_rows(origins, origin_columns), output_directory / ORIGINS_FILE)

    table = table.select([name for name in table.column_names if name != "origin"])
    range_table = build_table_from_rows((row.get("byte_range", (0, 0)) for row in rows), BYTE_RANGE_COLUMNS)
    for name in BYTE_RANGE_COLUMNS:
        table = table.append_column(name, range_table[name])
    write_arrow_table(table, output_directory / UTTERANCES_FILE)


def _find_audio_file(directory: Path, utterance_id: str) -> Path:
    """An utterance that was reused from another shard is already FLAC."""
    wav_path = get_utterance_path(directory, utterance_id)
    return wav_path if wav_path.exists() else get_utterance_path(directory, utterance_id, ".flac")
