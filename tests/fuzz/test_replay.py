"""Every seed, and every case that fuzzing has found, without atheris."""

import importlib
import json
from pathlib import Path

import pytest

FINDINGS = json.loads(Path(__file__).with_name("findings.json").read_text())


@pytest.fixture(scope="module")
def target(request, tmp_path_factory):
    return importlib.import_module(f"fuzz.{request.param}").Target(tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("target", FINDINGS, indirect=True)
def test_seeds(target):
    for seed in target.seeds():
        target.check(seed)


@pytest.mark.parametrize(
    ("target", "case"),
    [
        pytest.param(name, case, id=f"{name}: {what}")
        for name in FINDINGS
        for what, case in FINDINGS[name].items()
    ],
    indirect=["target"],
)
def test_findings(target, case):
    target.check(case)
