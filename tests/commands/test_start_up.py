"""A command that neither trains nor reads a table loads none of the libraries that take longest."""

import subprocess
import sys

import pytest

SLOW = {"torch", "scipy", "matplotlib", "lightgbm", "opacus"}


@pytest.mark.parametrize(
    "modules",
    ["fedkg_cli.main; fedkg_cli.main.make_app()", "fedkg_silo.budget, fedkg_silo.doctor, fedkg_silo.backup"],
)
def test_no_slow_library_is_loaded(modules):
    script = f"import sys, {modules}; print(*sys.modules)"
    assert SLOW.isdisjoint(subprocess.check_output([sys.executable, "-c", script], text=True).split())
