"""What a running process has used, from Linux's /proc."""

import os
import re
from pathlib import Path


def cpu_s(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def gigabytes(field, pid="self"):
    """`field` is VmHWM for the peak, or VmRSS for the present."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e9
