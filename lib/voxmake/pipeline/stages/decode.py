"""The decode stage: transcribes one shard of a test set."""

import logging
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from voxmake.config.decoding import DecodeSettings
from voxmake.config.unused import find_unused_keys, reject_unused_keys
from voxmake.data.manifest import HYPOTHESES_FILE, MANIFEST_FILE
from voxmake.data.stored_utterances import open_utterances
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.chunking import InputRecording
from voxmake.inference.decode import DecodeOptions
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.inference.transcript import Transcript
from voxmake.inference.transcription import iter_transcripts
from voxmake.models.bundle import Bundle
from voxmake.pipeline.stages._model import check_tasks
from voxmake.utils.devices import acquire_device
from voxmake.utils.logs import show_progress
from voxmake.utils.tables import read_arrow_table, write_table

log = logging.getLogger(__name__)


def run(
    model: Path,
    manifest: Path,
    shards: list[Path],
    shard_index: int,
    decode: DecodeSettings,
    output_directory: Path,
    unchecked_keys: tuple[str, ...] = (),
    search_version: int = 1,
) -> None:
    """Transcribe a test set's utterances in the shard `shard_index`. `search_version` is only hashed."""
    bundle = Bundle.load(model)
    reject_unused_keys(
        find_unused_keys(unchecked_keys, bundle.settings.get_known_values(decode)), "The recipe"
    )
    rows = (
        read_arrow_table(manifest / MANIFEST_FILE).filter(pc.field("shard") == shard_index).sort_by("offset")
    )
    utterances = open_utterances(rows, shards)
    settings = decode.with_tuned_weights(bundle.settings.decode)
    with acquire_device(output_directory.parent) as device:
        start_time = time.perf_counter()
        loaded = LoadedModel.from_bundle(bundle, device)
        if "task" in rows.column_names:
            check_tasks(bundle.settings.model, True)
            hypotheses = _decode_tasks(loaded, utterances, rows, settings)
        else:
            transcripts = _transcribe_rows(
                loaded, utterances, range(len(utterances)), settings, loaded.create_prompt()
            )
            texts = [transcript.text for transcript in transcripts]
            hypotheses = pd.DataFrame({"id": rows["id"].to_pylist(), "text": texts})
        elapsed_s = time.perf_counter() - start_time
    audio_s = utterances.sample_counts.sum() / bundle.settings.model.frontend.sample_rate
    log.info("Decoded %.0f s of audio in %.1f s: RTFx %.0f.", audio_s, elapsed_s, audio_s / elapsed_s)
    write_table(hypotheses, output_directory / HYPOTHESES_FILE)


def _transcribe_rows(
    loaded: LoadedModel,
    utterances: UtteranceSet,
    row_indices: Collection[int],
    settings: DecodeSettings,
    prompt: TaskPrompt | None,
) -> Iterator[Transcript]:
    # Passed as recordings, so that a long utterance is split as `voxmake transcribe` would split it.
    recordings = (
        InputRecording(utterances.ids[row], utterances.read_waveforms([row])[0], is_utterance=True)
        for row in show_progress(row_indices, "decode", len(row_indices))
    )
    return iter_transcripts(loaded, recordings, settings, DecodeOptions(), prompt)


def _decode_tasks(
    loaded: LoadedModel, utterances: UtteranceSet, rows: pa.Table, settings: DecodeSettings
) -> pd.DataFrame:
    """The result's `text` is decoded with each row's true language. Its `lang` is the identified one."""
    table = rows.select(["id", "lang", "task", "digest"]).to_pandas()
    special_tokens = loaded.special_tokens
    assert special_tokens
    if unknown_languages := sorted(set(table["lang"]) - special_tokens.languages.keys()):
        log.warning(
            "The model lacks the languages %s, which are decoded with no language.",
            ", ".join(unknown_languages),
        )
    if unknown_tasks := sorted(set(table["task"]) - special_tokens.tasks.keys()):
        log.warning("The model lacks the tasks %s, whose hypotheses stay empty.", ", ".join(unknown_tasks))

    text_by_id: dict[str, str] = {}
    for (language, task), group in table[table["task"].isin(special_tokens.tasks)].groupby(["lang", "task"]):
        prompt = special_tokens.create_prompt(
            language if language in special_tokens.languages else None, task
        )
        for transcript in _transcribe_rows(loaded, utterances, group.index, settings, prompt):
            text_by_id[transcript.id] = transcript.text

    # The rows of several tasks can share their audio, whose language is identified once.
    distinct = table.drop_duplicates("digest")
    greedy_settings = settings.model_copy(update={"search": "greedy"})
    transcripts = _transcribe_rows(
        loaded, utterances, distinct.index, greedy_settings, special_tokens.create_prompt()
    )
    language_by_digest = dict(
        zip(distinct["digest"], (transcript.language for transcript in transcripts), strict=True)
    )
    return table[["id"]].assign(
        text=[text_by_id.get(utterance_id, "") for utterance_id in table["id"]],
        lang=table["digest"].map(language_by_digest),
    )
