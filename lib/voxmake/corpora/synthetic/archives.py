"""Generates small synthetic corpora, packed in the layouts of the published ones."""

import io
import random
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from voxmake.config.data import SynthesisSettings
from voxmake.corpora.readers import READERS, kathbath
from voxmake.corpora.synthetic.sentences import GRAMMARS
from voxmake.corpora.synthetic.voices import (
    KNOWN_VOICES,
    UNKNOWN_VOICES,
    SyntheticUtterance,
    synthesize_utterances,
)
from voxmake.utils.errors import UserError

# An archive's name, a member's name and its content. Contents with the same name are concatenated.
ArchiveEntry = tuple[str, str, bytes]


class CorpusLayout(NamedTuple):
    language: str
    suffix: str
    encoding: Mapping[str, str | int]  # FFmpeg's output options
    iter_entries: Callable[[SyntheticUtterance, bytes], Iterator[ArchiveEntry]]


def _iter_kathbath_entries(utterance: SyntheticUtterance, audio: bytes) -> Iterator[ArchiveEntry]:
    root = f"kb_data_{kathbath.SPLITS[utterance.split][0]}_m4a"
    name = f"{utterance.number}-{utterance.speaker}-{utterance.voice[0]}.m4a"
    archive, directory, _ = READERS["kathbath"].audio("urdu", utterance.split)
    yield archive, f"{root}/{directory}/audio/{name}", audio
    archive, file, _ = READERS["kathbath"].transcripts("urdu", utterance.split)
    yield archive, f"{root}/{file}", f"{name}\t{utterance.text}\n".encode()


def _iter_libritts_entries(utterance: SyntheticUtterance, audio: bytes) -> Iterator[ArchiveEntry]:
    archive, directory, _ = READERS["libritts"].audio("en", utterance.split)
    stem = f"LibriTTS/{directory}/{utterance.speaker}/1/{utterance.speaker}_1_{utterance.number}_000001"
    yield archive, f"{stem}.wav", audio
    yield archive, f"{stem}.normalized.txt", utterance.text.encode()
    yield archive, f"{stem}.original.txt", utterance.text.encode()


def _iter_microsoft_entries(utterance: SyntheticUtterance, audio: bytes) -> Iterator[ArchiveEntry]:
    archive, directory, _ = READERS["microsoft"].audio("te", utterance.split)
    root = archive.removesuffix(".zip")
    yield archive, f"{root}/{directory}/{utterance.number:09d}.wav", audio
    _, file, _ = READERS["microsoft"].transcripts("te", utterance.split)
    yield archive, f"{root}/{file}", f"{utterance.number:09d}\t{utterance.text}\n".encode()


LAYOUTS = {
    "kathbath": CorpusLayout(
        "urdu", "m4a", {"acodec": "aac", "aac_coder": "fast", "b:a": "64k"}, _iter_kathbath_entries
    ),
    "libritts": CorpusLayout("en", "wav", {"ar": 24000}, _iter_libritts_entries),
    "microsoft": CorpusLayout("te", "wav", {"ar": 16000}, _iter_microsoft_entries),
}


def write_archives(reader: str, settings: SynthesisSettings, output_directory: Path, threads: int) -> None:
    if reader not in LAYOUTS:
        raise UserError(
            f"corpus.synthesis supports the readers {', '.join(LAYOUTS)} and owsm, and not {reader}."
        )
    layout, utterances = LAYOUTS[reader], sample_utterances(reader, settings)
    audio = synthesize_utterances(utterances, layout.suffix, layout.encoding, threads)
    pack_corpus(layout, zip(utterances, audio, strict=True), output_directory)


def pack_corpus(
    layout: CorpusLayout, recordings: Iterable[tuple[SyntheticUtterance, bytes]], output_directory: Path
) -> None:
    """Write the archives of `layout`, from pairs of an utterance and its encoded audio."""
    archives: dict[str, dict[str, bytes]] = defaultdict(lambda: defaultdict(bytes))
    for utterance, audio in recordings:
        for archive, name, content in layout.iter_entries(utterance, audio):
            archives[archive][name] += content
    for archive, files in archives.items():
        (output_directory / archive).parent.mkdir(exist_ok=True)
        _write_archive(files, output_directory / archive)


def sample_utterances(reader_name: str, settings: SynthesisSettings) -> list[SyntheticUtterance]:
    """Sample each utterance's text and voice. Sentences are unique, so no test sentence is in training."""
    rng = random.Random(settings.seed)
    reader, language = READERS[reader_name], LAYOUTS[reader_name].language
    split_sizes = {"train": settings.train, "valid": settings.valid} | dict.fromkeys(
        reader.test_sets, settings.test
    )
    subset_sizes: dict[str, int] = {}
    for split, size in split_sizes.items():
        subsets = reader.subsets(language, split)
        for subset in subsets:
            subset_sizes.setdefault(subset.split, max(1, size // len(subsets)))
    splits = [split for split, size in subset_sizes.items() for _ in range(size)]
    grammar = GRAMMARS[language]
    sentences = rng.sample(grammar.list_sentences(), len(splits))
    utterances = []
    for number, (split, text) in enumerate(zip(splits, sentences, strict=True), start=100000):
        voice = rng.choice(UNKNOWN_VOICES if "test" in split and "known" not in split else KNOWN_VOICES)
        utterances.append(SyntheticUtterance(number, split, text, grammar.voice, voice, rng.getrandbits(32)))
    return utterances


def _write_archive(files: Mapping[str, bytes], path: Path) -> None:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as zip_file:
            for name, content in files.items():
                zip_file.writestr(zipfile.ZipInfo(name), content)
        return
    with (
        tarfile.open(path, "w:gz", compresslevel=1)
        if path.suffix == ".gz"
        else tarfile.open(path, "w") as tar_file
    ):
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar_file.addfile(member, io.BytesIO(content))
