import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.promises
def test_membership_shows_without_privacy_and_stays_within_epsilons_limit_with_it(real_data):
    script = Path(__file__).parents[2] / "benchmarks/membership.py"
    printed = subprocess.check_output(
        [sys.executable, script, "--runs=1", "--rounds=1", "--epsilon=4", "--json"]
    )
    auc = {(training, target): value for training, target, value, _ in json.loads(printed)}
    assert auc["no privacy", "released counts"] > 0.9 and auc["no privacy", "synthetic data"] > 0.9
    for target in "released counts", "shared scorer", "synthetic data":
        assert auc["epsilon 4", target] < auc["epsilon 4", "any attack, at most"]
