import pytest

from tests import tiny


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"))
