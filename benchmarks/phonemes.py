"""Times phonemization against ESPnet's, on English from Python's reference manual.

Run it with the Python that tests/support/install-espnet installs, and with voxmake on its path.
"""

import os
import re
import statistics
import time
from pydoc_data.topics import topics

from espnet2.text.phoneme_tokenizer import PhonemeTokenizer
from voxmake.config.data import PhonemeSettings
from voxmake.text.phonemes import create_pronouncer, phonemize

ROUND_COUNT = 7


def main() -> None:
    manual = " ".join(" ".join(topics.values()).split())
    sentences = sorted(
        {sentence for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", manual) if len(sentence) < 300}
    )
    espnet_tokenizer, settings = (
        PhonemeTokenizer("espeak_ng_english_us_vits"),
        PhonemeSettings(espeak="en-us"),
    )
    for workers in sorted({1, os.cpu_count() or 1}):
        ratios = []
        for _ in range(ROUND_COUNT):
            create_pronouncer.cache_clear()  # so that no round benefits from the previous round's cache
            create_pronouncer(settings)
            started = time.perf_counter()
            expected = [
                "".join(espnet_tokenizer.text2tokens(sentence)).replace("<space>", " ")
                for sentence in sentences
            ]
            espnet_finished = time.perf_counter()
            actual = phonemize(sentences, settings, workers)
            voxmake_s = time.perf_counter() - espnet_finished
            ratios.append((espnet_finished - started) / voxmake_s)
        equal_count = sum(
            actual[sentence].phonemes.split() == espnet_phonemes.split()
            for sentence, espnet_phonemes in zip(sentences, expected, strict=True)
        )
        print(
            f"{workers} workers: {statistics.median(ratios):.2f} times ESPnet's speed ({min(ratios):.2f} to "
            f"{max(ratios):.2f}), {len(sentences) / voxmake_s:.0f} sentences a second, "
            f"{equal_count} of {len(sentences)} equal"
        )


if __name__ == "__main__":
    main()
