from pathlib import Path

from safetensors.torch import save

from voxmake.config.model import FrontendSettings
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.data.statistics import STATISTICS_FILE, compute_feature_statistics
from voxmake.data.stored_utterances import UTTERANCE_COLUMNS, open_utterances
from voxmake.utils.tables import read_arrow_table


def run(manifest: Path, shards: list[Path], frontend: FrontendSettings, output_directory: Path) -> None:
    """Measure each mel bin's mean and standard deviation on the training set."""
    utterances = open_utterances(
        read_arrow_table(manifest / MANIFEST_FILE, columns=UTTERANCE_COLUMNS), shards
    )
    (output_directory / STATISTICS_FILE).write_bytes(save(compute_feature_statistics(utterances, frontend)))
