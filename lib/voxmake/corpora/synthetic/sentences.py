"""The sentences of the synthetic corpora."""

import itertools
from typing import NamedTuple

# One sentence or phrase, by language code.
ParallelText = dict[str, str]


class Grammar(NamedTuple):
    voice: str  # eSpeak NG's name for the language
    slots: tuple[tuple[str, ...], ...]  # a sentence has one word, possibly empty, from each slot

    def list_sentences(self) -> list[str]:
        return sorted({" ".join(filter(None, words)) for words in itertools.product(*self.slots)})


GRAMMARS = {
    "urdu": Grammar(
        "ur",
        (
            ("احمد", "استاد", "ڈاکٹر", "کسان", "لڑکا", "مہمان", "دکاندار", "مسافر"),
            ("", "", "اب", "روز", "صبح", "اکثر", "ہمیشہ"),
            ("ایک", "دو", "تین", "چار", "پانچ", "سات"),
            ("آم", "سیب", "قلم", "پھول", "اخبار", "برتن", "کمبل", "انار"),
            ("خریدتا", "بیچتا", "لاتا", "دیکھتا", "مانگتا", "رکھتا"),
            ("ہے", "تھا"),
        ),
    ),
    "en": Grammar(
        "en-us",
        (
            ("", "Yes,", "Well,", "Today,", "Sometimes,"),
            ("Anna", "Peter", "Martha", "Oliver", "Susan", "Henry", "Laura", "William"),
            ("buys", "sells", "brings", "finds", "wants", "keeps"),
            ("two", "three", "four", "five", "seven", "twelve"),
            ("apples.", "pens.", "flowers.", "papers.", "plates.", "blankets.", "lemons?", "candles?"),
        ),
    ),
    "te": Grammar(
        "te",
        (
            ("రాముడు", "గురువు", "వైద్యుడు", "రైతు", "బాలుడు", "అతిథి", "వ్యాపారి", "మిత్రుడు"),
            ("", "నిన్న", "ఈరోజు", "ఉదయం", "మళ్ళీ", "అప్పుడు"),
            ("రెండు", "మూడు", "నాలుగు", "ఐదు", "ఆరు", "పది"),
            ("పండ్లు", "పూలు", "పుస్తకాలు", "కలాలు", "గిన్నెలు", "దుప్పట్లు", "బొమ్మలు", "చేపలు"),
            ("కొన్నాడు", "అమ్మాడు", "తెచ్చాడు", "చూశాడు", "అడిగాడు", "దాచాడు"),
        ),
    ),
}

PARALLEL_VOICES = {"eng": "en-us", "spa": "es", "deu": "de"}
# The order of the slots in each language. Spanish puts the adjective after the noun.
PARALLEL_ORDER = {"eng": (0, 1, 2, 3, 4), "spa": (0, 1, 2, 4, 3), "deu": (0, 1, 2, 3, 4)}
# Each row is one phrase in English, Spanish and German.
PARALLEL_SLOTS = (
    (
        ("the teacher", "el maestro", "der Lehrer"),
        ("the doctor", "el médico", "der Arzt"),
        ("the farmer", "el granjero", "der Bauer"),
        ("my sister", "mi hermana", "meine Schwester"),
        ("my brother", "mi hermano", "mein Bruder"),
        ("our neighbour", "nuestro vecino", "unser Nachbar"),
    ),
    (
        ("buys", "compra", "kauft"),
        ("sells", "vende", "verkauft"),
        ("brings", "trae", "bringt"),
        ("finds", "encuentra", "findet"),
        ("needs", "necesita", "braucht"),
    ),
    (
        ("two", "dos", "zwei"),
        ("four", "cuatro", "vier"),
        ("five", "cinco", "fünf"),
        ("seven", "siete", "sieben"),
        ("twelve", "doce", "zwölf"),
    ),
    (
        ("", "", ""),
        ("red", "rojas", "rote"),
        ("green", "verdes", "grüne"),
        ("black", "negras", "schwarze"),
    ),
    (
        ("apples", "manzanas", "Äpfel"),
        ("flowers", "flores", "Blumen"),
        ("blankets", "mantas", "Decken"),
        ("candles", "velas", "Kerzen"),
        ("cups", "tazas", "Tassen"),
        ("chairs", "sillas", "Stühle"),
    ),
)


def list_parallel_sentences() -> list[ParallelText]:
    return [
        {
            language: " ".join(filter(None, (phrases[slot][column] for slot in order)))
            for column, (language, order) in enumerate(PARALLEL_ORDER.items())
        }
        for phrases in itertools.product(*PARALLEL_SLOTS)
    ]


def list_parallel_phrases() -> list[ParallelText]:
    return [dict(zip(PARALLEL_ORDER, row, strict=True)) for slot in PARALLEL_SLOTS for row in slot if row[0]]
