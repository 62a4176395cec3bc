"""Arguments and options shared by several commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(help="A bundle, an ESPnet or transformers model, or a Hub id.")]
TextFile = Annotated[Path, Argument(exists=True, dir_okay=False, help="Lines of `id text`.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if available.")]
Directory = Annotated[
    Path,
    Option(
        "--directory", "-d", exists=True, file_okay=False, help="The working directory, as for snakemake."
    ),
]
