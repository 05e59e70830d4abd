import pytest

from tests.bundle.stored import copy_of
from tests.pipelines.commands import Project


@pytest.fixture
def project(tmp_path):
    """With the three stored bundles as its artifacts."""
    project = Project(tmp_path)
    copy_of("", project.artifacts)
    return project
