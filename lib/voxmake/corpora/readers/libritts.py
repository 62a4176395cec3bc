"""LibriTTS: English audiobooks, cut into sentences (Zen et al., arXiv:1904.02882)."""

from voxmake.corpora.reader import Place, Reader, Subset

HOURS = {"en": 585}
SUBSETS_BY_SPLIT = {
    "train": ("train-clean-100", "train-clean-360", "train-other-500"),
    "valid": ("dev-clean", "dev-other"),
}


class LibriTts(Reader):
    hours = HOURS
    test_sets = ("dev-clean", "dev-other", "test-clean", "test-other")
    is_one_archive = False
    has_tags = False  # Its books put spoken words in brackets.
    inspects_audio = False
    url = "https://www.openslr.org/resources/60/"
    credit = "LibriTTS, under CC BY 4.0. Cite Zen et al., 2019, arXiv:1904.02882."
    # The chapters' .trans.tsv files also list sentences that have no audio.
    text_suffix = ".normalized.txt"

    def subsets(self, language: str, split: str) -> list[Subset]:
        return [Subset(language, name) for name in SUBSETS_BY_SPLIT.get(split, (split,))]

    def audio(self, language: str, split: str) -> Place:
        return Place(f"{split}.tar.gz", split)

    def transcripts(self, language: str, split: str) -> Place:
        return self.audio(language, split)

    def speaker(self, utterance: str) -> str:
        # 84_121123_000007_000001: reader, chapter, paragraph, sentence
        return utterance.partition("_")[0]

    def passage(self, utterance: str) -> str:
        return utterance.rsplit("_", 2)[0]
