"""`voxmake import`, `export` and `push`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from voxmake.cli.commands.arguments import Model


def run_import(
    source: Model,
    output_directory: Annotated[Path, Argument(help="A new directory.")],
    language: Annotated[
        str | None, Option("--lang", help="The language whose adapter an MMS model loads.")
    ] = None,
) -> None:
    """Convert an ESPnet model, a transformers CTC model or Whisper to a bundle.

    Example: voxmake import viks66/asr_train_asr_raw_urdu_bpe500 urdu-model
    """
    from voxmake.cli.export import import_model

    import_model(source, output_directory, language)


def run_export(
    source: Annotated[str, Argument(help="A model, or results/<recipe>/<lang>/<split>.")],
    output_path: Annotated[Path, Argument(help="A new directory, .zip or .onnx file.")],
    output_format: Annotated[
        Literal["espnet", "onnx", "transformers", "kaldi"] | None,
        Option("--format", help="Default: inferred from the two paths."),
    ] = None,
) -> None:
    """Write a model for ESPnet, ONNX or transformers, or a prepared split as a Kaldi data directory.

    Example: voxmake export results/an4/en/model an4.onnx
    """
    from voxmake.cli.export import export

    export(source, output_path, output_format)


def run_push(
    bundle: Annotated[Path, Argument(exists=True, file_okay=False, help="A bundle directory.")],
    repository: Annotated[str, Argument(help="The repository id on the Hub, such as you/urdu-asr.")],
    public: Annotated[bool, Option("--public", help="Make the repository public.")] = False,
) -> None:
    """Upload a bundle to the Hugging Face Hub, privately by default, with settings and scores on its card.

    Example: voxmake push results/an4/en/model you/an4
    """
    from voxmake.cli.push import collect_files_to_push
    from voxmake.models.importers import hub

    print(hub.upload_bundle(repository, collect_files_to_push(bundle), public))
