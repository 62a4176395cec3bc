"""The launcher of a training's ranks: its sockets, its signals, and the failure of one rank."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support import require_dependency
from voxmake.pipeline.cluster import launch

# Sums over the ranks, and records the addresses on which this rank and the store's process listen.
RANK_SCRIPT = """
import json, os, pathlib, psutil, torch
from voxmake.training.rendezvous import join_process_group

with join_process_group(torch.device("cpu")) as distributed:
    total = distributed.all_reduce_sum(torch.tensor(distributed.rank + 1))
    processes = psutil.Process(), psutil.Process(int(os.environ["STORE_PID"]))
    sockets = [entry for process in processes for entry in process.net_connections()]
    report = {
        "total": int(total),
        "listening": [entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN],
        "nccl_interface": os.getenv("NCCL_SOCKET_IFNAME"),
    }
    pathlib.Path(f"{distributed.rank}.json").write_text(json.dumps(report))
    distributed.barrier()
"""
# The caller's network namespace is node n1, and PEER_PID's is n2. The step's order is n2, n1.
SRUN_SCRIPT = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_NTASKS=2
SLURM_PROCID=0 nsenter --target "$PEER_PID" --net "$@" &
SLURM_PROCID=1 "$@" && wait $!
"""
# n1's name resolves to 127.0.1.1 on n1 itself.
SCONTROL_SCRIPT = """#!/bin/bash
case "$2 $3" in
hostnames*) echo n1 n2 ;;
"node n1") echo NodeAddr=127.0.1.1 ;;
"node n2") echo NodeAddr=10.0.0.2 ;;
esac
"""
# Runs its arguments on n1. Both nodes get a host name that resolves to 127.0.1.1.
TWO_NODES_SCRIPT = """
set -e
hostname 127.0.1.1
unshare --net sleep 300 >/dev/null &
export PEER_PID=$!
trap "kill $PEER_PID" EXIT
while [[ $(readlink /proc/$PEER_PID/ns/net) == $(readlink /proc/$$/ns/net) ]]; do sleep 0.01; done
ip link add wire1 type veth peer name wire2 netns $PEER_PID
configure='ip link set lo up && ip address add 10.0.0.$0/24 dev wire$0 && ip link set wire$0 up'
sh -c "$configure" 1
nsenter --target $PEER_PID --net sh -c "$configure" 2
"$@"
"""
LAUNCH_SCRIPT = """
import os, sys
from voxmake.pipeline.cluster.launch import launch_on_all_nodes
from voxmake.pipeline.cluster.slurm import Allocation

os.environ["STORE_PID"] = str(os.getpid())
allocation = Allocation("1", 2, "n[1-2]", 0, 0)
sys.exit(not launch_on_all_nodes(allocation, 1, 1, [sys.executable, "-c", sys.argv[1]]))
"""


def read_reports(directory):
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


def test_one_machine_listens_only_on_loopback(workdir, monkeypatch):
    monkeypatch.setenv("STORE_PID", str(os.getpid()))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "ib0")
    assert launch.launch_on_this_node(2, 2, [sys.executable, "-c", RANK_SCRIPT])
    for report in read_reports(workdir):
        assert len(report["listening"]) >= 2, "gloo and the store both listen"
        assert set(report["listening"]) == {"127.0.0.1"}
        assert (report["total"], report["nccl_interface"]) == (3, "=lo")


def test_nodes_in_any_order_connect_although_their_names_resolve_to_loopback(workdir, monkeypatch):
    require_dependency(
        shutil.which("ip") and not subprocess.call(["unshare", "--net", "--uts", "true"]),
        "iproute2, and permission to create network namespaces",
    )
    for name, script in (("srun", SRUN_SCRIPT), ("scontrol", SCONTROL_SCRIPT)):
        (workdir / name).write_text(script)
        (workdir / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(workdir), prepend=os.pathsep)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    two_nodes = ["unshare", "--net", "--uts", "bash", "-c", TWO_NODES_SCRIPT, "bash"]
    subprocess.run([*two_nodes, sys.executable, "-c", LAUNCH_SCRIPT, RANK_SCRIPT], check=True, timeout=200)
    on_n2, on_n1 = read_reports(workdir)
    assert on_n2["total"] == on_n1["total"] == 3
    assert set(on_n1["listening"]) == {"10.0.0.1"}
    assert "10.0.0.2" in on_n2["listening"]


@pytest.mark.parametrize(
    ("failure", "messages"),
    [("exit 1", []), ("kill -KILL $$", ["Rank 1 was terminated by signal 9: Killed."])],
)
def test_the_failure_of_one_rank_ends_the_others(monkeypatch, failure, messages):
    monkeypatch.setattr(launch, "EXIT_TIMEOUT_S", 0.1)
    logged = []
    monkeypatch.setattr(launch.log, "error", lambda message, *values: logged.append(message % values))
    start_time = time.monotonic()
    script = f"trap '' TERM; if [ $RANK = 1 ]; then {failure}; fi; exec sleep 100"
    assert not launch.launch_on_this_node(3, 1, ["sh", "-c", script])
    assert time.monotonic() - start_time < 50
    assert logged == messages


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_reaches_every_rank_and_the_launcher_waits_for_them(workdir, signal_number):
    script = f"""
        trap 'sleep 0.3; touch saved-$RANK; exit' TERM
        touch ready-$RANK
        until [ -e ready-0 ] && [ -e ready-1 ]; do sleep 0.02; done
        if [ $RANK = 1 ]; then sleep 0.3; kill -{int(signal_number)} $PPID; fi
        for _ in $(seq 500); do sleep 0.05; done
    """
    launch.launch_on_this_node(2, 1, ["sh", "-c", script])
    assert sorted(path.name for path in workdir.glob("saved-*")) == ["saved-0", "saved-1"]
