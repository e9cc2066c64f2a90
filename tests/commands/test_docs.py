"""The manual's links, names and examples are true."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_silo.policy import Policy

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_threat_model_names_tests_that_make_promises_runs():
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "promises"]
    tests = set(re.findall(r"::test_(\w+)", subprocess.check_output(collect, cwd=ROOT, text=True)))
    named = re.findall(r"`([a-z_]{20,})`", (ROOT / "docs/threat-model.md").read_text())
    assert len(named) > 30 and set(named) - tests == set()


def test_the_reference_has_every_setting():
    reference = (ROOT / "docs/settings.md").read_text()
    names = {*Policy.model_fields, *CoordinatorSettings.model_fields} - {"format"}
    assert [name for name in names if f"`{name}`" not in reference] == []
