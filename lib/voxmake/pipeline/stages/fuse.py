from pathlib import Path

from voxmake.config.bundle import PERPLEXITY_FILE, SETTINGS_FILE, BundleSettings
from voxmake.config.lm import TransformerLmSettings
from voxmake.utils.files import link_files


def run(
    model: Path,
    transformer: list[Path],
    ngram: list[Path],
    lm: TransformerLmSettings | None,
    output_directory: Path,
) -> None:
    """Add language models to the bundle in `model`. Large files are linked, and publishing copies them."""
    for directory in (*transformer, *ngram, model):
        link_files(directory, output_directory, exclude=(SETTINGS_FILE, PERPLEXITY_FILE))
    settings = BundleSettings.read(model)
    overrides = {"lm": lm or settings.lm, "has_ngram": bool(ngram) or settings.has_ngram}
    settings.model_copy(update=overrides).write(output_directory)

    # Each language model's table is a header and one row.
    tables = [
        (directory / PERPLEXITY_FILE).read_text().splitlines(keepends=True)
        for directory in transformer + ngram
    ]
    header = tables[0][0]
    (output_directory / PERPLEXITY_FILE).write_text(header + "".join(row for _, row in tables))
