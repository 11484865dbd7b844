"""`v1` holds what the first release stored. Its files never change: a new format gets a folder of its own."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "v1", tmp_path / "v1"))
