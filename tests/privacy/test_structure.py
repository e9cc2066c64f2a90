"""Promises that hold by how the code is laid out."""

import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

from federations import write_town

pytestmark = pytest.mark.promises


def test_the_import_rules_hold():
    """They keep the personal track from releases, training without privacy from agents, and pickle out."""
    linter = Path(sys.executable).with_name("lint-imports")
    done = subprocess.run(
        [linter, "--no-cache"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0 and "0 broken" in done.stdout, done.stdout


def test_training_without_privacy_opens_no_socket(tmp_path):
    program = """
import sys, fedkg
events = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and events.append(event))
fedkg.simulate("poi", sys.argv[1], method="pooled", settings={"stgan": False})
print(events, "grpc" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program, write_town(tmp_path, "ab")], text=True)
    assert printed.strip() == "[] False"


def test_no_module_imports_itself_through_others():
    """Imports inside functions count too."""
    graph = grimp.build_graph(
        "fedkg", "fedkg_cli", "fedkg_coordinator", "fedkg_silo", "fedkg_crypto", cache_dir=None
    )
    graphlib.TopologicalSorter(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    ).prepare()
    assert len(graph.modules) > 100
