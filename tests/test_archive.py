import io
import tarfile

import pytest
from support.corpus import make_tar
from voxmake.utils.archive import iter_archive_members, scan_tar, write_index
from voxmake.utils.errors import UserError

FILES = {"./top/a/one": b"1" * 700, "top/a/b/two": b"2" * 512, "top/aa/three": b"3"}


def index_and_read(directory, content, path):
    """Index the archive `content`, and return {name: content} for the members under `path`."""
    archive, index_directory = directory / "archive", directory / "index"
    index_directory.mkdir()
    archive.write_bytes(content)
    write_index(archive, "x.tar", index_directory)
    return {member.name: member.read() for member in iter_archive_members(archive, index_directory, path)}


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz", "w:bz2"])
def test_a_directory_is_read_without_unpacking(tmp_path, mode):
    members = index_and_read(tmp_path, make_tar(FILES, mode), "a")
    assert members == {"x.tar/top/a/one": b"1" * 700, "x.tar/top/a/b/two": b"2" * 512}
    assert (tmp_path / "index/plain.tar").exists() == (mode != "w")


@pytest.mark.parametrize(
    "content",
    [
        *(make_tar(FILES)[:size] for size in (0, 100, 512, 1000, 1536, 1700, 3584)),
        make_tar(FILES)[:1536] + b"x" * 512 + make_tar(FILES)[2048:],
        make_tar(FILES, "w:gz")[:-4],
        make_tar(FILES, "w:gz")[:-8] + bytes(8),
    ],
    ids=range(10),
)
def test_a_truncated_or_corrupt_archive_is_rejected(tmp_path, content):
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.tar is not a valid archive"):
        scan_tar(tmp_path / "a.tar")


def test_no_member_accesses_a_path_outside_the_archive(tmp_path):
    directory = tmp_path / "deep/work"
    directory.mkdir(parents=True)
    (tmp_path / "private").write_text("private")
    file = io.BytesIO(
        make_tar({"../../a/up": b"up", f"{tmp_path}/a/absolute": b"absolute", "a/real": b"real"})
    )
    with tarfile.open(fileobj=file, mode="a") as archive:
        for name, link_type, target in [
            ("a/soft", tarfile.SYMTYPE, f"{tmp_path}/private"),
            ("a/hard", tarfile.LNKTYPE, f"{tmp_path}/private"),
            ("a/duplicate", tarfile.LNKTYPE, "a/real"),
        ]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = link_type, target
            archive.addfile(link)

    members = index_and_read(directory, file.getvalue(), "a")
    assert sorted(members.values()) == [b"absolute", b"real", b"real", b"up"]
    file_names = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert file_names == {"private", "archive", "members.parquet"}
