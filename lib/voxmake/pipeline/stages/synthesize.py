from pathlib import Path

from voxmake.config.data import SynthesisSettings
from voxmake.corpora.synthetic.archives import write_archives
from voxmake.corpora.synthetic.owsm import write_data_directories


def run(reader: str, synthesis: SynthesisSettings, threads: int, output_directory: Path) -> None:
    """Generate a demo's corpus of synthetic speech, in the layout that `reader` reads."""
    if reader == "owsm":
        write_data_directories(synthesis, output_directory, threads)
    else:
        write_archives(reader, synthesis, output_directory, threads)
