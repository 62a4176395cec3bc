"""`voxmake init`: creates a working directory, in which an installed voxmake runs as a checkout does."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument

from voxmake import PIPELINE
from voxmake.utils.errors import UserError
from voxmake.utils.files import write_text

log = logging.getLogger(__name__)

SNAKEFILE = """\
import voxmake


configfile: f"{workflow.basedir}/config/config.yaml"


include: voxmake.SNAKEFILE


rule all:
    input:
        rules.demo.input,
"""
# The source, relative to PIPELINE, of each copied file.
COPIED_FILES = {
    "config/config.yaml": "config/config.yaml",
    "profiles/default/config.yaml": "workflow/profiles/default/config.yaml",
    "slurm/config.yaml": "workflow/profiles/slurm/config.yaml",
}


def run_init(
    directory: Annotated[Path, Argument(file_okay=False, help="The directory to initialize.")],
) -> None:
    """Create a working directory, in which `snakemake` and `snakemake --profile slurm` run the pipeline.

    Example: voxmake init asr && cd asr && snakemake
    """
    files = {name: (PIPELINE / source).read_text(encoding="utf-8") for name, source in COPIED_FILES.items()}
    files["Snakefile"] = SNAKEFILE
    for name in files:
        if (directory / name).exists():
            raise UserError(f"{directory / name} exists, and is not overwritten. Choose another directory.")
    (directory / "config" / "recipes").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_text(directory / name, content)
    log.info("Now run `snakemake` in %s for the demo. Your settings go in its config/config.yaml.", directory)
