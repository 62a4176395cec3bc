"""Checks the commands, recipes and links in README.md, CONTRIBUTING.md and docs/."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import yaml
from support import ROOT
from support.an4 import get_espnet_model_path, read_an4_test_set
from support.corpus import encode_wav, make_tar, make_tone
from support.fork_server import make_fork_server_env
from support.language import write_arpa_file
from support.multitask import make_multitask_bundle
from support.stages import read_tsv_rows
from support.workflow import parse_job_counts, run_snakemake
from typer.main import get_command
from voxmake.cli.app import app
from voxmake.config.loading import Config

pytestmark = pytest.mark.xdist_group("finished")

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These commands need a corpus, a server or minutes of CPU time. test_quick.py, test_hub.py,
# test_packaging.py, test_doctor.py and test_benchmark.py run them.
TESTED_ELSEWHERE = re.compile(r"\bDIR\b|voxmake (push|init|doctor|benchmark)")
# The model arguments that a small local model replaces.
MODEL_PLACEHOLDER = re.compile("MODEL|facebook/|viks66/|openai/")

# The expected output of a command. The first entry whose words are all in the command applies.
OUTPUT_PATTERNS = {
    "transcribe srt": r"\A1\n00:00:0\d,\d{3} --> 00:00:0\d,\d{3}\n\S",
    "transcribe lid": r"\A(\S*one\t\w+\t[01]\.\d{4}\n)+\Z",
    "transcribe": r"\A\S*(talk|one)\t\S.*\n\Z",
    "align textgrid": r'(?s)\AFile type = "ooTextFile".*name = "words".*text = "\w+"',
    "align table": r'\A"id","audio","start","end","text","score"\n.*book\.mp3',
    "align": r"\Aone\t[\d.]+\t[\d.]+\t-?[\d.]+\t\w.*\n\Z",
    "import": r'"model": \{',
    "phonemize": r"\Aone\t[^A-Z]+\n\Z",
    "compare latex": r"(?s)\\begin\{tabular\}.*CER.*an4-base/en.*\d\.\d\d",
    "compare": r"(?s)WER.*an4-base/en +\d+\.\d\d.*an4/en +\d+\.\d\d",
    "score": r"\b0\.00\b",
    "status": r"(?m)^an4/en: \w",
    "clean": r"nothing to free",
}


def get_expected_pattern(arguments):
    patterns = (pattern for key, pattern in OUTPUT_PATTERNS.items() if set(key.split()) <= set(arguments))
    return next(patterns, r"\S")


def read_output(arguments, stdout):
    """Return the content of the files that the command names as its output, or else `stdout`."""
    if arguments[0] == "import":
        return Path(arguments[2], "settings.json").read_text()
    if "--out" not in arguments:
        return stdout
    path = Path(arguments[arguments.index("--out") + 1])
    return "".join(file.read_text() for file in (sorted(path.iterdir()) if path.is_dir() else [path]))


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def find_commands(page, program):
    """Return the arguments of each `./run PROGRAM` line in the page's `sh` blocks."""
    lines = (line for block in find_code_blocks(page, "sh") for line in block.splitlines())
    commands = [shlex.split(line, comments=True) for line in lines if not TESTED_ELSEWHERE.search(line)]
    return [command[2:] for command in commands if command[:2] == ["./run", program]]


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def create_example_files(directory, finished_workdir):
    """Create the files that the documented commands take as input."""
    for experiment in ("an4/en", "an4-base/en"):
        shutil.copytree(
            finished_workdir / "results" / experiment, directory / "results" / experiment, symlinks=True
        )
    (directory / "results/store").mkdir()
    (directory / "recordings").mkdir()
    waveforms, transcripts = read_an4_test_set()
    utterance_id, text = next(iter(transcripts.items()))
    soundfile.write(directory / "recordings/one.wav", waveforms[utterance_id], 16000)
    subprocess.run(
        shlex.split("ffmpeg -v error -i recordings/one.wav talk.m4a book.mp3"), cwd=directory, check=True
    )
    for stem in ("talk", "text", "ref", "hyp", "baseline", "mine"):
        (directory / f"{stem}.txt").write_text(f"one {text}\n")
    (directory / "book.txt").write_text(text)
    (directory / "test.csv").write_text(f"audio,text\nrecordings/one.wav,{text}\n")
    write_arpa_file(directory / "words.arpa", [transcript.split() for transcript in transcripts.values()], 2)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_commands(page, "voxmake")], ids=lambda page: page.name
)
def test_documented_voxmake_commands_give_the_expected_output(
    page, finished_workdir, workdir, voxmake_command, request
):
    create_example_files(workdir, finished_workdir)
    model_path = get_espnet_model_path("conformer")
    if page.name == "multitask.md":
        model_path = workdir / "multitask"
        model_path.mkdir()
        make_multitask_bundle().save(model_path)
    elif page.name == "whisper.md":
        model_path = request.getfixturevalue("tiny_whisper")
    for arguments in find_commands(page, "voxmake"):
        local_arguments = [
            model_path if MODEL_PLACEHOLDER.match(argument) else argument
            for argument in arguments
            if not argument.startswith(">")
        ]
        output = read_output(arguments, voxmake_command(*local_arguments))
        expected_pattern = get_expected_pattern(arguments)
        assert re.search(expected_pattern, output), f"voxmake {shlex.join(arguments)}:\n{output}"


