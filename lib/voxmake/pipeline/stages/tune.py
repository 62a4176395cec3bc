"""The tune stage: chooses the weights of the search on the validation set."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from voxmake.config.bundle import SETTINGS_FILE, TUNING_FILE
from voxmake.config.data import TextSettings
from voxmake.config.decoding import TUNED_WEIGHTS, DecodeSettings
from voxmake.data.manifest import MANIFEST_FILE, get_hypothesis_text_settings
from voxmake.data.stored_utterances import open_utterances
from voxmake.data.utterances import UtteranceSet
from voxmake.data.validation_split import select_tuning_rows
from voxmake.evaluation.scoring.rates import count_errors
from voxmake.evaluation.scoring.texts import ScoredTexts
from voxmake.inference.chunking import create_chunker
from voxmake.inference.decode import DecodeOptions, check_search, run_search
from voxmake.inference.encoder_outputs import EncodedBatch, iter_encoder_outputs
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.precision import check_scores
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.search.frame_candidates import FrameCandidates
from voxmake.inference.search.lattice import Lattice
from voxmake.inference.search.tune import Evaluate, LatticeTuner, TrialErrorRates, Tuner, list_tuned_keys
from voxmake.models.bundle import Bundle
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.devices import acquire_device
from voxmake.utils.files import link_files
from voxmake.utils.tables import read_arrow_table
from voxmake.utils.tsv import write_tsv

log = logging.getLogger(__name__)

# A larger validation set is subsampled, since each trial searches all of it.
MAX_VALIDATION_S = 3600
# Frames times the beam, for one search. This bounds the memory of a lattice before it is pruned.
MAX_LATTICE_PATHS = 2_000_000


@torch.inference_mode()
def run(
    model: Path,
    manifest: Path,
    shards: list[Path],
    decode: DecodeSettings,
    text: TextSettings,
    language: str,
    output_directory: Path,
    search_version: int = 1,
) -> None:
    """Write a bundle whose search has the lowest validation error rate. `search_version` is only hashed."""
    bundle, rows = Bundle.load(model), select_tuning_rows(read_arrow_table(manifest / MANIFEST_FILE))
    check_search(bundle.model, decode)
    rows = rows[:: math.ceil(rows["samples"].to_numpy().sum() / bundle.model.sample_rate / MAX_VALIDATION_S)]
    texts = ScoredTexts.from_manifest(
        rows.to_pandas(), get_hypothesis_text_settings(manifest, text), language
    )
    # The decode stage's directory holds the locks, so that the two stages do not take the same GPU.
    with acquire_device(output_directory.parent.with_name("decode")) as device:
        loaded = LoadedModel.from_bundle(bundle, device)
        batches = _encode_utterances(loaded, open_utterances(rows, shards), decode)
        counter = _ErrorCounter(texts, rows["id"].to_pylist(), batches, bundle.tokenizer)
        tuner, keys = _create_tuner(loaded, batches, decode, counter), list_tuned_keys(decode, loaded.fusion)
        best, best_without_lm = tuner.tune(decode.model_copy(update={"tune": False}), keys)
    link_files(model, output_directory, exclude=(SETTINGS_FILE, TUNING_FILE))
    bundle.settings.model_copy(update={"decode": best}).write(output_directory)
    table = _tabulate_trials(
        tuner.trials, best, best_without_lm, [key for key in TUNED_WEIGHTS if key in keys]
    )
    if decode.search != "auto":
        table = table.drop(columns="search")
    write_tsv(table, output_directory / TUNING_FILE)
    log.info("Tuned on %d validation utterances:\n%s", len(rows), table[:2].round(2).to_string(index=False))


def _encode_utterances(
    loaded: LoadedModel, utterances: UtteranceSet, settings: DecodeSettings
) -> list[EncodedBatch]:
    """The encoder runs once for all trials. Utterances with no encoder frame are omitted."""
    chunker = create_chunker(loaded.model, settings, loaded.create_prompt())
    return [batch for _, batch in iter_encoder_outputs(utterances, chunker, lambda batch: batch) if batch]


class _ErrorCounter:
    """Scores the trials' hypotheses. Most of them recur in several trials, and are aligned only once."""

    def __init__(
        self, texts: ScoredTexts, utterance_ids: list[str], batches: list[EncodedBatch], tokenizer: Tokenizer
    ) -> None:
        self.texts, self.tokenizer = texts, tokenizer
        self.decoded_ids = [utterance_ids[chunk.position] for batch in batches for chunk in batch.chunks]
        # By utterance id and tokens: the errors and the reference length, for words and for characters.
        self.counts: dict[tuple[str, tuple[int, ...]], NDArray[np.int64]] = {}

    def compute_rates(self, token_lists: Sequence[list[int]]) -> TrialErrorRates:
        """`token_lists` are in the order of the batches' chunks."""
        tokens_by_id = dict(zip(self.decoded_ids, map(tuple, token_lists), strict=True))
        keys = [(utterance_id, tokens_by_id.get(utterance_id, ())) for utterance_id in self.texts.references]
        if new_keys := [key for key in keys if key not in self.counts]:
            hypotheses = {utterance_id: self.tokenizer.decode(tokens) for utterance_id, tokens in new_keys}
            texts = self.texts._replace(
                references={key: self.texts.references[key] for key in hypotheses},
                unspaced_ids=self.texts.unspaced_ids.intersection(hypotheses),
            )
            alignments = texts.align_hypotheses(texts.fold_hypotheses(texts.clean_hypotheses(hypotheses)))
            counts = [count_errors([by_id[key] for key in hypotheses]) for by_id in alignments]
            table = np.array([(unit.errors, unit.units) for unit in counts])
            self.counts.update(zip(new_keys, table.transpose(2, 0, 1), strict=True))
        totals = np.sum([self.counts[key] for key in keys], axis=0).tolist()
        return TrialErrorRates(*(100 * errors / length for errors, length in totals))


