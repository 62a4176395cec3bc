"""Finds the parts of a line that describe the audio and are not spoken, such as `[noise]` and emoji."""

import regex

from voxmake.text.tags import TAG_PATTERN

SOUND_NAMES = r"(?:applause|breath|chuckl|cough|crosstalk|inaudible|laugh|music|noise|sigh|unintelligible)"
ANNOTATION_PATTERN = regex.compile(
    "|".join(
        [
            TAG_PATTERN.pattern,
            # A description of up to five words, or a footnote's number
            r"\[(?:[^\s\[\]]{1,40} ){1,4}[^\s\[\]]{1,40}\]|\[\d+\]",
            r"<(?:[^\s<>]{1,40} ){1,4}[^\s<>]{1,40}>|\{[^{}]{1,40}\}",
            # Parentheses and asterisks also enclose spoken words.
            rf"\({SOUND_NAMES}\w*\)|\*{SOUND_NAMES}\w*\*|\+\+\w+\+\+",
            r"[\p{Extended_Pictographic}\p{Regional_Indicator}♩-♯][\p{Emoji_Modifier}\u200d\ufe0f]*",
        ]
    ),
    regex.IGNORECASE,
)
UNKNOWN_SPEECH_PATTERN = regex.compile(
    r"\W*(?:unk|unknown|oov|spn|spoken_noise|foreign|inaudible|unintelligible|crosstalk)\W*", regex.IGNORECASE
)


def split_annotations(line: str) -> list[list[str]]:
    """Return the parts of each of `line`'s words. Those at odd indices are annotations, and any may be empty.

    `line` has single spaces. An annotation of several words is repeated for each of them.
    """
    words: list[list[str]] = [[""]]
    position = 0
    for match in [*ANNOTATION_PATTERN.finditer(line), None]:
        first_text, *other_texts = line[position : match.start() if match else None].split(" ")
        words[-1][-1] += first_text
        words += [[text] for text in other_texts]
        if match:
            words[-1] += [match[0], ""]
            words += [["", match[0], ""] for _ in range(match[0].count(" "))]
            position = match.end()
    return words if line else []


def is_unknown_speech(annotation: str) -> bool:
    """Whether `annotation` stands for words that were not transcribed, as `<unk>` does."""
    return bool(UNKNOWN_SPEECH_PATTERN.fullmatch(annotation))
