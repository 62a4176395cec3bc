"""Locates a corpus whose splits are input manifests, which list their recordings."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from voxmake.config.base import compute_hash
from voxmake.config.data import CorpusSettings, MixedCorpus
from voxmake.config.recipe import Recipe
from voxmake.corpora.formats.detection import open_input_manifest
from voxmake.corpora.formats.options import DEFAULT_OPTIONS, ManifestOptions
from voxmake.corpora.formats.paths import is_glob
from voxmake.corpora.formats.selection import list_other_languages, list_skipped_splits
from voxmake.corpora.reader import TRAINING_SPLITS, Subset
from voxmake.corpora.readers import CUSTOM_READERS
from voxmake.pipeline.planning.audio_index import AudioIndex
from voxmake.pipeline.planning.corpus_source import CorpusSource, IndexedSource
from voxmake.pipeline.planning.external_data import ManifestAudio, ManifestText, create_external_source
from voxmake.pipeline.planning.failed_commands import (
    RECORD_DIRECTORY,
    count_recoveries,
    retry_failed_commands,
)
from voxmake.pipeline.planning.stage import Source, Store
from voxmake.utils.errors import UserError, format_unknown_name

# These entries of `corpus.columns` turn off the selection of rows, which every format has.
SELECTION_SWITCHES = (("lang", ""), ("split", ""))


class CustomSource(CorpusSource):
    decoding_version = 2

    def __init__(self, corpus: CorpusSettings, location: str | None, store: Store) -> None:
        super().__init__(corpus, location, store)
        self._splits = dict(corpus.splits)
        self.credit, how_to_get = CUSTOM_READERS[corpus.reader]
        self.test_sets = tuple(name for name in self._splits if name not in TRAINING_SPLITS)
        self.has_train_split = "train" in self._splits
        self._get_audio_index = cache(AudioIndex.from_manifest)
        self._may_have_columns = cache(_may_have_columns)
        self._create_audio_source = cache(_create_audio_source)
        self._create_text_source = cache(create_external_source)
        for name, _ in corpus.sheets:
            if name not in self._splits:
                raise UserError(f"corpus.sheets: {format_unknown_name('split', name, self._splits)}")
        # Planning continues without data, so a dry run works for a corpus that takes weeks to obtain.
        self._unavailable_reason = ""
        if how_to_get and not (location or corpus.synthesis):
            self._unavailable_reason = (
                f"The corpus {corpus.name} has no source. {how_to_get} Set sources.{corpus.name} to that."
            )
            print(f"Planning without data. {self._unavailable_reason}", file=sys.stderr)

    def list_subsets(self, language: str, split: str) -> list[Subset]:
        name = "train" if split == "valid" and split not in self._splits else split
        if name not in self._splits:
            raise UserError(f"The corpus {self.corpus.name} has no {name} split. Name it in corpus.splits.")
        return [Subset(language, name)]

    def locate_audio(self, subset: Subset, options: ManifestOptions | None) -> IndexedSource:
        if source := self._plan_pending_source(subset):
            return IndexedSource(source, [])
        data = ManifestAudio(location=str(self._resolve_path(subset)), options=options or DEFAULT_OPTIONS)
        return IndexedSource(self._create_audio_source(data), [])

    def locate_transcripts(self, subset: Subset, options: ManifestOptions | None) -> IndexedSource:
        if source := self._plan_pending_source(subset):
            return IndexedSource(source, [])
        data = ManifestText(location=str(self._resolve_path(subset)), options=options or DEFAULT_OPTIONS)
        return IndexedSource(self._create_text_source(data), [])

    def has_tags(self, subset: Subset, options: ManifestOptions | None) -> bool:
        if self._plan_pending_source(subset):
            return False
        return self._get_audio_index(self._resolve_path(subset), options or DEFAULT_OPTIONS).has_tags

    def count_utterances(self, recipe: Recipe, language: str, split: str) -> int:
        index = self._find_audio_index(recipe, language, split)
        return index.segment_count if index else 0

    def estimate_hours(self, recipe: Recipe, language: str, split: str) -> float:
        from voxmake.audio.duration import estimate_total_duration_s  # It imports NumPy.

        index = self._find_audio_index(recipe, language, split)
        if not index:
            return 0.0
        return estimate_total_duration_s(index.iter_shard_segments(0, 1), index.segment_count) / 3600

    def get_manifest_options(self, recipe: Recipe, subset: Subset) -> ManifestOptions:
        options = ManifestOptions.from_baselines(
            columns=self.corpus.columns,
            sheet=dict(self.corpus.sheets).get(subset.split),
            allow_commands=self.corpus.allow_commands,
            # A test set keeps the user's segmentation.
            window_s=recipe.max_joined_s if subset.split in TRAINING_SPLITS else 0.0,
        )
        if self._plan_pending_source(subset):
            return options
        self._check_columns_are_used()
        return self._add_selection(options, recipe, subset)

    def is_partitioned(self, subset: Subset) -> bool:
        return subset.split == "train" and "valid" not in self._splits

    def needs_leakage_check(self, split: str) -> bool:
        if split not in self._splits:
            return False
        # OWSM's dev set is a published test set.
        return not (self.corpus.reader == "owsm" and self._splits[split] == self._splits.get("valid"))

    def _find_audio_index(self, recipe: Recipe, language: str, split: str) -> AudioIndex | None:
        (subset,) = self.list_subsets(language, split)
        if self._plan_pending_source(subset):
            return None
        return self._get_audio_index(self._resolve_path(subset), self.get_manifest_options(recipe, subset))

    def _check_columns_are_used(self) -> None:
        keys = [
            f"corpus.columns.{entry[0]}" for entry in self.corpus.columns if entry not in SELECTION_SWITCHES
        ]
        paths = map(self._get_path, self._splits)
        if keys and not (self.corpus.unlabeled or any(map(self._may_have_columns, paths))):
            raise UserError(
                f"{keys[0]} has no effect, because no split of {self.corpus.name} is a table: Kaldi "
                "directories, Lhotse manifests and directories of text files have no columns. "
                f"Remove {' and '.join(keys)}, or set an inherited key to null."
            )

    def _add_selection(self, options: ManifestOptions, recipe: Recipe, subset: Subset) -> ManifestOptions:
        """Return `options` for only the rows of `subset`. They are unchanged if every row belongs to it."""
        path, sheets = self._resolve_path(subset), dict(self.corpus.sheets)
        groups = self._get_audio_index(path, options).list_row_groups()
        ignored_roles = {role for role, name in options.columns if not name}
        if "split" not in ignored_roles:
            sharing_splits = [
                split
                for split in self._splits
                if self._get_path(split) == path and sheets.get(split) == options.sheet
            ]
            skipped_splits = list_skipped_splits(path, groups, subset.split, sharing_splits)
            groups = [group for group in groups if group.split not in skipped_splits]
            options = options.model_copy(update={"skipped_splits": skipped_splits})
        languages = self.corpus.languages if isinstance(self.corpus, MixedCorpus) else recipe.languages
        # In a multitask recipe with one experiment, the column gives each utterance its language symbol.
        if "lang" in ignored_roles or (recipe.tasks and len(languages) == 1):
            return options
        skipped, unlisted = list_other_languages(path, groups, subset.language, languages)
        return options.model_copy(update={"skipped_languages": skipped, "unlisted_languages": unlisted})

    def _plan_pending_source(self, subset: Subset) -> Source | None:
        """Return the source of a split that cannot be read during planning, or None if it can."""
        name = self._splits[subset.split]
        if self._unavailable_reason:
            return Source(name, "", unavailable_reason=self._unavailable_reason)
        if synthesis := self._plan_synthesis():
            return Source(f"{synthesis.path}/{name}", compute_hash(synthesis.name, name), (synthesis.path,))
        return None

    def _get_path(self, split: str) -> Path:
        base_directory = Path(self.location or "").expanduser()
        return (base_directory / Path(self._splits[split]).expanduser()).absolute()

    def _resolve_path(self, subset: Subset) -> Path:
        path = self._get_path(subset.split)
        if not (path.is_file() or path.is_dir() or is_glob(path)):
            raise UserError(
                f"corpus.splits.{subset.split} is {path}, which does not exist. Correct the path."
            )
        return path


def _may_have_columns(path: Path) -> bool:
    """A split that cannot be opened is reported when a target needs it."""
    try:
        return not (path.exists() or is_glob(path)) or open_input_manifest(path).has_columns
    except UserError:
        return True


def _create_audio_source(data: ManifestAudio) -> Source:
    """The fingerprint also changes when a command that had failed succeeds."""
    if not (data.options.allow_commands and RECORD_DIRECTORY.exists()):
        return create_external_source(data)
    index = AudioIndex.from_manifest(Path(data.location), data.options)
    segments = list(index.iter_shard_segments(0, 1))
    if retry_failed_commands(segments):
        # The index lists only those files of a command that existed when it was built.
        index.segments_path.unlink(missing_ok=True)
    source = create_external_source(data)
    if recovery_count := count_recoveries(segments):
        return replace(source, fingerprint=compute_hash(source.fingerprint, recovery_count))
    return source
