"""The reader writes nothing, so that no copy of the data can outlive a process that is killed."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.promises

# The process kills itself as the first date is read, when the whole table has been loaded.
SCRIPT = """
import os, sys
from fedkg.tasks.sales.data import lines, tables
lines.read_clock = lambda *_: os.kill(os.getpid(), int(sys.argv[2]))
source = "/dev/stdin"
if sys.argv[1] == "polars":
    import polars
    source = polars.read_csv(sys.stdin.buffer.read(), skip_lines=1)
tables.read(source)
"""


@pytest.mark.parametrize(
    ("source", "stop"), [("pipe", signal.SIGKILL), ("pipe", signal.SIGTERM), ("polars", signal.SIGKILL)]
)
def test_a_killed_reader_leaves_no_copy(tmp_path, source, stop):
    rows = "".join(f'{at},2024-01-13,1,"two\nlines"\n' for at in range(1000))
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, source, str(stop.value)],
        input=f"A title\nseries_id,date,sales,label\n{rows}".encode(),
        env=os.environ | {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)},
        cwd=tmp_path,
        timeout=100,
    )
    assert process.returncode == -stop
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_no_command_can_dump_core():
    script = """
import atexit, resource
from fedkg_cli.main import main
resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
atexit.register(lambda: print(resource.getrlimit(resource.RLIMIT_CORE)))
main()
"""
    shown = subprocess.check_output([sys.executable, "-c", script, "silo", "--help"], text=True, timeout=100)
    assert shown.endswith("(0, 0)\n")
