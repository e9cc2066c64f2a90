"""Run in a network namespace of its own: joins it to a second one, and records all that passes between them.

The first holds rank 0 of `ranks_sum.py`. The second tries a wrong key, and then holds rank 1.
"""

import json
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

from federations import wait_for
from fedkg_silo.rank_links import KEY_FILE, make_key

LEADER = "192.0.2.1", 29400
EVERY_PROTOCOL = 3


def rank(machine, out):
    arguments = [str(Path(__file__).with_name("ranks_sum.py")), str(out / str(machine)), "sales"]
    launch = f"launch({arguments}, 1, 2, {machine}, {LEADER})"
    return [sys.executable, "-c", f"from fedkg_silo.rank_launcher import launch; exit({launch})"]


def record(tap, frames):
    while True:
        frames.append(tap.recv(1 << 17))


def main(out):
    # `cat` keeps the second namespace until this process ends, and so closes its input.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes)
    holder.stdout.readline()
    second = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    subprocess.run(
        f"ip link add name first type veth peer name second netns {holder.pid}".split(), check=True
    )
    for prefix, device, address in ([], "first", LEADER[0]), (second, "second", "192.0.2.2"):
        setup = f"ip address add {address}/24 dev {device} && ip link set {device} up && ip link set lo up"
        subprocess.run([*prefix, "sh", "-c", setup], check=True)
    tap, frames = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL)), []
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    tap.bind(("first", 0))
    threading.Thread(target=record, args=(tap, frames), daemon=True).start()

    first = subprocess.Popen(rank(0, out))
    try:
        key = wait_for(lambda: next((out / "0").glob(KEY_FILE), None))
        make_key(out / "1" / KEY_FILE)
        connect = f"connect(*{LEADER}, {str(out / '1' / KEY_FILE)!r}, 1, 2)"
        stranger = [sys.executable, "-c", f"from fedkg_silo.rank_links import connect; {connect}"]
        (out / "stranger").write_bytes(subprocess.run([*second, *stranger], capture_output=True).stderr)
        shutil.copy(key, out / "1")
        subprocess.run([*second, *rank(1, out)], check=True)
        assert first.wait() == 0
    finally:
        first.terminate()
    (out / "traffic").write_bytes(b"".join(frames))
    # The kernel drops frames from a tap that falls behind, so the volume comes from the device's counter.
    [device] = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", "first"]))
    (out / "received").write_text(str(device["stats64"]["rx"]["bytes"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
