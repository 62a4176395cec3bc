"""On PYTHONPATH, this runs a command in support/fork_server.py, and exits with the command's status."""

import json
import os
import socket
import sys

FORWARDED_MODULES = ("snakemake", "voxmake", "voxmake.pipeline.stages")

arguments = sys.orig_argv[1:]
# A rank must be the child of its launcher.
if any(arguments[:2] == ["-m", name] for name in FORWARDED_MODULES) and "train_rank" not in arguments:
    request = {
        "argv": [sys.executable, *arguments],
        "cwd": os.getcwd(),  # noqa: PTH109 (importing pathlib would slow every job)
        "env": dict(os.environ),
        "path": sys.path,
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["FORK_SERVER_SOCKET"])
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(f"{json.dumps(request)}\n".encode())
        os._exit(int(connection.makefile().readline() or 1))
