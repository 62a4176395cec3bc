"""Generates synthetic speech in three languages with translations, as OWSM's data directories."""

import io
import random
from collections import defaultdict
from pathlib import Path

import soundfile

from voxmake.config.data import SynthesisSettings
from voxmake.corpora.synthetic.sentences import (
    PARALLEL_VOICES,
    ParallelText,
    list_parallel_phrases,
    list_parallel_sentences,
)
from voxmake.corpora.synthetic.voices import (
    KNOWN_VOICES,
    UNKNOWN_VOICES,
    SyntheticUtterance,
    synthesize_utterances,
)
from voxmake.text.symbols import ASR, get_output_language
from voxmake.utils.errors import UserError

TASKS_BY_LANGUAGE = {"eng": (ASR, "st_spa"), "spa": (ASR,), "deu": (ASR, "st_eng")}


def write_data_directories(settings: SynthesisSettings, output_directory: Path, threads: int) -> None:
    """Sentences are unique across languages, so no test sentence is in training."""
    rng, sentences = random.Random(settings.seed), list_parallel_sentences()
    split_sizes = {
        "train_v3": settings.train,
        "dev_v3": settings.valid,
        "test_known": settings.test,
        "test": settings.test,
    }
    if sum(split_sizes.values()) > len(sentences):
        raise UserError(f"corpus.synthesis requests more than the {len(sentences)} available sentences.")
    rng.shuffle(sentences)
    languages = list(TASKS_BY_LANGUAGE)
    for split, size in split_sizes.items():
        examples = [(languages[index % len(languages)], sentences.pop()) for index in range(size)]
        if split == "train_v3":
            # If all sentences have one pattern, a small model learns the pattern and ignores the audio.
            phrases = list_parallel_phrases()
            examples[::2] = [(language, rng.choice(phrases)) for language, _ in examples[::2]]
        voices = UNKNOWN_VOICES if split == "test" else KNOWN_VOICES
        utterances = [
            SyntheticUtterance(
                index,
                split,
                texts[language],
                PARALLEL_VOICES[language],
                rng.choice(voices),
                rng.getrandbits(32),
            )
            for index, (language, texts) in enumerate(examples)
        ]
        flacs = synthesize_utterances(utterances, "flac", {"ar": 16000, "sample_fmt": "s16"}, threads)
        _write_split(output_directory, split, examples, flacs)


def _write_split(
    output_directory: Path, split: str, examples: list[tuple[str, ParallelText]], flacs: list[bytes]
) -> None:
    """`examples` has each utterance's spoken language and its text in every language."""
    directory = output_directory / split
    directory.mkdir()
    lines_by_file: dict[str, list[str]] = defaultdict(list)
    previous_targets: dict[tuple[str, str], str] = {}
    with (directory / "data_wav.ark").open("wb") as archive:
        for index, ((language, texts), flac) in enumerate(zip(examples, flacs, strict=True)):
            seconds = round(50 * soundfile.info(io.BytesIO(flac)).duration) / 50
            archive.write(f"{split}{index:05d} ".encode())
            ark_entry = f"{split}/data_wav.ark:{archive.tell()}"
            archive.write(b"AUDIO\x04" + len(flac).to_bytes(4, "little") + flac)
            for task in TASKS_BY_LANGUAGE[language]:
                utterance_id = f"{split}{index:05d}_000000000_{round(1000 * seconds):09d}_{language}_{task}"
                target = texts[get_output_language(language, task)]
                values = {
                    "wav.scp": ark_entry,
                    "utt2spk": utterance_id,
                    "text": f"<{language}><{task}><0.00> {target}<{seconds:.2f}>",
                    "text.ctc": texts[language],
                    "text.prev": previous_targets.get((language, task), "<na>"),
                }
                previous_targets[language, task] = target
                for file_name, value in values.items():
                    lines_by_file[file_name].append(f"{utterance_id} {value}\n")
    for file_name, lines in lines_by_file.items():
        (directory / file_name).write_text("".join(lines), encoding="utf-8")
