"""The last release's source and manual, from the repository's history."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

COMMIT = "500c33a"


def check_out(folder):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no history with the commit {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def environment_of(tree):
    """Makes Python import that tree's packages, and not the installed ones or the current folder's."""
    folders = (tree / name for name in ("", "cli", "coordinator", "crypto", "proto", "silo_agent"))
    return {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONSAFEPATH": "1"}
