"""A manifest's references and their hypotheses, as the score and tune stages compare them."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import pandas as pd

from voxmake.config.data import TextSettings
from voxmake.data.manifest import list_text_languages
from voxmake.evaluation.scoring.errors import EditAlignment, align_all
from voxmake.evaluation.scoring.units import find_unspaced_ids, remove_spaces
from voxmake.evaluation.scoring.words import align_words
from voxmake.text.clean import clean_text
from voxmake.text.folding import fold_text
from voxmake.text.symbols import ASR


class ScoredTexts(NamedTuple):
    """All mappings are keyed by utterance id."""

    references: dict[str, str]  # folded, and only those of the recognition task
    languages: dict[str, str]
    unspaced_ids: set[str]
    settings: TextSettings

    @classmethod
    def from_manifest(cls, manifest: pd.DataFrame, settings: TextSettings, language: str) -> Self:
        """`language` applies to the rows that have none."""
        languages = dict(zip(manifest["id"].tolist(), list_text_languages(manifest, language), strict=True))
        rows = manifest[manifest["task"] == ASR] if "task" in manifest else manifest
        texts = zip(rows["id"].tolist(), rows["text"].tolist(), strict=True)
        references = {key: fold_text(text, settings) for key, text in texts}
        return cls(references, languages, find_unspaced_ids(references, languages), settings)

    def clean_hypotheses(self, hypotheses: Mapping[str, str]) -> dict[str, str]:
        """Clean the model's output as the manifest's text was cleaned."""
        return {key: clean_text(text, self.settings, self.languages[key]) for key, text in hypotheses.items()}

    def fold_hypotheses(self, cleaned_hypotheses: Mapping[str, str]) -> dict[str, str]:
        return {key: fold_text(text, self.settings) for key, text in cleaned_hypotheses.items()}

    def align_hypotheses(
        self, folded_hypotheses: Mapping[str, str]
    ) -> tuple[dict[str, EditAlignment], dict[str, EditAlignment]]:
        """Return the alignments of words and of characters. For an unspaced text, both are of characters."""
        unspaced_references = {key: self.references[key] for key in self.unspaced_ids}
        unspaced_alignments = align_all(unspaced_references, folded_hypotheses, remove_spaces)
        return (
            align_words(self.references, folded_hypotheses) | unspaced_alignments,
            align_all(self.references, folded_hypotheses, str) | unspaced_alignments,
        )
