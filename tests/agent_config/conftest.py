import pytest


@pytest.fixture
def notes_path(tmp_path):
    """Return the path of the file that the client is asked to write, in an empty directory."""
    (tmp_path / "project").mkdir()
    return tmp_path / "project/notes.txt"
