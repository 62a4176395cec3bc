"""`voxmake import` and `voxmake export`. Both write a new path atomically."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voxmake.evaluation.results.files import SPLITS_FILE
from voxmake.models.importers.loading import format_public_name, load_bundle
from voxmake.utils.errors import UserError
from voxmake.utils.files import write_atomically


def import_model(source: str, output_directory: Path, language: str | None = None) -> None:
    """Convert the model at a path or Hub id to a bundle with a model card."""
    from voxmake.evaluation.results.card import CARD_FILE, create_model_card

    with _write_new_path(output_directory) as temp_directory:
        bundle = load_bundle(source, language)
        if language and not bundle.settings.model.adapter_language:
            raise UserError(f"--lang selects a language adapter, and {source} has none. Omit it.")
        temp_directory.mkdir()
        bundle.save(temp_directory)
        name = format_public_name(source)
        summary = f"A speech recogniser, converted from {name}. Its licence is the original's."
        card = create_model_card("An imported model", summary, bundle.settings)
        (temp_directory / CARD_FILE).write_text(card, encoding="utf-8")


def export(source: str, output_path: Path, output_format: str | None) -> None:
    """Export a model as `espnet`, `onnx` or `transformers`, or a split as `kaldi`. None infers the format."""
    output_format = output_format or _infer_format(Path(source), output_path)
    with _write_new_path(output_path) as temp_path:
        if output_format == "kaldi":
            from voxmake.cli.kaldi_export import write_kaldi_directory

            write_kaldi_directory(Path(source), temp_path, output_path)
        elif output_format == "onnx":
            from voxmake.models.exporters.onnx import write_onnx

            write_onnx(load_bundle(source), temp_path)
        elif output_format == "transformers":
            from voxmake.models.exporters.transformers_ctc import write_transformers_ctc
            from voxmake.models.exporters.transformers_whisper import write_transformers_whisper

            bundle = load_bundle(source)
            write = write_transformers_whisper if bundle.settings.model.whisper else write_transformers_ctc
            write(bundle, temp_path)
        else:
            _write_espnet(source, temp_path, as_zip=output_path.suffix.lower() == ".zip")


def _infer_format(source: Path, output_path: Path) -> str:
    if source.name != "model" and (source.parent / SPLITS_FILE).exists():
        return "kaldi"
    return "onnx" if output_path.suffix.lower() == ".onnx" else "espnet"


def _write_espnet(source: str, path: Path, as_zip: bool) -> None:
    from voxmake.models.importers.espnet.convert import write_pack

    if not as_zip:
        write_pack(load_bundle(source), path)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as temp_directory:
        pack_directory = Path(temp_directory, "pack")
        write_pack(load_bundle(source), pack_directory)
        Path(shutil.make_archive(str(pack_directory), "zip", pack_directory)).replace(path)


@contextmanager
def _write_new_path(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but `path` must not exist, or be an empty directory."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} exists. Remove it, or choose another name.")
    if path.resolve() == Path.cwd():
        raise UserError("The working directory cannot be replaced. Specify a new directory in it.")
    with write_atomically(path.resolve()) as temp_path:
        yield temp_path
