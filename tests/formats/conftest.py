import shutil

import pytest

from fuzz.project import write_project


@pytest.fixture(scope="session")
def pristine_project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(pristine_project, tmp_path):
    """A folder with one small valid file of every kind. `fuzz.targets` knows how to read each."""
    return shutil.copytree(pristine_project, tmp_path / "my données (2)")
