"""Iban: radio news from Sarawak (Juan et al., Interspeech 2015)."""

from voxmake.corpora.reader import Place, Reader

ARCHIVE = "iban.tar.gz"
HOURS = {"iba": 8.5}
# All splits share one audio directory.
SPEAKERS_BY_SPLIT = {
    "test": frozenset({"ibf_001", "ibf_011", "ibf_012", "ibf_013", "ibm_005", "ibm_008"}),
    # The training speakers that ESPnet's recipe also holds out.
    "valid": frozenset({"ibf_010", "ibm_010"}),
}


class Iban(Reader):
    hours = HOURS
    test_sets = ("test",)
    is_one_archive = True
    has_tags = False
    inspects_audio = False
    url = f"https://www.openslr.org/resources/24/{ARCHIVE}"
    credit = (
        "the Iban corpus of Sarah Samson Juan and Laurent Besacier, under CC BY-SA 2.0 FR. "
        "Cite Juan et al., Interspeech 2015."
    )

    def audio(self, language: str, split: str) -> Place:
        return Place(ARCHIVE, "data/wav")

    def transcripts(self, language: str, split: str) -> Place:
        """OpenSLR's archive has the first path, and the authors' GitHub repository has the second."""
        if split == "test":
            return Place(ARCHIVE, "data/dev/text", ("data/test/test_text",))
        return Place(ARCHIVE, "data/train/text", ("data/train/train_text",))

    def speaker(self, utterance: str) -> str:
        # ibf_002_001: sex, speaker number, utterance number
        return utterance.rpartition("_")[0]

    def holds_utterance(self, utterance: str, split: str) -> bool:
        speaker = self.speaker(utterance)
        if split == "train":
            return not any(speaker in speakers for speakers in SPEAKERS_BY_SPLIT.values())
        return speaker in SPEAKERS_BY_SPLIT[split]
