import shutil
from pathlib import Path

from voxmake.evaluation.results.files import RECIPE_FILE, SPLITS_FILE, TASK_TABLES, read_splits, write_origin
from voxmake.utils.files import create_symlink, write_atomically, write_text


def run(stage_directory: Path, origin_file: Path, recipe_json: str = "") -> None:
    """Copy a stage's files to the directory of `origin_file`. Scores are published with `recipe_json`."""
    output_directory = origin_file.parent
    if (stage_directory / SPLITS_FILE).exists():
        _link_text_directories(stage_directory, output_directory / "text")
    elif (stage_directory / "wer.tsv").exists():
        for name in TASK_TABLES:
            (output_directory / f"{name}.tsv").unlink(missing_ok=True)
    for path in stage_directory.iterdir():
        if path.name != ".snakemake_timestamp":
            with write_atomically(output_directory / path.name) as temp_path:
                shutil.copyfile(path, temp_path)
    if recipe_json:
        write_text(output_directory / RECIPE_FILE, recipe_json)
    write_origin(origin_file, [stage_directory])


def _link_text_directories(summary_directory: Path, link_directory: Path) -> None:
    """A multitask recipe's text files are too large to copy."""
    for stale_link in filter(Path.is_symlink, link_directory.glob("*")):
        stale_link.unlink()
    for split, paths in read_splits(summary_directory)["splits"].items():
        if Path(paths["manifest"], "text.ctc").exists():
            create_symlink(link_directory / split, Path(paths["manifest"]))
