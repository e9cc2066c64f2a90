import os
import subprocess
import sys

from federations import write_town


def test_a_task_that_cannot_be_imported_fails_only_the_commands_that_name_it(tmp_path):
    (installed := tmp_path / "broken-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[fedkg.tasks]\nbroken = no_such_module:Task\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    file = write_town(tmp_path / "data", "ab") / "silos/a.csv"
    poi, broken = (
        subprocess.run(
            [sys.executable, "-m", "fedkg_cli", "data", "check", task, file],
            env=environment,
            capture_output=True,
            text=True,
        )
        for task in ("poi", "broken")
    )
    assert poi.returncode == 0, poi.stderr
    assert broken.returncode == 2 and "Traceback" not in broken.stderr
    assert "the task broken cannot be imported from no_such_module:Task" in broken.stderr
