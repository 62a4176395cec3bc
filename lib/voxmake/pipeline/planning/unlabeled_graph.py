"""The stages from `corpus.unlabeled` to the segments that may be labelled. They need no model."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.readers import CUSTOM_READERS
from voxmake.corpora.unlabeled import SETTING_KEY
from voxmake.pipeline.planning.external_data import UnlabeledAudio, create_external_source
from voxmake.pipeline.planning.stage import Stage, StageInputs

if TYPE_CHECKING:
    from voxmake.pipeline.planning.data_graph import DataGraph


class UnlabeledGraph:
    """Each list has one stage for each of `corpus.unlabeled_parts`."""

    def __init__(self, data: "DataGraph") -> None:
        self._data = data
        corpus = data.recipe.corpus
        # The source of a built-in corpus can be an archive or a URL.
        location = data.source.location if corpus.reader in CUSTOM_READERS else None
        base_directory = Path(location or "").expanduser()
        self.paths = tuple(
            str((base_directory / Path(name).expanduser()).absolute()) for name in corpus.unlabeled
        )
        self.manifest_options = ManifestOptions.from_baselines(
            columns=corpus.columns, allow_commands=corpus.allow_commands, needs_text=False
        )

    @cached_property
    def shards(self) -> list[Stage]:
        data, recipe = self._data, self._data.recipe
        audio = UnlabeledAudio(location=SETTING_KEY, paths=self.paths, options=self.manifest_options)
        source = replace(create_external_source(audio), location="", files=self.paths)
        arguments = {
            "paths": self.paths,
            "manifest_options": self.manifest_options,
            "shard_count": recipe.corpus.unlabeled_parts,
            "sample_rate": data.sample_rate,
            "max_segment_s": min(recipe.decode.whole_s, recipe.durations.max_s - 0.001),
            "uses_vad": recipe.decode.vad,
        }
        return [
            data.store.add(
                "segment",
                name,
                arguments | {"shard_index": index},
                {},
                source,
                1 / recipe.corpus.unlabeled_parts,
            )
            for index, name in enumerate(self.list_part_names("unlabeled"))
        ]

    @cached_property
    def manifests(self) -> list[Stage]:
        data = self._data
        test_stages = [
            (name, stage)
            for name in data.test_sets
            if name != "valid"
            for stage in self._plan_fingerprints(name)
        ]
        arguments = {
            "test_sets": [name for name, _ in test_stages],
            "durations": data.recipe.durations,
            "sample_rate": data.sample_rate,
        }
        inputs: StageInputs = {
            "train_manifest": data.plan_split("train").manifest,
            "valid_manifest": data.plan_split("valid").manifest,
            "train_fingerprints": self._plan_fingerprints("train"),
            "valid_fingerprints": self._plan_fingerprints("valid"),
            "test_fingerprints": [stage for _, stage in test_stages],
        }
        return [
            data.store.add("screen", name, arguments, {"segments": shard, **inputs})
            for name, shard in zip(self.list_part_names("unlabeled"), self.shards, strict=True)
        ]

    def list_part_names(self, infix: str) -> list[str]:
        part_count = self._data.recipe.corpus.unlabeled_parts
        return [
            f"{self._data.experiment_name}-{infix}-{index + 1}of{part_count}" for index in range(part_count)
        ]

    def _plan_fingerprints(self, split: str) -> list[Stage]:
        """Each is named after its shard, so that the splits and recipes that share a shard share it."""
        data = self._data
        return [
            data.store.add(
                "acoustic_fingerprint",
                shard.name.rpartition("-")[0],
                {"sample_rate": data.sample_rate},
                {"shards": shard},
            )
            for shard in data.plan_split(split).shards
        ]
