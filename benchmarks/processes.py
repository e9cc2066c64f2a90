"""What a running process has used, from Linux's /proc."""

import os
import re
from contextlib import suppress
from pathlib import Path


def cpu_s(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def gigabytes(field, pid="self"):
    """`field` is VmHWM for the peak, or VmRSS for the present."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e9


def descendants():
    """This process's, by id, with the CPU seconds of each and of the children that it has waited for."""
    stats = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stats[int(file.parent.name)] = file.read_text().rpartition(")")[2].split()
    family = [os.getpid()]
    for parent in family:
        family.extend(pid for pid, fields in stats.items() if int(fields[1]) == parent)
    return {pid: sum(map(int, stats[pid][11:15])) / os.sysconf("SC_CLK_TCK") for pid in family[1:]}
