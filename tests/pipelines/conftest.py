import pytest

from tests.pipelines.commands import Project
from tests.pipelines.nets import NETS


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("nets.py", NETS)
    return project
