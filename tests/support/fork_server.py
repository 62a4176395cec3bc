"""Runs Snakemake, its jobs and the `voxmake` command in forks of a process that has imported their libraries.

On a test's small corpus, imports take most of a job's time. In the environment of `make_fork_server_env`,
fork_client/sitecustomize.py forwards each such command here. The fork gets the command's arguments, streams,
environment, working directory and `sys.path`. It is killed if the command ends, but gets no other signal, and
runs no `atexit` handler. A test of signals, imports or SLURM must therefore use a new interpreter.
"""

import atexit
import gc
import importlib
import json
import multiprocessing.connection
import os
import runpy
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

LIBRARY_DIRECTORY = Path(__file__).resolve().parents[2] / "lib"
# Not huggingface_hub, which reads its environment variables on import.
PRELOADED_MODULES = (
    "langcodes",
    "matplotlib.figure",
    "numba",
    "pandas",
    "pyarrow.dataset",
    "pyarrow.parquet",
    "requests",
    "sentencepiece",
    "snakemake.cli",
    "soundfile",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "torchaudio",
    "voxmake.pipeline.planning.rules",
)


def make_fork_server_env(python_path=None):
    """Return the environment variables with which a command uses this process's fork server."""
    client_directory = str(Path(__file__).with_name("fork_client"))
    return {
        "FORK_SERVER_SOCKET": start_server(),
        "PYTHONPATH": os.pathsep.join(filter(None, [client_directory, python_path])),
    }


@cache
def start_server():
    """Start a server that ends with this process, and return the path of its socket."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=LIBRARY_DIRECTORY.parent,
        # PyTorch's default check for a GPU initializes CUDA, which a fork then cannot use.
        env={**os.environ, "PYTHONPATH": str(LIBRARY_DIRECTORY), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
    )
    # A newline ends the server even if a data loader's worker has inherited the pipe and keeps it open.
    atexit.register(process.communicate, "\n")
    socket_path = process.stdout.readline().strip()
    assert socket_path, "The fork server did not start."
    return socket_path


def run_command(streams, request):
    os.setsid()
    for descriptor, stream in enumerate(streams):
        os.dup2(stream, descriptor)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.executable, _, *sys.argv = sys.orig_argv = request["argv"]
    sys.path[:] = [request["cwd"], *request["path"]]
    if PathFinder.find_spec("voxmake").origin != sys.modules["voxmake"].__file__:
        # The command uses another copy of the library, such as the wheel's.
        for name in [name for name in sys.modules if name.partition(".")[0] == "voxmake"]:
            del sys.modules[name]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


class CommandHandler(socketserver.StreamRequestHandler):
    def handle(self):
        _, streams, _, _ = socket.recv_fds(self.connection, 1, 3)
        request = json.loads(self.rfile.readline())
        process = multiprocessing.get_context("fork").Process(target=run_command, args=(streams, request))
        process.start()
        # The connection becomes readable when the client has been killed.
        multiprocessing.connection.wait([process.sentinel, self.connection])
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        with suppress(BrokenPipeError):
            self.wfile.write(f"{process.exitcode}\n".encode())


class ForkServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


def serve_until_stdin_is_readable():
    gc.disable()
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with (
        tempfile.TemporaryDirectory() as directory,
        ForkServer(f"{directory}/socket", CommandHandler) as server,
    ):
        print(server.server_address, flush=True)
        while sys.stdin not in multiprocessing.connection.wait([server, sys.stdin]):
            server.handle_request()
            server.collect_children()


if __name__ == "__main__":
    serve_until_stdin_is_readable()
