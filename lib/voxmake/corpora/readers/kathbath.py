"""Kathbath: read speech in 12 Indian languages (Javed et al., arXiv:2208.11761)."""

import re

from voxmake.corpora.reader import Place, Reader, parse_audio_id

# As published, except that Kannada's published 65.8 is 100 less than the corpus's total implies.
HOURS = {
    "bengali": 116,
    "gujarati": 129,
    "hindi": 150,
    "kannada": 166,
    "malayalam": 147,
    "marathi": 185,
    "odia": 112,
    "punjabi": 137,
    "sanskrit": 116,
    "tamil": 185,
    "telugu": 155,
    "urdu": 87,
}
# The ISO 639-3 codes that are not the first three letters.
CODES = {"odia": "ori", "punjabi": "pan"}
# For each split: its recording condition, its directory and its audio archive.
SPLITS = {
    "train": ("clean", "train", "train_audio.tar"),
    "valid": ("clean", "valid", "valid_audio.tar"),
    "test": ("clean", "test", "testunk_audio.tar"),
    "test_known": ("clean", "test_known", "testkn_audio.tar"),
    "test_known_noisy": ("noisy", "test_known", "testkn_audio.tar"),
    "test_noisy": ("noisy", "test", "testunk_audio.tar"),
}
NOISY_PATH_PATTERN = re.compile(r"(^|/)(noisy|kb_data_noisy_\w+)/")
# 844424931537866-594-f
ID_PATTERN = re.compile(r"[^-]+-(?P<speaker>[^-]+)-[mf]")


class Kathbath(Reader):
    hours = HOURS
    test_sets = ("test", "test_known", "test_known_noisy", "test_noisy")
    is_one_archive = False
    has_tags = False
    inspects_audio = False
    url = "https://objectstore.e2enetworks.net/indic-superb/kathbath/"
    credit = "Kathbath, from AI4Bharat, under CC0. Cite Javed et al., 2022, arXiv:2208.11761."
    top_folders = ("kb_data_noisy_m4a",)

    def audio(self, language: str, split: str) -> Place:
        condition, directory, archive = SPLITS[split]
        return Place(f"{condition}/{archive}", f"{language}/{directory}")

    def transcripts(self, language: str, split: str) -> Place:
        condition, directory, _ = SPLITS[split]
        return Place(f"{condition}/transcripts_n2w.tar", f"{language}/{directory}/transcription_n2w.txt")

    def parse(self, line: str) -> tuple[str, str] | None:
        # 844424931537866-594-f.m4a<TAB>text, though some copies have a space instead of the tab
        name, *text = line.split(maxsplit=1)
        utterance = name if ID_PATTERN.fullmatch(name) else parse_audio_id(name)
        return (utterance, "".join(text)) if utterance else None

    def speaker(self, utterance: str) -> str:
        match = ID_PATTERN.fullmatch(utterance)
        return match["speaker"] if match else ""

    def code(self, language: str) -> str:
        return CODES.get(language, language[:3])

    def holds_file(self, name: str, split: str) -> bool:
        # The clean and noisy archives have the same directories.
        return bool(NOISY_PATH_PATTERN.search(name)) == (SPLITS[split][0] == "noisy")
