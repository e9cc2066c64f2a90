"""Keeps one file of the synthetic city, which is the same wherever it is made: city.py FILE DESTINATION."""

import shutil
import sys
import tempfile
from pathlib import Path

from fedkg.tasks.poi.example import write_example

file, destination = sys.argv[1:]
with tempfile.TemporaryDirectory() as scratch:
    write_example(Path(scratch))
    shutil.copyfile(Path(scratch, file), destination)
