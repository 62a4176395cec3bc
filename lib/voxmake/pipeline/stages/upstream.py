from pathlib import Path

from safetensors.torch import save

from voxmake.config.bundle import WEIGHTS_FILE
from voxmake.models.importers.huggingface import read_upstream
from voxmake.models.importers.loading import open_model
from voxmake.pipeline.planning.downloads import pin_hub_revision
from voxmake.pipeline.stages._model import UPSTREAM_FILE
from voxmake.utils.files import get_final_path


def run(source: str, layers: int | None, output_directory: Path) -> None:
    """Fetch a pretrained encoder, and store its lowest `layers` layers, or all for None."""
    with (
        pin_hub_revision(source, get_final_path(output_directory).name, is_upstream=True) as pinned_source,
        open_model(pinned_source, is_upstream=True) as (model_directory, hub_id),
    ):
        model_info, upstream = read_upstream(model_directory, hub_id, layers)
    (output_directory / UPSTREAM_FILE).write_text(model_info.model_dump_json(), encoding="utf-8")
    weights = {name: tensor.contiguous() for name, tensor in upstream.state_dict().items()}
    (output_directory / WEIGHTS_FILE).write_bytes(save(weights))
