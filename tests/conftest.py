import os
from pathlib import Path

import pytest


@pytest.fixture
def aiter_data():
    folder = os.environ.get("MOEVERIFY_AITER_DATA")
    if not folder:
        pytest.skip("MOEVERIFY_AITER_DATA does not name a folder with aiter's known answers and tables")
    return Path(folder)
