"""Keeps one file of the synthetic city, which is the same wherever it is made: city.py FILE DESTINATION."""

import shutil
import sys
import tempfile
from pathlib import Path

from fedkg.tasks.poi.demo_data import write_demo_data

file, destination = sys.argv[1:]
with tempfile.TemporaryDirectory() as scratch:
    write_demo_data(Path(scratch))
    shutil.copyfile(Path(scratch, file), destination)
