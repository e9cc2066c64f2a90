"""What operators type and pass around: invitations, keys, fingerprints, addresses, policies, settings, cron.

Each is understood or refused in one line, and settings that were written read back the same.
"""

import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from fedkg.engine.spec import JobRequest, JobSpec
from fedkg.errors import FedkgError
from fedkg.privacy.accounting import cost_of, guarantee_of
from fedkg.service.settings import toml_value
from fedkg.storage.files import write_private
from fedkg.transport.credentials import Credentials
from fedkg_cli.job_options import assignments
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_coordinator.timetable import first_run
from fedkg_crypto.certificates import Authority, Certificate, Role, Subject, TlsKey
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.identity import IdentityKey, parse_fingerprint
from fedkg_silo.policy import Policy
from fuzz.cases import as_bytes, building, edit, edit_pem, resolved
from fuzz.samples import SALES_SETTINGS
from stand_ins import credentials_from

HOUR = timedelta(hours=1)
SUBJECT = Subject("a", Role.INVITATION, "1")
POLICY = {
    "epsilon_per_job": 4.0,
    "epsilon_total": 8.0,
    "delta": 1e-6,
    "least_cohort": 3,
    "tasks": ["poi"],
    "approve_jobs": True,
    "hours": ["22:00-06:00"],
    "timezone": "Europe/Paris",
    "proxy": "http://user:word@proxy:3128",
}
HUB = {"address": "hub.example:8443", "other_names": ["::1", "hub"], "listen": "[::]:1", "keep_models": 2}


class Target:
    def __init__(self, folder):
        self.path, self.authority, self.key = folder / "file", Authority.generate(), TlsKey()
        invitation = credentials_from(self.authority, SUBJECT)
        texts = invitation.model_dump(include={"authority", "certificate", "key"})
        texts |= {"request": self.key.signing_request(), "identity": IdentityKey.generate().to_pem()}
        self.known = {f"${name}": text.encode() for name, text in texts.items()}

    def seeds(self):
        pems = {name: edit_pem(f"${name}") for name in ("authority", "certificate", "key")}
        invitation = {"format": 1, "address": "[::1]:8443", **pems}
        request = {"task": "sales", "epsilon": 1.0, "delta": 1e-6, "groups": 2, "settings": SALES_SETTINGS}
        texts = [
            *(
                ("invitation", invitation | {name: edit_pem(f"${name}", [at, 1, "\1"])})
                for name in pems
                for at in (12, 100)
            ),
            ("invitation", invitation),
            ("invitation", edit(invitation)),
            ("certificate", edit_pem("$certificate", [150, 1, "\1"])),
            ("signing_request", edit_pem("$request", [30, 0, ""])),
            ("identity", edit_pem("$identity", [9, 0, ""])),
            ("fingerprint", "abcd-efgh-ijkl-mnop-qrst-uvwx-yz23-4567"),
            ("assignment", 'hours=["22:00-06:00"]'),
            ("assignment", "epsilon_total = 1_0.5e0"),
            ("job", request),
            ("job", request | {"task": "poi", "colluders": 2, "settings": {"rounds": 2, "stgan": False}}),
            *(("cron", f"{cron} Europe/Paris") for cron in ("0 2 * * mon", "*/5 1-3,7 L jan-dec 5#2")),
        ]
        seeds = [{"kind": kind, "text": text} for kind, text in texts]
        for kind, values in ("policy", POLICY), ("hub", HUB):
            seeds += [{"kind": kind, "toml": values}, {"kind": kind, "text": _toml(values)}]
        return seeds

    def check(self, case):
        with building():
            use = getattr(self, f"_use_{case['kind']}")
            text = _toml(resolved(case["toml"], {})) if "toml" in case else case["text"]
            data = as_bytes(text, self.known)
        self.path.write_bytes(data)
        with suppress(FedkgError, SecurityError):
            # Bytes on a command line that are not UTF-8 reach Python as surrogates.
            typed = case["kind"] in ("fingerprint", "assignment")
            use(data.decode(errors="surrogateescape" if typed else "replace"))

    def _use_invitation(self, _):
        invitation = Credentials.read(self.path)
        invitation.check_not_expired()
        assert invitation.own.subject == SUBJECT

    def _use_certificate(self, text):
        certificate = Certificate(text)
        assert certificate.subject and certificate.expires

    def _use_signing_request(self, text):
        issued = self.authority.issue_client(text, SUBJECT, HOUR)
        assert issued.subject == SUBJECT

    def _use_identity(self, text):
        key = IdentityKey.from_pem(text)
        key.identity.verify(key.sign(b""), b"")

    def _use_fingerprint(self, text):
        assert parse_fingerprint(parse_fingerprint(text)).isascii()

    def _use_assignment(self, text):
        self._check_written(Policy.parse(assignments([text], "--policy")))

    def _use_job(self, text):
        request = JobRequest.parse(text)
        spec = request.fix(number=1, cost=cost_of(request.epsilon, request.delta), public=b"", roster_size=3)
        assert JobSpec.from_bytes(spec.to_bytes()) == spec
        assert guarantee_of(spec, spec.cost_of(spec.steps)).epsilon <= request.epsilon * (1 + 1e-6)

    def _use_cron(self, text):
        cron, _, zone = text.rpartition(" ")
        now = time.time()
        assert first_run(cron, zone, now) > now

    def _use_policy(self, _):
        policy = Policy.from_file(self.path)
        policy.is_open(datetime.now(UTC))
        assert cost_of(policy.epsilon_total, policy.delta) > 0
        self._check_written(policy)

    def _use_hub(self, _):
        settings = CoordinatorSettings.from_file(self.path)
        self.authority.issue_server(self.key, settings.certificate_names, settings.certificate_lifetime)
        self._check_written(settings)

    def _check_written(self, settings):
        write_private(self.path, settings.to_toml())
        try:
            assert type(settings).from_file(self.path) == settings
        except FedkgError as error:
            raise AssertionError("settings that were written cannot be read") from error


def _toml(values):
    return "".join(f"{name} = {toml_value(value)}\n" for name, value in values.items())
