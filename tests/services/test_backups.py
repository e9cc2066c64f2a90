"""Backups are encrypted, open only whole and with their key, and leave no plain copy."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from fedkg.errors import InputError
from fedkg.storage import archive
from fedkg.storage.archive import ArchiveFormat, Passphrase
from fedkg_cli.main import make_app
from fedkg_coordinator.home import Home

FORMAT, PASSPHRASE = ArchiveFormat(kind="silo", version=2), Passphrase("correct horse battery")
MARKER = "a-marker-in-the-store"


def coordinator(*words, **options):
    words = ["coordinator", *map(str, words)]
    return CliRunner().invoke(make_app("coordinator"), words, catch_exceptions=False, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coordinator("init", "--home", "hub")
    home = Home(tmp_path / "hub/coordinator")
    home.journal.append("note", text=MARKER)
    return home


@pytest.fixture
def cheap_key(monkeypatch):
    monkeypatch.setattr(archive, "key_from", lambda text, salt: (salt + text.encode())[:32])


def is_restored(hub, folder):
    restored = Home(hub.folder.parents[1] / folder / "coordinator")
    same = restored.authority.key.to_pem() == hub.authority.key.to_pem()
    return same and any(MARKER in entry.body for entry in restored.journal.entries())


def test_a_backup_is_encrypted_by_default_and_its_key_is_found_or_given(hub, tmp_path):
    said = coordinator("backup", "hub.backup", "--home", "hub").stderr
    stored = (tmp_path / "hub.backup").read_bytes()
    assert "hub/backup.key" in said and not (tmp_path / "hub/backup.key").stat().st_mode & 0o077
    for plain in MARKER, "PRIVATE KEY", "SQLite", (tmp_path / "hub/backup.key").read_text().strip():
        assert plain.encode() not in stored
    coordinator("restore", "hub.backup", "--home", "here")
    shutil.move(tmp_path / "hub/backup.key", tmp_path / "safe")
    with pytest.raises(InputError, match="not on this machine: pass your copy"):
        coordinator("restore", "hub.backup", "--home", "there")
    coordinator("restore", "hub.backup", "--home", "there", "--passphrase-file", "safe")
    assert is_restored(hub, "here") and is_restored(hub, "there")


def test_a_passphrase_is_the_same_from_a_file_the_environment_and_standard_input(hub, tmp_path):
    (tmp_path / "notepad.txt").write_bytes("\ufeffcre\u0300me bru\u0302le\u0301e for two\r\n".encode())
    coordinator("backup", "hub.backup", "--home", "hub", env={"FEDKG_PASSPHRASE": "crème brûlée for two"})
    assert not (tmp_path / "hub/backup.key").exists()
    with pytest.raises(InputError, match="needs its passphrase"):
        coordinator("restore", "hub.backup", "--home", "a")
    with pytest.raises(InputError, match="passphrase is wrong"):
        coordinator("restore", "hub.backup", "--home", "a", env={"FEDKG_PASSPHRASE": "crème brûlée for one"})
    assert not list((tmp_path / "a").iterdir())
    coordinator("restore", "hub.backup", "--home=a", "--passphrase-file=notepad.txt")
    coordinator("restore", "hub.backup", "--home=b", "--passphrase-file=-", input="crème brûlée for two\n")
    assert is_restored(hub, "a") and is_restored(hub, "b")


def test_an_empty_passphrase_is_refused_and_a_backup_never_replaces_its_key(hub):
    with pytest.raises(InputError, match="at least 12"):
        coordinator("backup", "hub.backup", "--home", "hub", env={"FEDKG_PASSPHRASE": ""})
    with pytest.raises(InputError, match="the backups' key"):
        coordinator("backup", "hub/backup.key", "--home", "hub")


def test_any_changed_cut_or_added_byte_is_noticed(tmp_path, cheap_key):
    rng, path = np.random.default_rng(0), tmp_path / "backup"
    files = {"empty": b"", "folder/large": rng.bytes(100_000)}
    with FORMAT.writing(path, PASSPHRASE) as writer:
        for name, data in files.items():
            writer.add(name, data)
    assert FORMAT.extract(path, tmp_path / "out", PASSPHRASE) == 2
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files
    whole = path.read_bytes()
    for at in [*range(0, 200, 3), *rng.integers(len(whole), size=30), len(whole) - 1]:
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole + b"\0":
            path.write_bytes(damaged)
            with pytest.raises(InputError):
                FORMAT.extract(path, tmp_path / "out", PASSPHRASE)


def test_another_kind_a_later_version_and_a_path_outside_are_refused(tmp_path, cheap_key):
    with FORMAT.writing(tmp_path / "backup", PASSPHRASE) as writer:
        writer.add("../outside", b"x")
    for reader, complaint in [
        (ArchiveFormat(kind="coordinator", version=2), "of a silo, not of a coordinator"),
        (ArchiveFormat(kind="silo", version=1), "has format 2"),
        (FORMAT, "outside the destination"),
    ]:
        with pytest.raises(InputError, match=complaint):
            reader.extract(tmp_path / "backup", tmp_path / "out", PASSPHRASE)
    assert not (tmp_path / "outside").exists()


KILLED_HALF_WAY = """
import os, signal, tarfile, fedkg_cli.main
tarfile.TarFile.addfile = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
fedkg_cli.main.main()
"""


def test_a_killed_backup_leaves_no_plain_copy(hub, tmp_path):
    before = set(tmp_path.rglob("*"))
    words = [sys.executable, "-c", KILLED_HALF_WAY, "coordinator", "backup", "hub.backup", "--home=hub"]
    assert subprocess.run(words, env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == -signal.SIGKILL
    left = [path for path in set(tmp_path.rglob("*")) - before if path.is_file()]
    assert left and not any(MARKER.encode() in path.read_bytes() for path in left)
