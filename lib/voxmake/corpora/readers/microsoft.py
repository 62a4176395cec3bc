"""The Microsoft Speech Corpus of Telugu, Tamil and Gujarati (Srivastava et al., SLTU 2018)."""

import hashlib

from voxmake.corpora.reader import Place, Reader, Subset, parse_audio_id

ARCHIVE = "microsoftspeechcorpusindianlanguages.zip"
LANGUAGES = ("te", "ta", "gu")
HOURS = {**dict.fromkeys(LANGUAGES, 45), "multi": 135}
# One training utterance in this many is held out, which makes 2 hours of 40.
DEV_MODULUS = 20
DEV_HASH_KEY = b"voxmake dev 0"


class Microsoft(Reader):
    hours = HOURS
    test_sets = ("dev", "test")
    is_one_archive = True
    has_tags = False
    inspects_audio = False
    credit = (
        "the Microsoft Speech Corpus (Indian languages), for research only and not for commercial use. "
        "Data provided by Microsoft and SpeechOcean.com. Cite Srivastava et al., 'Interspeech 2018 Low "
        "Resource Automatic Speech Recognition Challenge for Indian Languages', SLTU 2018."
    )
    how_to_get = (
        f"Accept its terms and download {ARCHIVE} at "
        "https://www.microsoft.com/en-us/download/details.aspx?id=105292."
    )

    def subsets(self, language: str, split: str) -> list[Subset]:
        name = "dev" if split == "valid" else split
        return [Subset(code, name) for code in (LANGUAGES if language == "multi" else [language])]

    def audio(self, language: str, split: str) -> Place:
        return Place(ARCHIVE, f"{_get_directory(language, split)}/Audios")

    def transcripts(self, language: str, split: str) -> Place:
        return Place(ARCHIVE, f"{_get_directory(language, split)}/transcription.txt")

    def parse(self, line: str) -> tuple[str, str] | None:
        # 000440203<TAB>text
        name, *text = line.split(maxsplit=1)
        utterance = parse_audio_id(name) or name
        return (utterance, "".join(text)) if any(map(str.isdigit, utterance)) else None

    def holds_utterance(self, utterance: str, split: str) -> bool:
        """The split depends only on the id's hash, and not on the other utterances or their order."""
        id_hash = hashlib.blake2b(utterance.encode(), digest_size=8, key=DEV_HASH_KEY).digest()
        return split == "test" or (int.from_bytes(id_hash) % DEV_MODULUS == 0) == (split == "dev")


def _get_directory(language: str, split: str) -> str:
    return f"{language}-in-{'Test' if split == 'test' else 'Train'}"
