"""A silo's trust list, audit log and service log, as its operator sees them."""

import json
import subprocess
import sys

import pytest

from fedkg.errors import InputError
from fedkg_cli.display import print_audit
from fedkg_silo.joining import change_trust
from stand_ins import StandInCoordinator

NOISY_SERVICE = """
import logging, threading, warnings
from fedkg.service import logs

with logs.service_log():
    import opacus, numpy
    numpy.zeros(1) / 0
    warnings.warn("two\\nlines")
    logging.getLogger("torch._dynamo").warning("from torch")
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    logs.info("done")
"""


@pytest.fixture
def hub(tmp_path):
    return StandInCoordinator(tmp_path)


def test_trust_is_withdrawn_by_name_from_every_key_that_has_it(hub):
    home = hub.homes["a"]
    b, c, d = (hub.homes[name].identity_key.identity.fingerprint for name in "bcd")
    change_trust(home, [f"west={b}", f"west={c}", f"east={d}"], remove=False)
    with pytest.raises(InputError, match="'wets' is not a fingerprint, nor a name"):
        change_trust(home, ["east", "wets"], remove=True)
    change_trust(home, ["west"], remove=True)
    assert home.registry.now().trusted == {d: "east"}
    change_trust(home, [d], remove=True)
    assert not home.registry.now().trusted


def test_the_audit_log_gives_both_an_entrys_number_and_its_jobs(hub, capsys):
    hub.plan(number=77)
    hub.offer("a")
    print_audit(hub.homes["a"].journal.entries(), [], as_json=True)
    entries = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [entry["number"] for entry in entries] == list(range(1, len(entries) + 1))
    assert [entry["job_number"] for entry in entries if entry["event"] == "accept"] == [77]


def test_whatever_a_library_prints_reaches_the_log_as_json():
    log = subprocess.run([sys.executable, "-c", NOISY_SERVICE], capture_output=True, text=True).stderr
    entries = [json.loads(line) for line in log.splitlines()]
    assert entries[-1]["event"] == "done"
    for text in "invalid value encountered", "two\nlines", "from torch", "ZeroDivisionError":
        assert any(text in entry.get("text", entry["event"]) for entry in entries)
