from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from voxmake.config.bundle import BundleSettings
from voxmake.config.model import Framing
from voxmake.data.arrow_dataset import write_examples
from voxmake.data.labels import (
    add_labels,
    find_oov_utterances,
    find_too_long_for_whisper,
    find_too_short_for_ctc,
)
from voxmake.data.manifest import MANIFEST_FILE, REJECTED_FILE, Rejection, build_rejection_table
from voxmake.data.shards import UTTERANCE_ORDER
from voxmake.data.task_labels import add_task_labels, find_symbols_in_text, find_too_long_for_window
from voxmake.pipeline.stages._corpus import log_rejections
from voxmake.pipeline.stages._model import check_tasks
from voxmake.text.whisper_tokenizer import load_tokenizer
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_arrow_table, write_table

# Each completes "N of M train utterances ...".
OOV_MESSAGE = (
    "have text that the model cannot tokenize. "
    "Match its case and script, or set `tokens` to train a new vocabulary."
)
WINDOW_MESSAGE = "do not fit a window. Split them, or lower tasks.window_s to the model's window."
WHISPER_MESSAGE = "do not fit Whisper's 30 s or its context. Split them."
CTC_MESSAGE = (
    "have more labels than frames. "
    "Use larger tokens (tokens.type, tokens.size), or less model.encoder.subsampling."
)


def run(
    train_manifest: Path,
    valid_manifest: Path,
    tokenizer: Path,
    pretrained: list[Path],
    framing: Framing | None,
    max_speed: float,
    time_stretch: float,
    output_directory: Path,
    is_multitask: bool = False,
    window_samples: int | None = None,
    min_speed: float = 1.0,
    whisper_min_speed: float | None = None,
) -> None:
    """Tokenize the training and validation sets, and reject the utterances that the model cannot learn.

    `framing` and `window_samples` describe the model. Both are None if it is read from `pretrained`.
    `window_samples` and `min_speed`, the lowest speed perturbation, apply only if `is_multitask` is set.
    `whisper_min_speed` is that speed if `pretrained` is Whisper.
    """
    text_tokenizer = load_tokenizer(tokenizer)
    if not framing:
        model = BundleSettings.read(pretrained[0]).model
        check_tasks(model, is_multitask)
        framing, window_samples = model.framing, model.window_samples
    for split, directory in (("train", train_manifest), ("valid", valid_manifest)):
        is_train = split == "train"
        manifest = read_arrow_table(directory / MANIFEST_FILE).sort_by(
            [(key, "ascending") for key in UTTERANCE_ORDER]
        )
        manifest = add_labels(manifest, text_tokenizer)

        # Whisper's tokenizer has no unknown token.
        text_rejections = (
            find_oov_utterances(manifest, text_tokenizer) if is_train and not whisper_min_speed else []
        )
        if is_multitask:
            text_rejections += find_symbols_in_text(manifest, text_tokenizer)
            text_rejections = list({rejection.id: rejection for rejection in text_rejections}.values())
        manifest = _drop_rejected(manifest, text_rejections, split, OOV_MESSAGE)

        # Only the training set is augmented.
        if whisper_min_speed:
            speed, stretch = (whisper_min_speed, time_stretch) if is_train else (1.0, 0.0)
            length_rejections, message = (
                find_too_long_for_whisper(manifest, model, speed, stretch),
                WHISPER_MESSAGE,
            )
        elif is_multitask:
            assert window_samples
            manifest = add_task_labels(manifest, text_tokenizer)
            speed = min_speed if is_train else 1.0
            length_rejections = find_too_long_for_window(manifest, framing, window_samples, speed)
            message = WINDOW_MESSAGE
        else:
            speed, stretch = (max_speed, time_stretch) if is_train else (1.0, 0.0)
            length_rejections, message = (
                find_too_short_for_ctc(manifest, framing, speed, stretch),
                CTC_MESSAGE,
            )
        manifest = _drop_rejected(manifest, length_rejections, split, message)

        split_directory = output_directory / split
        split_directory.mkdir()
        write_examples(manifest, split_directory)
        write_table(
            build_rejection_table(text_rejections + length_rejections), split_directory / REJECTED_FILE
        )


def _drop_rejected(manifest: pa.Table, rejections: list[Rejection], split: str, message: str) -> pa.Table:
    """Raises `UserError` with `message` if more than half of the rows are rejected."""
    if 2 * log_rejections(build_rejection_table(rejections), split) > len(manifest):
        raise UserError(f"{len(rejections)} of {len(manifest)} {split} utterances {message}")
    if not rejections:
        return manifest
    return manifest.filter(~pc.field("id").isin([rejection.id for rejection in rejections]))
