from pathlib import Path

import pandas as pd

from voxmake.config.data import TextSettings
from voxmake.corpora.reader import TRAINING_SPLITS
from voxmake.data.manifest import LEFT_OUT, MANIFEST_FILE, REJECTED_FILE, Rejection, build_rejection_table
from voxmake.data.tasks import expand_tasks, write_text_files
from voxmake.pipeline.stages._corpus import log_rejections
from voxmake.text.symbols import is_language
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table, write_table

UNDETERMINED_LANGUAGE = "und"
LANGUAGE_HINT = (
    "Give a code such as eng or de, in a `lang` column or in utt2lang, or one language in `languages`."
)


def run(manifest: Path, text: TextSettings, split: str, output_directory: Path) -> None:
    """Give each utterance its task, transcript and prompt, and write text, text.ctc and text.prev."""
    rows = read_table(manifest / MANIFEST_FILE)
    is_training = split in TRAINING_SPLITS
    has_language = rows["lang"].isin(list(filter(is_language, rows["lang"].unique())))
    # A test row without audio has been reported already.
    invalid_rows = rows[~has_language & (rows["samples"] > 0)]
    action = LEFT_OUT if is_training else f"scored as of the language {UNDETERMINED_LANGUAGE}"
    rejections = []
    for utterance_id, location, language in invalid_rows[["id", "where", "lang"]].itertuples(index=False):
        reason = f"{language!r} is not a language code" if language else "it has no language"
        rejections.append(Rejection(utterance_id, location, reason, LANGUAGE_HINT, action))
    rejected = build_rejection_table(rejections)
    if 2 * log_rejections(rejected, split) > len(rows):
        raise UserError(
            f"{len(invalid_rows)} of {len(rows)} {split} utterances have no language. {LANGUAGE_HINT}"
        )
    if is_training:
        rows = rows[has_language]
    else:
        rows = rows.assign(lang=rows["lang"].where(has_language, UNDETERMINED_LANGUAGE))
    rows = expand_tasks(rows, text)
    duplicates = rows[rows["id"].duplicated()]
    if len(duplicates):
        utterance_id, location = duplicates.iloc[0][["id", "where"]]
        raise UserError(
            f"{split}, {location}: {utterance_id} is also the id of a translation. Rename one of the two."
        )
    write_table(rows, output_directory / MANIFEST_FILE)
    write_text_files(rows, output_directory)
    all_rejected = pd.concat((read_table(manifest / REJECTED_FILE), rejected))
    write_table(all_rejected.astype({"id": str}), output_directory / REJECTED_FILE)
