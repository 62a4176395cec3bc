"""The pinned environments, and the `run` script."""

import re
import shutil
import subprocess
import tomllib

import yaml
from support import ROOT


def test_pip_and_conda_pin_the_same_version_of_every_dependency():
    dependencies = {
        re.match(r"[\w-]+", line)[0]
        for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    }
    conda_pins = set(yaml.safe_load((ROOT / "envs/voxmake.yaml").read_text())["dependencies"][-1]["pip"])
    assert conda_pins <= set((ROOT / "envs/constraints.txt").read_text().splitlines())
    assert dependencies <= {pin.partition("==")[0] for pin in conda_pins}


def test_run_prints_the_install_command_if_it_lacks_permission(tmp_path):
    for program in ("bash", "dirname"):
        (tmp_path / program).symlink_to(shutil.which(program))
    for program, script in (("id", "echo 1000"), ("sudo", "exit 1"), ("apt-get", "exit 9"), ("ffmpeg", "")):
        (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / program).chmod(0o755)
    result = subprocess.run(
        [ROOT / "run", "true"], env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert (
        "sudo sh -c 'apt-get update && apt-get install -y --no-install-recommends espeak-ng'" in result.stderr
    )
