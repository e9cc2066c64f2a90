import pandas as pd
import pytest

import fedkg
from fedkg.task.registry import get_task


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The synthetic data folder, and its settings."""
    folder = tmp_path_factory.mktemp("tabular")
    return folder, get_task("tabular").write_demo_data(folder)


@pytest.fixture(scope="session")
def run(demo):
    return fedkg.simulate("tabular", demo[0], settings=demo[1])


@pytest.fixture(scope="session")
def north(demo):
    return pd.read_csv(demo[0] / "silos/north.csv")
