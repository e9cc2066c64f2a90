"""Bad input gives one line that names the cause and a stable exit code, and changes nothing."""

import gc
import json
import subprocess
import sys

import pytest

from fedkg_cli.main import main
from fedkg_coordinator.home import Home
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_crypto.certificates import Authority, Role, Subject
from stand_ins import StandInCoordinator, credentials_from


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The working folder of a machine with a silo and a coordinator, neither of them running."""
    StandInCoordinator(tmp_path, ["silo", "other"])
    Home.create(tmp_path / "coordinator", CoordinatorSettings(address="127.0.0.1:1"))
    invitation = credentials_from(Authority.generate(), Subject("new", Role.INVITATION, "1"))
    invitation.write(tmp_path / "good.invitation")
    torn = invitation.model_dump() | {"certificate": invitation.certificate[:200]}
    (tmp_path / "torn.invitation").write_text(json.dumps(torn))
    (tmp_path / "junk").write_bytes(b"\xff[not = anything")
    (tmp_path / "headless.csv").write_text("user_id,poi_id\n1,2\n")
    gc.collect()  # Closes the databases, so that their files settle.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDKG_HOME", str(tmp_path))
    monkeypatch.setenv("FEDKG_WAIT_S", "0")
    return tmp_path


def state(folder):
    return {
        p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and not p.name.endswith(("-shm", "-wal"))
    }


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("simulate maps --data data --out out", 2, "unknown task"),
        ("simulate poi --data nowhere --out out", 2, "holds no tables"),
        ("simulate poi --data data --out out --method magic", 2, "unknown method"),
        ("simulate poi --data data --out out --epsilon 0", 2, "epsilon"),
        ("simulate poi --data data --out out --epsilon nan", 2, "epsilon"),
        ("simulate poi --data data --out out --set roundz=3", 2, "roundz"),
        ("simulate poi --data data --out out --settings junk", 2, "cannot read junk"),
        ("recommend data --history junk --requests junk", 2, "not a model's folder"),
        ("coordinator init", 5, "never replaced"),
        ("coordinator init --home new --address nowhere", 2, "HOST:PORT"),
        ("coordinator restore junk --home new", 2, "not a sound backup"),
        ("admin jobs", 4, "no service from 127.0.0.1:1"),
        ("admin jobs --home new", 5, "admin join"),
        ("admin submit poi", 2, "needs --catalog"),
        ("admin submit poi --catalog headless.csv", 2, "latitude"),
        ("admin submit sales --at tomorrow", 2, "--at tomorrow"),
        (
            "admin submit sales --delta 0.5 --groups 0",
            2,
            "delta: Input should be less than or equal to 0.001; groups",
        ),
        ("silo join junk --home new", 2, "junk: Invalid JSON"),
        ("silo join torn.invitation --home new", 2, "certificate is not in PEM form"),
        ("silo join silo/credentials.json --home new", 2, "not an invitation"),
        ("silo join good.invitation --home new --data headless.csv", 2, "timestamp"),
        ("silo join good.invitation --home new --policy epsilon_totl=3", 2, "epsilon_totl"),
        ("silo join good.invitation --home new", 4, "no service from"),
        ("silo join --data data/silos/other.csv --dataset ../up", 2, "cannot be a name"),
        ("silo trust aaaa-aaaa-aaaa-aaaa-aaaa-aaaa-aaaa-aaaa 1234", 2, "'1234' is not a fingerprint"),
        ("silo budget --home new", 5, "silo join"),
        ("silo refresh", 2, "no job on poi has finished"),
        ("silo approve 0123", 2, "no job with the id"),
    ],
)
def test_one_line_names_the_cause(machine, monkeypatch, capsys, command, code, cause):
    before = state(machine)
    monkeypatch.setattr(sys, "argv", ["fedkg", *command.split()])
    with pytest.raises(SystemExit) as stop:
        main()
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (code, "")
    assert printed.err.startswith("error: ") and printed.err.count("\n") == 1 and cause in printed.err
    assert state(machine) == before


@pytest.mark.parametrize(
    ("side", "file", "code", "cause"),
    [
        ("silo", "silo/policy.toml", 2, "policy.toml"),
        ("silo", "silo/ledger.sqlite", 5, "ledger"),
        ("coordinator", "coordinator/coordinator.toml", 2, "coordinator.toml"),
    ],
)
def test_a_service_does_not_start_on_a_damaged_file(machine, side, file, code, cause):
    for path in machine.glob(f"{file}*"):
        path.unlink()
    (machine / file).write_bytes(b"= junk" * 1000)
    done = subprocess.run(
        [sys.executable, "-m", "fedkg_cli", side, "run"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == code
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1 and cause in done.stderr


@pytest.mark.parametrize("command", ["--help", "admin jobs", "admin submit poi --catalog data/catalog.csv"])
def test_help_and_admin_commands_load_no_torch(machine, command):
    words = [sys.executable, "-X", "importtime", "-m", "fedkg_cli", *command.split()]
    imports = subprocess.run(words, capture_output=True, text=True, timeout=120).stderr
    assert "typer" in imports and "torch" not in imports
