"""`voxmake score` and `compare`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from voxmake.cli.commands.arguments import TextFile
from voxmake.utils.errors import UserError

ByUtterance = Annotated[
    bool,
    Option(
        "--by-utterance", help="Resample utterances and not speakers. Results then hold for no new speaker."
    ),
]


def run_score(
    reference: TextFile,
    hypothesis: TextFile,
    second_hypothesis: Annotated[
        Path | None, Argument(exists=True, dir_okay=False, help="A second system's hypotheses, to compare.")
    ] = None,
    unit: Annotated[
        Literal["word", "char"] | None,
        Option(
            help="Count errors in words or characters. Default: words, or characters in an unspaced script."
        ),
    ] = None,
    language: Annotated[
        str,
        Option("--lang", metavar="CODE", help="The language, such as tr or zh, for its case rules and unit."),
    ] = "",
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore letter case.")] = False,
    strip_punctuation: Annotated[
        bool, Option("--strip-punctuation", help="Remove punctuation, except apostrophes, before scoring.")
    ] = False,
    speakers_path: Annotated[
        Path | None,
        Option(
            "--utt2spk",
            exists=True,
            dir_okay=False,
            help="Each id's speaker. Default: utt2spk beside the reference, or else a part of the ids.",
        ),
    ] = None,
    by_utterance: ByUtterance = False,
) -> None:
    """Print the error rates of a hypothesis file, or compare two by a paired test.

    Example: voxmake score ref.txt baseline.txt mine.txt
    """
    from voxmake.config.data import TextSettings
    from voxmake.evaluation.scoring.compare import ScoringOptions, score_files
    from voxmake.text.languages import NON_SPECIFIC_CODES, get_base_language

    if language not in ("", *NON_SPECIFIC_CODES) and not get_base_language(language):
        raise UserError(
            f"--lang is {language}, which is not a language code. Give one such as tr, zh or khm."
        )
    if speakers_path and by_utterance:
        raise UserError("--by-utterance ignores the speakers in --utt2spk. Remove one of the two.")
    settings = TextSettings(lowercase=lowercase, strip_punctuation=strip_punctuation)
    hypothesis_paths = [hypothesis, second_hypothesis] if second_hypothesis else [hypothesis]
    options = ScoringOptions(settings, language, unit, speakers_path, by_utterance)
    print(score_files(reference, hypothesis_paths, options), end="")


def run_compare(
    experiments: Annotated[
        list[Path], Argument(help="Directories such as results/an4/en. The first is the baseline.")
    ],
    test_sets: Annotated[
        list[str] | None,
        Option("--testset", help="A test set to compare on. Default: all that every experiment has scored."),
    ] = None,
    unit: Annotated[
        Literal["word", "char"], Option(help="Count errors in words (WER) or characters (CER).")
    ] = "word",
    by_utterance: ByUtterance = False,
    output_format: Annotated[
        Literal["text", "markdown", "latex"], Option("--format", help="The format of the tables.")
    ] = "text",
) -> None:
    """Print experiments side by side, with a paired test and the settings that differ.

    Example: voxmake compare results/an4-base/en results/an4/en --format latex
    """
    from voxmake.evaluation.results.comparison import compare_results
    from voxmake.evaluation.results.result import PublishedResult
    from voxmake.evaluation.results.table_format import format_comparison

    if len(experiments) < 2:
        raise UserError("Specify at least two experiments.")
    results = [PublishedResult.from_directory(path) for path in experiments]
    print(format_comparison(compare_results(results, test_sets or [], unit, by_utterance), output_format))
