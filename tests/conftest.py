import os
import re
from pathlib import Path
from unittest.mock import patch

# Before torch loads. The tests' tensors are small, and many processes share few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings

from federations import Federation
from fedkg_cli.main import make_app
from released import check_out

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# A command gets its flags at import, and `main` would limit them to what its own command line needs.
make_app()


@pytest.fixture(scope="session", autouse=True)
def repeatable_simulations():
    """What `simulate` learns in a test must not vary between runs, and the product's noise takes no seed.

    So it is drawn from NumPy there. Agents, commands in other processes and the audit keep the real noise.
    """
    from fedkg import simulation

    private = simulation._private

    def seeded(*given):
        rng = np.random.default_rng(0)

        def noise(centres, deviation):
            return rng.normal(centres, deviation).round().astype(np.int64)

        with patch("fedkg.privacy.release.rounded_gaussian", noise):
            return private(*given)

    with patch.object(simulation, "_private", seeded):
        yield


@pytest.fixture
def federation(tmp_path):
    with Federation(tmp_path) as running:
        yield running


@pytest.fixture
def run_manual():
    """Runs a page's Python example. Gives the names that it defined, and the page's blocks by language."""

    def run(page):
        text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
        blocks, names = dict(re.findall(r"```(\w+)\n(.*?)```", text, re.S)), {}
        exec(blocks["python"], names)  # noqa: S102
        return names, blocks

    return run


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return check_out(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def real_data():
    if "FEDKG_DATA" not in os.environ:
        pytest.skip("FEDKG_DATA is not set")
    return Path(os.environ["FEDKG_DATA"])
