"""Starts one process for each GPU. Across nodes, srun runs this module once on each.

torchrun is not used, because it listens on every interface and its rendezvous unpickles what it receives.
The ranks meet at a key-value store in the calling process, so the order of the nodes does not matter.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from voxmake.pipeline.cluster.network import LOOPBACK_ADDRESS, find_interface, find_reachable_address
from voxmake.pipeline.cluster.slurm import Allocation
from voxmake.training.signals import STOP_SIGNALS, StopCondition, handle_signals

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1
# After one rank has failed, the others have this long to log their own errors and exit.
EXIT_TIMEOUT_S = 5.0


def launch_on_this_node(process_count: int, threads: int, command: Sequence[str]) -> bool:
    """Run `command` as each rank, with every socket on loopback. Returns whether all ranks succeeded."""
    from voxmake.training.rendezvous import serve_store  # srun's tasks import this module, but not torch.

    interface = find_interface(LOOPBACK_ADDRESS)
    # These replace the user's values, which are meant for jobs of several nodes. For NCCL, "=" disables
    # prefix matching.
    interfaces = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    with serve_store(LOOPBACK_ADDRESS) as store_variables:
        return _run_local_ranks(
            process_count, threads, command, {**os.environ, **store_variables, **interfaces}
        )


def launch_on_all_nodes(
    allocation: Allocation, process_count: int, threads: int, command: Sequence[str]
) -> bool:
    """Run `command` as `process_count` ranks on each node. Returns whether all ranks succeeded."""
    from voxmake.training.rendezvous import serve_store

    node_count = allocation.node_count
    srun_command = [
        "srun",
        f"--nodes={node_count}",
        f"--ntasks={node_count}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={threads}",
        "--kill-on-bad-exit",
        "--export=ALL",
    ]
    node_command = [sys.executable, "-m", __name__, str(process_count), str(threads), *command]
    address = find_reachable_address(allocation.iter_node_addresses())
    # SLURM signals the ranks itself. This process only has to wait for them.
    with serve_store(address) as store_variables, StopCondition().catch_signals():
        return subprocess.call([*srun_command, *node_command], env={**os.environ, **store_variables}) == 0


def _run_srun_task(process_count: str, threads: str, *command: str) -> bool:
    # By default gloo binds to the address of the host name, which may be loopback. NCCL skips loopback.
    environment = {"GLOO_SOCKET_IFNAME": find_interface(os.environ["MASTER_ADDR"]), **os.environ}
    node_index, node_count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    return _run_local_ranks(int(process_count), int(threads), command, environment, node_index, node_count)


def _run_local_ranks(
    process_count: int,
    threads: int,
    command: Sequence[str],
    environment: Mapping[str, str],
    node_index: int = 0,
    node_count: int = 1,
) -> bool:
    processes: dict[int, subprocess.Popen[bytes]] = {}

    def forward_stop_signal(signal_number: int, _frame: object) -> None:
        if len(processes) < process_count:
            sys.exit(128 + signal_number)
        for process in processes.values():
            process.terminate()

    with handle_signals(STOP_SIGNALS, forward_stop_signal):
        try:
            for local_rank in range(process_count):
                rank = node_index * process_count + local_rank
                variables = {
                    "RANK": rank,
                    "WORLD_SIZE": node_count * process_count,
                    "LOCAL_RANK": local_rank,
                    "LOCAL_WORLD_SIZE": process_count,
                    "OMP_NUM_THREADS": max(1, threads // process_count),
                }
                rank_environment = {**environment, **{name: str(value) for name, value in variables.items()}}
                processes[rank] = subprocess.Popen(command, env=rank_environment)
            return _wait_for_ranks(processes)
        finally:
            # A rank that waits in a collective for a failed one does not respond to SIGTERM.
            for process in processes.values():
                process.kill()
                process.wait()


def _wait_for_ranks(processes: Mapping[int, subprocess.Popen[bytes]]) -> bool:
    """Return True once all ranks have succeeded, or False at most EXIT_TIMEOUT_S after one has failed."""
    while True:
        statuses = {rank: process.poll() for rank, process in processes.items()}
        if all(status == 0 for status in statuses.values()):
            return True
        if any(statuses.values()):
            break
        time.sleep(POLL_INTERVAL_S)
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    for process in processes.values():
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
    for rank, status in statuses.items():
        if status and status < 0:  # Any other failure has been logged by the rank.
            log.error("Rank %d was terminated by signal %d: %s.", rank, -status, signal.strsignal(-status))
    return False


if __name__ == "__main__":
    sys.exit(not _run_srun_task(*sys.argv[1:]))
