import pytest


@pytest.fixture
def project(project, monkeypatch):
    """Calls take paths from the working folder."""
    monkeypatch.chdir(project.folder)
    return project
