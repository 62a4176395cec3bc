"""AN4: Carnegie Mellon's census database of spelt names, numbers and commands."""

import re

from voxmake.corpora.reader import Place, Reader

ARCHIVE = "an4.tar.gz"
HOURS = {"en": 0.8}
# The first 100 training utterances in speaker order, which Kaldi and ESPnet also validate on.
VALID_SPEAKERS = frozenset({"fash", "fbbh", "fclc", "fejs", "ffmm", "fjam", "fjdn", "fjmd"})
# <s> YES </s> (an251-fash-b), where only training lines have the sentence marks
LINE_PATTERN = re.compile(r"(?:<s>)?(?P<text>.*?)(?:</s>\s*)?\((?P<id>[^()\s]+)\)")


class An4(Reader):
    hours = HOURS
    test_sets = ("test",)
    is_one_archive = True
    has_tags = False
    inspects_audio = False
    url = "https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.tar.gz"
    credit = "AN4, from Carnegie Mellon University, under its BSD-style licence."

    def audio(self, language: str, split: str) -> Place:
        return Place(ARCHIVE, "wav/an4test_clstk" if split == "test" else "wav/an4_clstk")

    def transcripts(self, language: str, split: str) -> Place:
        return Place(ARCHIVE, f"etc/an4_{'test' if split == 'test' else 'train'}.transcription")

    def parse(self, line: str) -> tuple[str, str] | None:
        match = LINE_PATTERN.fullmatch(line)
        return (match["id"], match["text"]) if match else None

    def speaker(self, utterance: str) -> str:
        return "".join(utterance.split("-")[1:2])

    def holds_utterance(self, utterance: str, split: str) -> bool:
        return split == "test" or (self.speaker(utterance) in VALID_SPEAKERS) == (split == "valid")
