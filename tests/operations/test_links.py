"""Certificates, proxies and broken links, with real processes."""

import ssl
import threading
import time
from datetime import UTC, datetime, timedelta
from socket import create_server

import pytest

from federations import QUICK, wait_for
from fedkg.errors import FedkgError
from fedkg.transport import client
from fedkg.transport.address import host_and_port
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator.home import Home
from fedkg_crypto.certificates import Authority, TlsKey
from fedkg_silo import doctor
from fedkg_silo.id_space import IdSpace
from stand_ins import credentials_from, set_policy

pytestmark = pytest.mark.operations

LIFETIME_S = 24


def test_a_job_runs_through_certificate_lifetimes_a_proxy_and_a_cut_link(
    federation, cable, start_proxy, tmp_path
):
    # The environment's proxy must not be used, and its exceptions must not apply.
    federation.environment |= {"https_proxy": f"http://{federation.free_address()}", "no_proxy": "127.0.0.1"}
    init = ["--listen", cable.behind, "--certificate-lifetime", LIFETIME_S]
    federation.set_up("abc", init=init, policy=[f"proxy={start_proxy(federation.address)}"])
    number = federation.submit("--rounds", 40, *QUICK)
    federation.wait_for_job(number, lambda job: job.steps_done > 10)
    began = time.monotonic()
    for _ in range(2):
        cable.cut()
        time.sleep(3)
        cable.whole, done = True, federation.job(number).steps_done
        federation.wait_for_job(number, lambda job, done=done: job.steps_done > done + 10)
    job = federation.finish(number, timeout=600)

    assert time.monotonic() - began > 2.5 * LIFETIME_S
    assert job.steps_lost == 0 and {each.steps for each in job.attendance} == {job.steps}
    assert (tmp_path / "tinyproxy.log").read_text().count("CONNECT 127.0.0.1") > 20
    for name in "abc":
        log = federation.log(name).read_text()
        assert log.count("renewed the certificate") >= 6 and log.count('"disconnected"') >= 2
        assert len(federation.events(name, "release")) == job.steps


def test_a_silo_comes_back_from_an_expired_certificate_and_a_lost_key_with_its_ledger(federation):
    federation.set_up("abc")
    federation.finish(federation.submit("--rounds", 1, *QUICK))
    silo, invitation = federation.silo("a"), federation.folder / "again.invitation"
    assert federation.stop("a") == 0
    spent, authority = silo.ledger.spent("poi"), Home(federation.home(COORDINATOR) / "coordinator").authority
    expired = credentials_from(
        authority, silo.credentials().own.subject, federation.address, timedelta(seconds=-1)
    )
    expired.write(silo.credentials_path)
    with pytest.raises(FedkgError, match=r"expired at .* `fedkg admin invite a`"):
        federation.run("a", "silo", "run", "--metrics", federation.metrics["a"])

    federation.admin("invite", "a", "--out", invitation)
    assert federation.run("a", "silo", "join", invitation).strip() == federation.fingerprints["a"]
    silo.identity_path.unlink()
    federation.admin("invite", "a", "--out", invitation)
    fingerprint = federation.run("a", "silo", "join", invitation).strip()
    assert fingerprint != federation.fingerprints["a"] and silo.ledger.spent("poi") == spent > 0

    federation.start("a")
    number = federation.submit("--rounds", 1, *QUICK)
    federation.wait_for_job(number, lambda job: "a: it is not trusted by b, c" in job.why)
    for name in "bc":
        federation.run(name, "silo", "trust", fingerprint)
    assert {each.steps > 0 for each in federation.finish(number).attendance} == {True}


def intercepting(federation, folder):
    """A server with a certificate for the right host, from another authority."""
    key, address = TlsKey(), federation.free_address()
    certificate = Authority.generate().issue_server(key, ["127.0.0.1"], timedelta(hours=1))
    (folder / "false.pem").write_text(key.to_pem() + certificate.pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "false.pem")
    listener = create_server(host_and_port(address))

    def greet():
        with listener, listener.accept()[0] as connection, pytest.raises(OSError):
            context.wrap_socket(connection, server_side=True)

    threading.Thread(target=greet, daemon=True).start()
    return address


def test_the_doctor_tells_problems_apart(federation, start_proxy, monkeypatch, tmp_path):
    federation.set_up("abc", start=False)
    silo = federation.silo("a")
    good = silo.credentials()

    def problems():
        failed = [finding for finding in doctor.examine(silo) if not finding.ok]
        assert all(finding.remedy for finding in failed)
        return [finding.check for finding in failed]

    assert problems() == []
    # An empty label fails in the resolver's own check, so no query is sent.
    for address, check in [
        ("a..b:1", "dns"),
        (federation.free_address(), "tcp"),
        (intercepting(federation, tmp_path), "tls"),
    ]:
        good.model_copy(update={"address": address}).write(silo.credentials_path)
        assert problems() == [check]
    good.changed(announced_address="127.0.0.1:1").write(silo.credentials_path)
    assert problems() == ["move"]
    good.changed(address=federation.free_address(), next_address=good.address).write(silo.credentials_path)
    assert problems() == [] and silo.credentials().address == good.address
    for proxy, found in [
        (f"http://{federation.free_address()}", ["proxy"]),
        (start_proxy("127.0.0.1:1"), ["proxy"]),
        (start_proxy(federation.address), []),
    ]:
        set_policy(silo, proxy=proxy)
        assert problems() == found
    with monkeypatch.context() as patch:
        patch.setattr(doctor.time, "time", lambda: datetime.now(UTC).timestamp() + 900)
        assert problems() == ["clock"]
    with monkeypatch.context() as patch:
        patch.setattr(client, "_METADATA", ((client.options.PROTOCOL_HEADER, "0"),))
        assert problems() == ["version"]

    federation.run("a", "silo", "trust", "--remove", federation.fingerprints["b"])
    assert problems() == ["roster"]
    federation.admin("revoke", "a")
    assert problems() == ["revocation"]
    (federation.data / "silos/a.csv").write_text("something,else\n1,2\n")
    silo.ledger.reserve(b"job", number=1, space=IdSpace("poi", "user", None), colluders=1, cost=2)
    set_policy(silo, epsilon_total=8)
    assert problems() == ["revocation", "data", "budget"]
    with pytest.raises(FedkgError, match="problems with: revocation, data, budget"):
        federation.run("a", "silo", "doctor")


def test_members_come_and_go_while_a_job_runs_and_a_clean_stop_costs_no_wait(federation):
    federation.set_up("abcde", start=False)
    federation.admin("revoke", "e")
    for name in "abcd":
        federation.start(name)
    number = federation.submit("--rounds", 200, "--set", "steps=25", "--deadline", 3600, *QUICK)
    federation.wait_for_job(number, lambda job: job.steps_done > 5)
    federation.admin("approve", "e")
    federation.start("e")
    federation.wait_for_job(
        number, lambda job: any(each.silo == "e" and each.steps for each in job.attendance)
    )
    federation.admin("revoke", "a")
    assert federation.services.pop("a").wait(60) == 3
    assert federation.stop("b") == 0
    wait_for(lambda: federation.events("c", "release")[-1]["members"] == 3)
    lost = federation.job(number).steps_lost
    assert lost <= 2 and federation.stop(COORDINATOR) == 0
    federation.start(COORDINATOR)
    job = federation.wait_for_job(number, lambda job: job.why == "until the deadline, for b")
    federation.start("b")
    assert federation.wait_for_job(number, lambda now: now.steps_done > job.steps_done + 3).steps_lost == lost
