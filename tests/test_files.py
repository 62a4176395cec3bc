"""Temporary names of atomic writes."""

import pytest
from voxmake.utils.files import get_final_path, get_temp_path, list_temp_files


@pytest.mark.parametrize("name", ["0123abcd", "corpus.tar.gz", ".origin", "notes.draft"])
def test_temp_path_is_listed_and_maps_back_to_its_final_path(tmp_path, name):
    path = tmp_path / name
    temp_path = get_temp_path(path)
    path.touch()
    temp_path.touch()
    assert list_temp_files(tmp_path) == [temp_path]
    assert get_final_path(temp_path) == path
