"""Runs in ESPnet's environment, and calls a script's functions as it is asked: serve.py SCRIPT DESCRIPTOR"""

import importlib
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

script, connection = importlib.import_module(sys.argv[1]), Connection(int(sys.argv[2]))
with suppress(EOFError):
    while True:
        name, arguments = connection.recv()
        started = time.perf_counter()
        output = getattr(script, name)(*arguments)
        connection.send((time.perf_counter() - started, output))
