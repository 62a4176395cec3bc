"""Creates the sources that stages read: corpora, pretrained models, and files that settings name."""

import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

from voxmake.config.base import compute_hash
from voxmake.config.data import CorpusSettings, PhonemeSettings
from voxmake.corpora.readers import CUSTOM_READERS
from voxmake.models.importers.hub import is_hub_id
from voxmake.pipeline.planning.builtin_source import BuiltinSource
from voxmake.pipeline.planning.corpus_source import CorpusSource
from voxmake.pipeline.planning.custom_source import CustomSource
from voxmake.pipeline.planning.external_data import LocalModel, create_external_source, create_files_source
from voxmake.pipeline.planning.stage import Source, Store

INSTALLATION_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})


def create_corpus_source(corpus: CorpusSettings, location: str | None, store: Store) -> CorpusSource:
    """`location` is the corpus's entry under `sources`."""
    source_class = CustomSource if corpus.reader in CUSTOM_READERS else BuiltinSource
    return source_class(corpus, location, store)


def create_model_source(model: str) -> Source:
    """A model on the Hub is identified by its id, and a local one by its content."""
    if is_hub_id(model):
        return Source(model, compute_hash(model))
    return create_external_source(LocalModel(location=str(Path(model).expanduser().absolute())))


def create_phoneme_source(settings: PhonemeSettings) -> Source:
    module, _, function_name = (settings.function or "").rpartition(":")
    if module.endswith(".py"):
        return create_files_source("phonemes.function", [module], function_name)
    if module and (module_path := _find_editable_module(module)):
        return create_files_source("phonemes.function", [module_path], function_name)
    dictionaries = [settings.dictionary] if settings.dictionary else []
    return create_files_source("phonemes.dictionary", dictionaries, module, function_name)


def _find_editable_module(module: str) -> str | None:
    """Return the file that a job would import as `module`, unless it is installed. No code is run."""
    search_paths, origin = [str(Path.cwd()), *sys.path], None
    for name in module.split("."):
        if not (spec := PathFinder.find_spec(name, search_paths)):
            return None
        search_paths, origin = list(spec.submodule_search_locations or ()), spec.origin
    if not origin or INSTALLATION_DIRECTORY_NAMES.intersection(Path(origin).parts):
        return None
    return None if Path(origin).is_relative_to(sysconfig.get_path("stdlib")) else origin
