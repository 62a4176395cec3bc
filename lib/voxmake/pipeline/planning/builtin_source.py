"""Locates a corpus that has a `Reader`: at a URL, in local archives or in an unpacked directory."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from voxmake.config.base import compute_hash
from voxmake.config.data import CorpusSettings
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.members import iter_directory_members
from voxmake.corpora.reader import Place, Subset
from voxmake.corpora.readers import READERS
from voxmake.pipeline.planning.corpus_source import CorpusSource, IndexedSource
from voxmake.pipeline.planning.downloads import get_local_fingerprint, get_url_fingerprint
from voxmake.pipeline.planning.external_data import (
    ArchiveFile,
    UnpackedSplit,
    create_external_source,
    create_files_source,
)
from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.planning.stage import Source, Stage, Store
from voxmake.utils.errors import UserError

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz", ".zip")


class BuiltinSource(CorpusSource):
    def __init__(self, corpus: CorpusSettings, location: str | None, store: Store) -> None:
        self.reader = READERS[corpus.reader]
        is_as_published = corpus.name == corpus.reader and not corpus.synthesis
        super().__init__(corpus, location or (self.reader.url if is_as_published else None), store)
        self.test_sets = self.reader.test_sets
        self.credit = self.reader.credit
        self.has_train_split = True
        self.decoding_version = 2 if self.reader.inspects_audio else 1
        self._archives: dict[str, IndexedSource | None] = {}

    def list_subsets(self, language: str, split: str) -> list[Subset]:
        return self.reader.subsets(language, split)

    def locate_audio(self, subset: Subset, options: ManifestOptions | None) -> IndexedSource:
        archive = self._plan_archive(self.reader.audio(*subset).archive)
        return archive or self._locate_unpacked("audio", subset)

    def locate_transcripts(self, subset: Subset, options: ManifestOptions | None) -> IndexedSource:
        archive = self._plan_archive(self.reader.transcripts(*subset).archive)
        return archive or self._locate_unpacked("transcripts", subset)

    def locate_file(self, language: str, path: str, key: str) -> IndexedSource:
        subset = self.list_subsets(language, "train")[0]
        location = Place(self.reader.transcripts(*subset).archive, path)
        if archive := self._plan_archive(location.archive):
            return archive
        members = iter_directory_members(self._local_path, location, self.reader)
        names = [str(member.container) for member in members if member.name.endswith(path)]
        if len(names) != 1:
            raise UserError(
                f"{key} names {path}, and {self._local_path} has {len(names)} such files. Correct the path."
            )
        return IndexedSource(create_files_source(key, names), [])

    def has_tags(self, subset: Subset, options: ManifestOptions | None) -> bool:
        return self.reader.has_tags

    def get_published_hours(self, language: str) -> float:
        return self.reader.hours[language]

    @cached_property
    def _local_path(self) -> Path:
        name = self.corpus.name
        if not self.location:
            hint = f"Set sources.{name} to its URL, archives or directory, in config/config.yaml."
            raise UserError(
                " ".join(filter(None, [f"The corpus {name} has no source.", self.reader.how_to_get, hint]))
            )
        path = Path(self.location).expanduser().absolute()
        if not path.exists():
            raise UserError(
                f"sources.{name} is {path}, which does not exist. Set it to the corpus's location."
            )
        return path

    def _locate_unpacked(self, content: Literal["audio", "transcripts"], subset: Subset) -> IndexedSource:
        data = UnpackedSplit(
            location=str(self._local_path),
            content=content,
            reader=self.corpus.reader,
            language=subset.language,
            split=subset.split,
            cache_name=f"{self.corpus.name}-{subset.language}-{subset.split}-{content}",
        )
        return IndexedSource(create_external_source(data), [])

    def _plan_archive(self, archive: str) -> IndexedSource | None:
        """Return the source and the `index` stage of the published `archive`, or None if it is unpacked."""
        if archive not in self._archives:
            indexed_source = None
            if located := self._find_archive(archive):
                archive_name, source = located
                stage_name = f"{self.corpus.name}-{_flatten_archive_name(archive_name)}"
                index = self.store.add("index", stage_name, {"archive_name": archive_name}, {}, source)
                indexed_source = IndexedSource(source, [index])
            self._archives[archive] = indexed_source
        return self._archives[archive]

    def _find_archive(self, archive: str) -> tuple[str, Source] | None:
        """Return the name that prefixes the archive's members in its index, and its source."""
        # A single file that contains a corpus of several archives is indexed once, under a generic name.
        single_file_name = archive if self.reader.is_one_archive else f"{self.corpus.name}.tar"
        if synthesis := self._plan_synthesis():
            return archive, Source(f"{synthesis.path}/{archive}", synthesis.name, (synthesis.path,))
        url = urlsplit(self.location or "")
        if self.location and url.scheme in ("http", "https"):
            if url.path.lower().endswith(ARCHIVE_SUFFIXES):
                return single_file_name, self._plan_download(self.location, single_file_name)
            archive_url = url._replace(path=f"{url.path.rstrip('/')}/{archive}").geturl()
            return archive, self._plan_download(archive_url, archive)
        if self._local_path.is_file():
            archive_name, path = single_file_name, self._local_path
        else:
            archive_name, path = archive, self._local_path / archive
        if not path.is_file():
            return None
        cache_name = f"{self.corpus.name}-{_flatten_archive_name(archive_name)}"
        source = create_external_source(ArchiveFile(location=str(path), cache_name=cache_name))
        return archive_name, replace(source, fingerprint=get_local_fingerprint(source.fingerprint))

    def _plan_download(self, url: str, archive: str) -> Source:
        # A corpus's archives share one directory, which is then itself a valid value for `sources`.
        name = f"{self.corpus.name}-{compute_hash(url.removesuffix(archive))}/{archive}"
        path = f"{STORE}/download/{name}"
        self.store.stages[path] = Stage(name, path, {}, {"url": url})
        return Source(path, get_url_fingerprint(url), (path,))


def _flatten_archive_name(archive: str) -> str:
    return archive.replace("/", "-").partition(".tar")[0].removesuffix(".zip")
