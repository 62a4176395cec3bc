"""Computes the behaviour that the snapshots in tests/released/ pin."""

import json

from support import ROOT

RELEASED_DIRECTORY = ROOT / "tests" / "released"


def read_snapshot(name):
    return json.loads((RELEASED_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))
