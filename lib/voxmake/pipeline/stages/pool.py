from pathlib import Path

import pandas as pd

from voxmake.corpora.readers import READERS
from voxmake.data.manifest import MANIFEST_FILE, REJECTED_FILE
from voxmake.text.symbols import MULTILINGUAL, get_language_code
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table, write_table


def run(
    manifests: list[Path],
    id_prefixes: list[str],
    shard_counts: list[int],
    output_directory: Path,
    subset_metadata: tuple[tuple[str, str, str], ...] = (),
) -> None:
    """Concatenate the manifests of a split's subsets. `id_prefixes` keeps their ids distinct.

    `subset_metadata` has each subset's corpus, reader and language, if later stages need them.
    """
    manifest_tables, rejection_tables, first_shard = [], [], 0
    subsets = zip(manifests, id_prefixes, shard_counts, strict=True)
    for index, (directory, prefix, shard_count) in enumerate(subsets):
        rows, rejected = read_table(directory / MANIFEST_FILE), read_table(directory / REJECTED_FILE)
        if subset_metadata:
            rows = _add_metadata(rows, *subset_metadata[index])
            rows["previous"] = (prefix + rows["previous"]).where(rows["previous"] != "", "")
        # A negative shard marks a test utterance without audio.
        shards = rows["shard"].where(rows["shard"] < 0, rows["shard"] + first_shard)
        manifest_tables.append(rows.assign(id=prefix + rows["id"], shard=shards))
        rejection_tables.append(
            rejected.assign(id=[prefix + name if name else "" for name in rejected["id"]])
        )
        first_shard += shard_count
    manifest = manifest_tables[0]
    if len(manifest_tables) > 1:
        # The subsets may differ in their optional columns.
        manifest = pd.concat(manifest_tables).sort_values("id").fillna("")
    duplicates = manifest[manifest["id"].duplicated(keep=False)]
    if len(duplicates):
        raise UserError(f"{' and '.join(duplicates['where'][:2])} have the same id. Remove or rename one.")
    write_table(manifest, output_directory / MANIFEST_FILE)
    write_table(pd.concat(rejection_tables).astype({"id": str}), output_directory / REJECTED_FILE)


def _add_metadata(rows: pd.DataFrame, corpus: str, reader_name: str, language: str) -> pd.DataFrame:
    """Set the columns `corpus`, `lang` and `previous`."""
    if reader := READERS.get(reader_name):
        # A built-in corpus's order is known only from the sorted ids that the manifest has kept.
        passages = rows["id"].map(reader.passage)
        previous = rows["id"].shift().where((passages != "") & (passages == passages.shift()), "")
        return rows.assign(corpus=corpus, lang=get_language_code(reader.code(language)), previous=previous)
    default_language = "" if language == MULTILINGUAL else language
    codes = {name: get_language_code(name or default_language) for name in rows["lang"].unique()}
    return rows.assign(corpus=corpus, lang=rows["lang"].map(codes), previous=rows.get("previous", ""))
