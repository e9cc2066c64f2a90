import importlib
import os
import re
import subprocess
import sys

import pytest

from fedkg.task import installed, registry


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages that only this test, and the processes that it starts, can see."""
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    yield folder
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
    _rescan()
    registry.get_task.cache_clear()


def _rescan():
    importlib.invalidate_caches()
    installed._installed.cache_clear()


@pytest.fixture
def install(site, tmp_path):
    """Builds a package's wheel, and installs that."""

    def run(package):
        pip, wheels = (
            [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"],
            tmp_path / "wheels",
        )
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", wheels], cwd=package, check=True
        )
        subprocess.run(
            [*pip, "install", "--no-index", "--no-deps", "--target", site, *wheels.iterdir()], check=True
        )
        _rescan()

    return run


@pytest.fixture
def register(site, request):
    """Does what installing would, for a module's source that defines `Own`. Gives the task's name."""

    def run(source, name=None):
        name = name or re.sub(r"\W", "_", request.node.name)[-40:].strip("_")
        (site / f"task_{name}.py").write_text(source)
        (metadata := site / f"task_{name}-1.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: task_{name}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[fedkg.tasks]\n{name} = task_{name}:Own\n")
        _rescan()
        return name

    return run


@pytest.fixture
def command(capsys):
    """Runs `fedkg ...` in this process, which has loaded torch already. Gives what it printed."""
    from fedkg_cli.main import make_app

    def run(*words):
        capsys.readouterr()
        make_app(words[0])(list(map(str, words)), standalone_mode=False)
        return capsys.readouterr().out

    return run
