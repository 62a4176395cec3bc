"""The entry point of each process that the launcher starts for a training stage."""

import logging
import os
import socket
from pathlib import Path

from voxmake.training.job import TrainingJob, train_on_rank
from voxmake.training.rendezvous import join_process_group
from voxmake.utils.devices import get_device_name, select_device

log = logging.getLogger(__name__)


def run(job: Path) -> None:
    """Run the TrainingJob in the JSON file `job`, as the rank that the environment variables name."""
    device = select_device(int(os.environ["LOCAL_RANK"]))
    with join_process_group(device) as distributed:
        log.info(
            "Rank %d of %d is on %s: %s.",
            distributed.rank,
            distributed.world_size,
            socket.gethostname(),
            get_device_name(device),
        )
        if not distributed.is_main_process:
            logging.getLogger("voxmake").setLevel(logging.WARNING)
        train_on_rank(TrainingJob.model_validate_json(job.read_bytes()), distributed, device)
