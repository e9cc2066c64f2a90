"""`silo doctor`: one finding for each thing that can keep a silo from training, with its remedy."""

import base64
import http.client
import socket
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from urllib.parse import unquote, urlsplit

from fedkg.errors import FedkgError, RefusedError
from fedkg.transport.address import host_and_port
from fedkg.transport.client import Client
from fedkg.transport.credentials import Credentials
from fedkg.transport.member import MemberClient, approved_addresses, awaiting_approval
from fedkg_crypto.certificates import CLOCK_TOLERANCE
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.admission import least_colluders
from fedkg_silo.budget import budgets, charges_in_words
from fedkg_silo.erasure import a_service_refits
from fedkg_silo.home import Home
from fedkg_silo.intake import Intake

_TIMEOUT_S = 8
_SECOND_COPY_NOTICE_S = 86_400
_SET_CLOCK = "Set this machine's clock, and the coordinator's, by NTP."
# OpenSSL's X509_V_ERR codes.
_NOT_YET_VALID, _EXPIRED, _OTHER_HOST, _OTHER_IP = 9, 10, 62, 64


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str
    remedy: str = ""


class _Problem(Exception):
    """Ends the connection checks, since each depends on the one before."""

    def __init__(self, check: str, detail: object, remedy: str) -> None:
        self.finding = Finding(check, False, str(detail), remedy)


def examine(home: Home) -> Iterator[Finding]:
    try:
        yield from _link(home)
    except _Problem as problem:
        yield problem.finding
    yield from _data(home)
    yield from _budget(home)


def _link(home: Home) -> Iterator[Finding]:
    proxy, patterns = home.policy.proxy, home.policy.follow_moves_to
    if len(approved_addresses(home.credentials(), patterns)) > 1:
        # Follows a move as the agent would. The checks below explain any failure.
        with (
            suppress(FedkgError),
            MemberClient(home.credentials_path, proxy=proxy, patterns=lambda: patterns) as client,
        ):
            client.keep_current()
    credentials = home.credentials()
    if address := awaiting_approval(credentials, patterns):
        remedy = f"Confirm it with an admin, allow it in the firewall, and run `fedkg silo move {address}`."
        yield Finding("move", False, f"the coordinator has announced the address {address}", remedy)
    host, port = host_and_port(credentials.address)
    with (yield from _through(proxy, host, port) if proxy else _dial(host, port)) as connection:
        _shake_hands(connection, host, credentials)
    yield Finding("tls", True, "the server's certificate is from this federation's authority")
    description = _describe(credentials, proxy)
    yield Finding(
        "certificate", True, f"valid until {credentials.own.expires:%Y-%m-%d %H:%M} UTC, not revoked"
    )
    yield Finding("version", True, "both sides speak the same protocol")
    skew = time.time() - description.time
    close = abs(skew) < CLOCK_TOLERANCE.total_seconds() / 2
    yield Finding("clock", close, f"{skew:+.0f} s from the coordinator's", "" if close else _SET_CLOCK)
    yield _roster(home, description)


def _dial(host: str, port: int, *, check: str = "tcp") -> Generator[Finding, None, socket.socket]:
    try:
        socket.getaddrinfo(host, port)
    except (socket.gaierror, UnicodeError) as error:
        raise _Problem("dns", f"{host}: {error}", "Check the name and this machine's resolver.") from None
    yield Finding("dns", True, f"{host} resolves")
    try:
        connection = socket.create_connection((host, port), _TIMEOUT_S)
    except OSError as error:
        remedy = (
            "Check `proxy` in the policy, and that the proxy runs."
            if check == "proxy"
            else "Check that the coordinator runs and the firewall allows this, or set `proxy` in the policy."
        )
        raise _Problem(check, f"{host}:{port}: {error}", remedy) from None
    yield Finding("tcp", True, f"{host}:{port} accepts connections")
    return connection


def _through(proxy: str, host: str, port: int) -> Generator[Finding, None, socket.socket]:
    url = urlsplit(proxy)
    (yield from _dial(url.hostname or "", url.port or 80, check="proxy")).close()
    login = base64.b64encode(unquote(f"{url.username}:{url.password}").encode()).decode()
    tunnel = http.client.HTTPConnection(url.hostname or "", url.port, _TIMEOUT_S)
    tunnel.set_tunnel(host, port, {"Proxy-Authorization": f"Basic {login}"} if url.username else {})
    try:
        tunnel.connect()
    except (OSError, http.client.HTTPException) as error:
        raise _Problem("proxy", error, f"Ask for the proxy to allow CONNECT to {host}:{port}.") from None
    yield Finding("proxy", True, f"it tunnels to {host}:{port}")
    return tunnel.sock