def _create_tuner(
    loaded: LoadedModel, batches: list[EncodedBatch], decode: DecodeSettings, counter: _ErrorCounter
) -> Tuner:
    def evaluate(settings: DecodeSettings) -> TrialErrorRates:
        token_lists = []
        for batch in batches:
            # The log-probabilities are recomputed in each trial, as they can be far larger than `encoded`.
            output = EncoderOutput(batch.encoded, loaded.compute_log_probs(batch.encoded), batch.lengths)
            results = run_search(
                loaded.model, output, settings, DecodeOptions(), loaded.fusion, loaded.precision
            )
            token_lists += [result.hypotheses[0].tokens for result in results]
        return counter.compute_rates(token_lists)

    search = loaded.fusion.select_frame_search(decode)
    if not (search and batches):
        return Tuner(evaluate)
    frames = FrameCandidates.concatenate(
        [
            FrameCandidates.from_log_probs(loaded.compute_log_probs(batch.encoded), batch.lengths)
            for batch in batches
        ]
    )
    check_scores([frames.log_probs.max()], loaded.precision)
    groups = frames.split(max_frame_count=MAX_LATTICE_PATHS // decode.beam)

    def create_rescorer(searched: DecodeSettings) -> Evaluate:
        lattices = [Lattice(search, group, searched) for group in groups]
        return lambda settings: counter.compute_rates(
            [tokens for lattice in lattices for tokens in lattice.find_best_tokens(settings)]
        )

    return LatticeTuner(evaluate, create_rescorer)


def _tabulate_trials(
    trials: dict[DecodeSettings, TrialErrorRates],
    best: DecodeSettings,
    best_without_lm: DecodeSettings,
    weight_keys: list[str],
) -> pd.DataFrame:
    """One row for each trial, with a column for each of `weight_keys`."""
    others = sorted(
        trials.keys() - {best, best_without_lm}, key=lambda settings: (trials[settings], str(settings))
    )
    labelled_trials = [
        ("best", best),
        ("best without LM", best_without_lm),
        *(("other", settings) for settings in others),
    ]
    return pd.DataFrame(
        {
            "trial": label,
            "search": settings.search,
            **{key: getattr(settings, key) for key in weight_keys},
            **trials[settings]._asdict(),
        }
        for label, settings in labelled_trials
    )
