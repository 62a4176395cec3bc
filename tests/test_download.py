import random
import ssl
from pathlib import Path

import pytest
import trustme
from support.corpus import make_tar
from support.server import serve_files
from voxmake.pipeline.planning.downloads import get_local_fingerprint, get_url_fingerprint
from voxmake.pipeline.stages.download import run
from voxmake.utils import download
from voxmake.utils.errors import UserError
from voxmake.utils.fingerprint import compute_file_digest

ARCHIVE, OTHER_ARCHIVE = (
    make_tar({str(index): random.Random(seed + index).randbytes(200_000) for index in range(4)})
    for seed in (0, 9)
)
OUTPUT_PATH = Path("a.tar")

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAY_S", 0)
    with serve_files({"a.tar": ARCHIVE}) as server:
        yield server


def assert_download_fails(server, cause):
    with pytest.raises(UserError, match=cause) as raised:
        run(f"{server.url}/a.tar", OUTPUT_PATH)
    assert f"{server.url}/a.tar" in str(raised.value)
    assert "local copy" in str(raised.value)
    assert not OUTPUT_PATH.exists()


def download_bytes(server):
    run(f"{server.url}/a.tar", OUTPUT_PATH)
    return OUTPUT_PATH.read_bytes()


def test_invalid_responses_fail_and_a_later_valid_one_resumes(server):
    server.files["a.tar"] = 403
    assert_download_fails(server, "403")
    server.files["a.tar"] = b"<html>Sign in</html>" * 100
    assert_download_fails(server, "not a valid archive")
    server.files["a.tar"] = ARCHIVE[: len(ARCHIVE) // 2]
    assert_download_fails(server, "not a valid archive")
    server.files["a.tar"], server.stop_offset = ARCHIVE, len(ARCHIVE) // 2
    assert_download_fails(server, "connection failed")
    server.stop_offset = None
    assert download_bytes(server) == ARCHIVE
    assert int(server.requests[-1][1].removeprefix("bytes=").rstrip("-")) > len(ARCHIVE) // 3


def test_one_run_survives_many_dropped_connections(server):
    server.max_response_bytes = 100_000
    assert download_bytes(server) == ARCHIVE
    assert len(server.requests) > 8


def test_truncation_is_detected_without_a_content_length(server):
    server.sends_content_length, server.stop_offset = False, 2 * (512 + 200_192)
    assert_download_fails(server, "truncated")


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize(
    "later_content", [ARCHIVE, OTHER_ARCHIVE, make_tar({"a": b"small"})], ids=["same", "changed", "shrunk"]
)
def test_resuming_never_mixes_two_files(server, supports_ranges, later_content):
    server.supports_ranges, server.stop_offset = supports_ranges, len(ARCHIVE) // 2
    assert_download_fails(server, "connection failed")
    server.files["a.tar"], server.stop_offset = later_content, None
    assert download_bytes(server) == later_content


def test_tls_is_verified_and_not_downgraded_by_a_redirect(server, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serve_files({"a.tar": f"{server.url}/a.tar"}, context) as tls_server:
        assert_download_fails(tls_server, "certificate is not trusted")
        authority.cert_pem.write_to_path("ca.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", "ca.pem")
        assert_download_fails(tls_server, "has no TLS")
        tls_server.files["a.tar"] = ARCHIVE
        assert download_bytes(tls_server) == ARCHIVE


def test_a_local_copy_of_a_download_has_the_same_fingerprint(server):
    url = f"{server.url}/a.tar"
    planned_fingerprint = get_url_fingerprint(url)
    download_bytes(server)
    assert (
        get_local_fingerprint(compute_file_digest(OUTPUT_PATH))
        == get_url_fingerprint(url)
        == planned_fingerprint
    )


def test_a_url_that_serves_new_data_gets_a_new_fingerprint(server):
    url = f"{server.url}/a.tar"
    download_bytes(server)
    old_fingerprint = get_url_fingerprint(url)
    OUTPUT_PATH.unlink()
    server.files["a.tar"] = OTHER_ARCHIVE
    with pytest.raises(UserError, match="different data"):
        download_bytes(server)
    assert download_bytes(server) == OTHER_ARCHIVE
    assert (
        get_url_fingerprint(url) == get_local_fingerprint(compute_file_digest(OUTPUT_PATH)) != old_fingerprint
    )
