import os

import pytest
from hypothesis import settings
from support.command import voxmake_command  # noqa: F401
from support.finished import finished_workdir  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests run in parallel, and PyTorch is many times slower when its threads share a core.
os.environ["OMP_NUM_THREADS"] = "1"
# Planning looks up Hub ids. A test that needs the Hub, or the mock of it, enables it itself.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(params=["0", "1"], ids=["plain", "fast"])
def uses_fast_paths(request, monkeypatch):
    """Runs a GPU test with and without the fast paths."""
    monkeypatch.setenv("VOXMAKE_FAST_GPU", request.param)
    return request.param == "1"


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    """The directory of a multilingual Whisper with random weights, in transformers' format."""
    from support.whisper import save_tiny_whisper  # It imports PyTorch, which must see OMP_NUM_THREADS.

    return save_tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """Change to an empty working directory, in which the store is then created."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
