"""Requests a second that `fedkg serve` answers for a next-place model, by connections and workers.

The client is a bare asyncio one on the same machine. Prints Markdown.
"""

import argparse
import asyncio
import csv
import json
import tempfile
import time
from itertools import cycle
from pathlib import Path

from processes import cpu_s
from timing import print_table

from fedkg.transport.address import host_and_port
from fedkg_cli.federation import COORDINATOR, LocalFederation


async def answered(address, token, users, connections, seconds):
    bodies, end = cycle(json.dumps({"user_id": user}) for user in users), time.monotonic() + seconds
    head = f"POST /recommend HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n"

    async def ask():
        (reader, writer), count = await asyncio.open_connection(*host_and_port(address)), 0
        while time.monotonic() < end:
            body = next(bodies)
            writer.write(
                f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            text = await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
            assert headers.startswith(b"http/1.1 200"), text
            count += 1
        writer.close()
        return count

    return sum(await asyncio.gather(*(ask() for _ in range(connections))))


def rates(address, token, pid, history, connections, seconds=3):
    """A second of wall time, a second of the server's CPU time, and the busiest worker's part of that."""
    with history.open(newline="") as file:
        users = sorted({row["user_id"] for row in csv.DictReader(file)})
    pids = [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    asyncio.run(answered(address, token, users, connections, seconds))
    before, began = list(map(cpu_s, pids)), time.monotonic()
    count = asyncio.run(answered(address, token, users, connections, seconds))
    wall, cpu = time.monotonic() - began, [cpu_s(each) - was for each, was in zip(pids, before, strict=True)]
    return [f"{count / wall:,.0f}", f"{count / sum(cpu):,.0f}", f"{max(cpu) / sum(cpu):.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("history", type=Path, help="a CSV file with user_id")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    given, rows = parser.parse_args(), []
    for workers in given.workers:
        with tempfile.TemporaryDirectory() as folder, LocalFederation(Path(folder)) as federation:
            address, home = federation.free_address(), federation.home(COORDINATOR)
            home.mkdir()
            words = (
                "serve",
                given.model,
                "--history",
                given.history,
                "--listen",
                address,
                "--workers",
                workers,
            )
            server = federation.services[COORDINATOR] = federation.launch(COORDINATOR, words)
            while "listening" not in federation.log(COORDINATOR).read_text():
                federation.check()
                time.sleep(0.1)
            token = (home / "serve.token").read_text()
            for connections in (1, 32) if workers == 1 else (32,):
                rows.append(
                    [workers, connections, *rates(address, token, server.pid, given.history, connections)]
                )
    print_table(["workers", "connections", "a second", "a CPU second", "the busiest worker's part"], rows)


if __name__ == "__main__":
    main()
