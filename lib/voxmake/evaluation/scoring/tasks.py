"""Scores for a multilingual, multitask test set, whose manifest has `lang`, `task` and `text` columns."""

from collections.abc import Container, Mapping

import pandas as pd

from voxmake.evaluation.scoring.clusters import Clusters
from voxmake.evaluation.scoring.errors import EditAlignment
from voxmake.evaluation.scoring.rates import COLUMNS, compute_rates, count_errors
from voxmake.text.scripts import CHINESE_LANGUAGES, UNSPACED_LANGUAGES
from voxmake.text.symbols import ASR, TRANSLATE, get_language_code
from voxmake.utils.errors import UserError

BLEU_TOKENIZERS = (
    dict.fromkeys(UNSPACED_LANGUAGES, "char")
    | dict.fromkeys(CHINESE_LANGUAGES, "zh")
    | {"jpn": "ja-mecab", "kor": "ko-mecab"}
)
BLEU_COLUMNS = [
    "testset",
    "source",
    "target",
    "sentences",
    "bleu",
    "chrf",
    "bleu_signature",
    "chrf_signature",
]
DEFAULT_BLEU_TOKENIZER = "13a"
NO_PREDICTION = "none"


def score_by_language(
    test_set: str,
    manifest: pd.DataFrame,
    alignments: Mapping[str, EditAlignment],
    unspaced_ids: Container[str],
) -> pd.DataFrame:
    """Return each language's recognition error rates, from the alignments by utterance id."""
    rows = []
    for language, utterances in manifest[manifest["task"] == ASR].groupby("lang"):
        utterance_ids = utterances["id"].tolist()
        counts = count_errors([alignments[utterance_id] for utterance_id in utterance_ids])
        if counts.units.any():
            metric = "cer" if all(key in unspaced_ids for key in utterance_ids) else "wer"
            clusters = Clusters.from_speakers(utterance_ids, utterances["speaker"].tolist())
            rows.append((test_set, language, metric, *compute_rates(test_set, counts, clusters)[1:]))
    return pd.DataFrame(rows, columns=[COLUMNS[0], "language", "metric", *COLUMNS[1:]])


def score_translations(test_set: str, manifest: pd.DataFrame, hypotheses: Mapping[str, str]) -> pd.DataFrame:
    """Return sacreBLEU's corpus BLEU and chrF for each translation direction."""
    from sacrebleu import BLEU, CHRF

    rows = []
    for (source, task), utterances in manifest[manifest["task"] != ASR].groupby(["lang", "task"]):
        target = task.removeprefix(TRANSLATE)
        tokenizer_name = BLEU_TOKENIZERS.get(get_language_code(target), DEFAULT_BLEU_TOKENIZER)
        try:
            metrics = BLEU(tokenize=tokenizer_name, force=True), CHRF()
        except RuntimeError:
            raise UserError(f"BLEU in {target} needs MeCab: pip install 'sacrebleu[ja,ko]'") from None
        translations = [hypotheses.get(utterance_id, "") for utterance_id in utterances["id"]]
        references = [utterances["text"].tolist()]
        scores = [metric.corpus_score(translations, references).score for metric in metrics]
        signatures = [str(metric.get_signature()) for metric in metrics]
        rows.append((test_set, source, target, len(utterances), *scores, *signatures))
    return pd.DataFrame(rows, columns=BLEU_COLUMNS)


def score_language_identification(
    test_set: str, manifest: pd.DataFrame, predicted_languages: Mapping[str, str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a one-row accuracy table and the confusion counts. Audio shared by several tasks counts once."""
    audio_keys = manifest["digest"].where(manifest["digest"] != "", manifest["where"])
    utterances = manifest[~manifest.assign(audio=audio_keys).duplicated(["audio", "lang"])]
    predictions = [predicted_languages.get(utterance_id, NO_PREDICTION) for utterance_id in utterances["id"]]
    pairs = pd.DataFrame({"language": utterances["lang"], "taken_for": predictions})
    counts = pairs.value_counts().rename("utterances").reset_index().sort_values(["language", "taken_for"])
    confusions = counts[counts["language"] != counts["taken_for"]].sort_values(
        "utterances", ascending=False, kind="stable"
    )
    top_confusions = [
        f"{language}>{prediction}:{count}"
        for language, prediction, count in confusions.head().itertuples(index=False)
    ]
    summary = {
        "testset": test_set,
        "utterances": len(pairs),
        "accuracy": 100 * (1 - confusions["utterances"].sum() / len(pairs)),
        "top_confusions": " ".join(top_confusions),
    }
    counts.insert(0, "testset", test_set)
    return pd.DataFrame([summary]), counts
