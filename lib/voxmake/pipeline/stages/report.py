from pathlib import Path

from voxmake.evaluation.report.pages import render_experiment_page, render_recipe_page
from voxmake.evaluation.results.result import PublishedResult
from voxmake.utils.files import write_text


def run(page: Path, languages: list[Path]) -> None:
    """Write an experiment's report to `page` or, given each language's report in `languages`, a recipe's."""
    if languages:
        html = render_recipe_page([PublishedResult.from_directory(path.parent) for path in languages])
    else:
        html = render_experiment_page(PublishedResult.from_directory(page.parent))
    write_text(page, html)
    print(f"The report is {page}")
