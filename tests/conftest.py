import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """Finds a real slide or table by its path under HPC_TEST_DATA."""
    folder = os.environ.get("HPC_TEST_DATA")
    if not folder:
        pytest.skip("HPC_TEST_DATA is not set")

    def find(name):
        path = Path(folder, name).absolute()
        assert path.exists(), f"HPC_TEST_DATA is set, but {path} is missing"
        return path

    return find