@pytest.mark.parametrize("profile", [(), ("--profile", "slurm")], ids=["local", "slurm"])
def test_documented_snakemake_targets_pass_a_dry_run(tmp_path, profile):
    commands = [
        arguments
        for page in PAGES
        for arguments in find_commands(page, "snakemake")
        if ("slurm" in arguments) == bool(profile)
    ]
    targets = {
        argument for arguments in commands for argument in arguments if argument.startswith("results/")
    }
    assert len(targets) > 1
    assert parse_job_counts(run_snakemake(tmp_path, "-n", *targets, *profile))["train"] >= 13


def test_documented_recipes_are_valid():
    examples = [yaml.safe_load(block) for page in PAGES for block in find_code_blocks(page, "yaml")]
    configs = [example for example in examples if "recipes" in example]
    assert len(configs) > 10
    assert all(Config(config).recipes != Config({}).recipes for config in configs)


def test_the_documented_reader_and_recipe_add_a_corpus(tmp_path):
    for directory_name in ("lib", "rules", "workflow", "config", "envs"):
        shutil.copytree(ROOT / directory_name, tmp_path / directory_name, symlinks=True)
    page = ROOT / "docs/adding-a-corpus.md"
    paths = re.findall(r"is `(\S+/digits\.\w+)`", page.read_text())
    for path, language in zip(paths, ("python", "yaml"), strict=True):
        (tmp_path / path).write_text(find_code_blocks(page, language)[0])
    members = {}
    for index, split in enumerate(("train", "valid", "test")):
        members[f"digits/{split}/audio/theo_{index}.wav"] = encode_wav(make_tone(1, 300 + index))
        members[f"digits/{split}/text.txt"] = f"theo_{index} seven\n".encode()
    (tmp_path / "digits.tar.gz").write_bytes(make_tar(members, "w:gz"))
    command = [sys.executable, "-m", "snakemake", "results/digits/en/data.tsv"]
    assert "example.org/digits.tar.gz" in subprocess.check_output([*command, "-np"], cwd=tmp_path, text=True)
    # The dry run shows that the Snakefile selects this copy of the library. A fork needs it on PYTHONPATH.
    environment = os.environ | make_fork_server_env(str(tmp_path / "lib"))
    subprocess.run(
        [*command, "--config", "sources={digits: digits.tar.gz}"], cwd=tmp_path, env=environment, check=True
    )
    rows = read_tsv_rows(tmp_path / "results/digits/en/data.tsv")
    assert [(row["utterances"], row["speakers"]) for row in rows] == [("1", "1")] * 3


def test_the_settings_page_is_up_to_date():
    expected = runpy.run_path(ROOT / "docs/make_settings.py")["render_page"]()
    assert (ROOT / "docs/settings.md").read_text() == expected + "\n"


def test_relative_links_and_anchors_resolve():
    broken_links = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            if not path.exists() or (anchor and anchor not in list_anchors(path)):
                broken_links.append(f"{page.name}: {target}#{anchor}")
    assert broken_links == []


@pytest.mark.parametrize("command_name", get_command(app).commands)
def test_the_help_of_every_command_has_an_example(command_name, voxmake_command):
    assert f"Example: voxmake {command_name}" in voxmake_command(command_name, "--help")
