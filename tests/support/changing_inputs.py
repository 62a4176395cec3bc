"""A small working directory with every kind of external input, and reversible changes to those inputs."""

import os
from contextlib import contextmanager
from pathlib import Path

from support.corpus import encode_wav, make_tone, write_tree

TEXTS = ["a b", "c d", "e a", "b c"]
CORPUS = {"name": "mine", "reader": "listed", "train_parts": 1, "test_parts": 1}
SPLITS = {"train": "data/train.csv", "valid": "data/valid.csv", "test": "data/test.csv"}


def write_inputs(directory):
    """The last row of each table names a file that is missing."""
    files = {"text/extra.txt": b"a b c\nd e a\n"}
    for split_index, split in enumerate(SPLITS):
        rows = ["id,audio,text"]
        for index, text in enumerate(TEXTS):
            rows.append(f"{split}{index},clips/{split}{index}.wav,{text}")
            if index < len(TEXTS) - 1:
                waveform = make_tone(0.6 + 0.1 * index, 300 + 50 * index + 400 * split_index)
                files[f"data/clips/{split}{index}.wav"] = encode_wav(waveform)
        files[f"data/{split}.csv"] = "\n".join(rows).encode()
    return write_tree(directory, files)


@contextmanager
def replace_content(path, content):
    """Edit `path` in place. Both the edit and its reversal keep the modification time."""
    original, status = path.read_bytes(), path.stat()
    try:
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        yield
    finally:
        path.write_bytes(original)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def move_away(path, destination):
    path.rename(destination)
    try:
        yield
    finally:
        destination.rename(path)


@contextmanager
def add_file(path, content):
    path.write_bytes(content)
    try:
        yield
    finally:
        path.unlink()


def choose_change(directory, rng):
    """Return a context manager that changes one of the inputs from `write_inputs`, and then restores it."""
    split = rng.choice(list(SPLITS))
    table, clips = directory / SPLITS[split], directory / "data/clips"
    clip = clips / f"{split}{rng.randrange(len(TEXTS) - 1)}.wav"
    table_content = table.read_bytes()
    return rng.choice(
        [
            replace_content(table, table_content.replace(b"c d", b"d d")),
            replace_content(table, table_content.replace(b"0.wav", b"1.wav")),
            replace_content(clip, encode_wav(make_tone(1.2, 2000))),
            replace_content(clip, clip.read_bytes()[:2000]),
            replace_content(directory / "text/extra.txt", b"e e e\nd d a\n"),
            move_away(clip, directory / "moved"),
            move_away(clips, directory / "moved"),
            move_away(table, directory / "moved"),
            add_file(clips / f"{split}{len(TEXTS) - 1}.wav", encode_wav(make_tone(0.5, 2500))),
        ]
    )


def read_files(directory):
    """Map the relative path of each file below `directory` to its content."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
