import os
from pathlib import Path

# Before torch loads. The tests' tensors are small, and many processes share few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from federations import Federation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def federation(tmp_path):
    with Federation(tmp_path) as running:
        yield running


@pytest.fixture(scope="session")
def real_data():
    if "FEDKG_DATA" not in os.environ:
        pytest.skip("FEDKG_DATA is not set")
    return Path(os.environ["FEDKG_DATA"])
