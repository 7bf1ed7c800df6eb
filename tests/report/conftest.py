import pytest

from tests.support.projects import git


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """An empty repository, which is the working directory."""
    git(tmp_path, "init")
    monkeypatch.chdir(tmp_path)
    return tmp_path
