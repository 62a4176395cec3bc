"""Speech recognition recipes as a Snakemake pipeline."""

from pathlib import Path
from typing import TYPE_CHECKING

from voxmake.utils.errors import UserError

if TYPE_CHECKING:
    from voxmake.config.decoding import Precision
    from voxmake.inference.recognizer import Recognizer

__all__ = ["PIPELINE", "SNAKEFILE", "UserError", "load"]

# The directory of workflow/, rules/ and config/: a copy inside a wheel, or the root of a checkout.
PIPELINE = Path(__file__).with_name("_resources").joinpath("workflow").resolve().parent
SNAKEFILE = str(PIPELINE / "workflow" / "Snakefile")


def load(
    model: str | Path,
    device: str | None = None,
    precision: "Precision" = "fp32",
    arpa: str | Path | None = None,
    lang: str | None = None,
) -> "Recognizer":
    """Load a model for transcription, alignment and language identification.

    Args:
        model: The path of a bundle, or of an ESPnet or transformers model, or a Hugging Face Hub id.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one.
        precision: `fp32`, `bf16` or `fp16`.
        arpa: An n-gram language model in ARPA format, which replaces the bundle's. If the bundle's search
            is greedy, it becomes prefix search.
        lang: The spoken language. It selects the adapter of an MMS model, and is the default `lang` of the
            recognizer's methods.

    Raises:
        UserError: If the model cannot be found or read, or an argument is invalid.
    """
    # Imported here, so that `import voxmake` does not import torch.
    from voxmake.inference.recognizer import Recognizer
    from voxmake.models.importers.loading import load_bundle
    from voxmake.models.ngram.adaptation import read_arpa_for_tokenizer
    from voxmake.utils.devices import resolve_device

    torch_device = resolve_device(device)
    bundle = load_bundle(model, lang)
    if arpa:
        bundle.settings.model.require_ctc("An n-gram language model")
        bundle = bundle.with_ngram(read_arpa_for_tokenizer(Path(arpa), bundle.tokenizer))
    return Recognizer(bundle, torch_device, precision, lang)
