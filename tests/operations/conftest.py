import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress

import pytest

from federations import wait_for
from fedkg.transport.address import host_and_port


def accepts(address):
    with suppress(OSError), socket.create_connection(host_and_port(address), 1):
        return True


@pytest.fixture
def start_proxy(federation, tmp_path):
    """Debian's tinyproxy, letting through CONNECT only to the targets' ports."""
    assert shutil.which("tinyproxy"), "install Debian's tinyproxy-bin"
    started = []

    def start(*targets):
        address, settings = federation.free_address(), tmp_path / f"tinyproxy-{len(started)}.conf"
        lines = [
            f"Port {host_and_port(address)[1]}",
            "Listen 127.0.0.1",
            "BasicAuth silo secret",
            "Timeout 600",
        ]
        lines += [f"ConnectPort {host_and_port(target)[1]}" for target in targets]
        settings.write_text("\n".join([*lines, ""]))
        with (tmp_path / "tinyproxy.log").open("a") as log:
            started.append(subprocess.Popen(["tinyproxy", "-d", "-c", settings], stdout=log, stderr=log))
        wait_for(lambda: accepts(address))
        return f"http://silo:secret@{address}"

    yield start
    for proxy in started:
        proxy.kill()
        proxy.wait()


class Cable:
    """A slow link from one loopback port to another, which can be cut."""

    def __init__(self, near, far, delay):
        self.far, self.delay, self.whole, self.sockets = host_and_port(far), delay, True, []
        self.listener = socket.create_server(host_and_port(near))
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                try:
                    far = socket.create_connection(self.far) if self.whole else None
                except OSError:
                    far = None
                if far is None:
                    near.close()
                    continue
                self.sockets += [near, far]
                for ends in (near, far), (far, near):
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                time.sleep(self.delay)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.whole = False
        while self.sockets:
            with suppress(OSError), self.sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def cable(federation):
    """The coordinator must listen at `cable.behind`; silos dial the federation's address."""
    behind = federation.free_address()
    cable = Cable(federation.address, behind, delay=0.1)
    cable.behind = behind
    yield cable
    cable.listener.shutdown(socket.SHUT_RDWR)
    cable.listener.close()
    cable.cut()