def _shake_hands(connection: socket.socket, host: str, credentials: Credentials) -> None:
    """In TLS 1.3 a client sees the server's certificate before it must show its own."""
    context = ssl.create_default_context(cadata=credentials.authority)
    context.set_alpn_protocols(["h2"])
    try:
        context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            raise _Problem("clock", f"the server's {error.verify_message}", _SET_CLOCK) from None
        if error.verify_code in (_OTHER_HOST, _OTHER_IP):
            raise _Problem(
                "tls", error.verify_message, f"Ask the admin to add {host} to `other_names`."
            ) from None
        detail = "the server's certificate is not from this federation: something intercepts TLS"
        remedy = (
            f"Ask for {host} to be exempt from TLS inspection. "
            "If the authority was replaced while this silo was off, join with a new invitation."
        )
        raise _Problem("tls", detail, remedy) from None
    except OSError as error:
        raise _Problem(
            "tls", error, "Check that the port is the coordinator's, with nothing ending TLS before it."
        ) from None


def _describe(credentials: Credentials, proxy: str | None) -> wire.Description:
    try:
        with Client(credentials, proxy=proxy) as client:
            return client.describe()
    except RefusedError as error:
        if str(error).startswith("version mismatch"):
            raise _Problem(
                "version", error, "Install the release of fedkg that the coordinator runs."
            ) from None
        check = "revocation" if "revoked" in str(error) else "certificate"
        raise _Problem(
            check, error, "Ask an admin for a new invitation, and run `fedkg silo join` with it."
        ) from None
    except FedkgError as error:
        raise _Problem("coordinator", error, "Show this to an admin.") from None


def _roster(home: Home, description: wire.Description) -> Finding:
    trusted = {home.identity_key.identity.fingerprint, *home.registry.now().trusted}
    strangers = [
        silo.name for silo in description.silos if Identity(silo.identity).fingerprint not in trusted
    ]
    if strangers:
        # Their fingerprints are not shown: one copied from the coordinator would prove nothing.
        remedy = "Ask their operators for their fingerprints, and run `fedkg silo trust`."
        return Finding("roster", False, f"not trusted: {', '.join(strangers)}", remedy)
    if len(description.silos) < home.policy.least_cohort:
        detail = (
            f"{len(description.silos)} silos have joined, and the policy asks for {home.policy.least_cohort}"
        )
        return Finding("roster", False, detail, "Wait for more, or lower `least_cohort` in the policy.")
    if (floor := least_colluders(home)) > 1 and len(description.silos) < floor + 2:
        detail = f"{len(description.silos)} silos have joined, and its floor of c = {floor} needs {floor + 2}"
        remedy = "Wait for more, withdraw trust from silos that have left, or lower `least_colluders`."
        return Finding("roster", False, detail, remedy)
    return Finding("roster", True, f"all {len(description.silos)} silos are trusted")


def _data(home: Home) -> Iterator[Finding]:
    registered = home.registry.now().datasets.values()
    if not registered:
        yield Finding("data", False, "none is registered", "Run `fedkg silo join --data FILE`.")
    for dataset in registered:
        try:
            Intake(home, dataset.name).read(strict=True)
            yield Finding("data", True, f"{dataset.name}: {dataset.path} reads cleanly")
        except FedkgError as error:
            remedy = (
                "Mend the file or, if its format changed, run `fedkg silo join --data FILE` again. "
                f"If it is retired, run `fedkg silo remove {dataset.name}`."
            )
            yield Finding("data", False, f"{dataset.name}: {error}", remedy)
        if pending := dataset.pending_erasures:
            detail = f"{dataset.name}: its models have waited for a refit since {pending[0].time}"
            attended = a_service_refits(home, dataset.name)
            yield Finding("erasure", attended, detail, "" if attended else "Run `fedkg silo refresh`.")


def _budget(home: Home) -> Iterator[Finding]:
    try:
        home.database.check()
        found = budgets(home)
    except FedkgError as error:
        yield Finding(
            "ledger", False, str(error), "Move the silo's folder away, and run `fedkg silo restore`."
        )
        return
    for charge, words in zip(home.ledger.charges(), charges_in_words(home), strict=True):
        ok = not charge.second_copy or time.time() - charge.time > _SECOND_COPY_NOTICE_S
        yield Finding("record", ok, words, "" if ok else "Stop one copy for good, and restart the other.")
    for budget in found:
        detail = (
            f"{budget.dataset}: {budget.units_able_to_pay:,} of {budget.units:,} users or series can pay for "
            f"a job at epsilon {budget.job_epsilon:.3g}, and the yearly limit allows "
            f"{budget.jobs_left_this_year:,} (delta {budget.delta:g}, unit: {budget.unit}, c: the job's)"
        )
        # A monthly schedule that uses the whole yearly limit has room again by its next run.
        soon = budget.next_expiry and date.fromisoformat(budget.next_expiry) <= date.today() + timedelta(31)
        ok = bool(budget.jobs_left_this_year or soon) and 5 * budget.units_able_to_pay >= budget.units
        remedy = (
            "See `fedkg silo budget`. Ask the admin for smaller jobs, or to cancel unended ones. "
            "`fedkg silo refresh` costs nothing."
        )
        yield Finding("budget", ok, detail, "" if ok else remedy)
