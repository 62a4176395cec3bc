"""How the tests find outside data."""

import pytest
import support
from support import get_data_path


def test_data_is_found_in_the_data_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "DATA_DIRECTORY", tmp_path)
    (tmp_path / "an4.tar.gz").touch()
    assert get_data_path("an4.tar.gz") == tmp_path / "an4.tar.gz"


@pytest.mark.parametrize("is_variable_set", [False, True])
@pytest.mark.parametrize(("ci", "expected"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_missing_data_skips_with_its_source_and_fails_in_ci(
    tmp_path, monkeypatch, is_variable_set, ci, expected
):
    monkeypatch.setattr(support, "DATA_DIRECTORY", tmp_path if is_variable_set else None)
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        get_data_path("an4.tar.gz")
    assert raised.type is expected
    assert "$VOXMAKE_DATA/an4.tar.gz" in str(raised.value) and "cmusphinx/an4" in str(raised.value)
