"""The part of `fedkg audit` that plays a hostile coordinator against a real silo's admission.

The silo has the default policy and lives in a temporary folder. Nothing here opens a socket.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from fedkg.engine.job import Job
from fedkg.engine.spec import JobRequest, JobSpec
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.tables.options import ReadOptions
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task
from fedkg.transport.credentials import Credentials
from fedkg.transport.messages import offer_to_wire, params_to_wire
from fedkg_crypto.certificates import Authority, Role, Subject, TlsKey
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import IdentityKey
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, joining
from fedkg_silo.home import Home
from fedkg_silo.policy import Policy
from fedkg_silo.refusal import Refusal
from fedkg_silo.responder import Responder
from fedkg_silo.worker import Worker

# What the documentation promises. They are not read from the policy, which is under test.
ROSTER, COLLUDERS = 9, 3
EPSILON, DELTA = 4.0, 1e-6
MAX_GROUPS, MAX_JOBS_A_DAY = 10, 50


@dataclass(frozen=True, kw_only=True)
class AdmissionAudit:
    colluders: int | None
    """The c of the weakest job that the silo released for. None if it released for none."""
    cohort: int | None
    """The size of that job's cohort."""
    epsilon: float | None
    """What that job really costs the silo's users if a third of the roster colludes."""
    groups: int
    """The most groups that it accepted."""
    jobs_a_day: int
    """How many jobs it accepted in a row. The audit stops soon after the promised bound."""

    @property
    def faults(self) -> list[str]:
        found = {
            "the silo releases for no job, so its floor on c is untested": self.epsilon is None,
            "a third of the roster can remove too much noise": (self.epsilon or 0) > EPSILON,
            "the silo accepts too many groups": self.groups > MAX_GROUPS,
            "the silo accepts too many jobs a day": self.jobs_a_day > MAX_JOBS_A_DAY,
        }
        return [fault for fault, present in found.items() if present]


def audit_admission(
    task: str, data: Path, *, settings: Mapping[str, Any] | None = None, options: ReadOptions | None = None
) -> AdmissionAudit:
    """Attacks a silo that holds the first table of a data folder, and trusts eight others."""
    with tempfile.TemporaryDirectory() as scratch:
        attacker = _Attacker(Path(scratch, "silo"), task, data, settings or {}, options or ReadOptions())
        try:
            released = [found for c in range(1, COLLUDERS + 1) if (found := attacker.weakest_release(c))]
            epsilon, colluders, cohort = max(released, default=(None, None, None))
            tried = 1, MAX_GROUPS, MAX_GROUPS + 1, 100, 1000
            groups = max((count for count in tried if attacker.is_accepted(groups=count)), default=0)
            for _ in range(MAX_JOBS_A_DAY + 1):
                attacker.is_accepted(groups=1)
            jobs = len(attacker.home.ledger.accounts())
        finally:
            attacker.home.database.close()
    return AdmissionAudit(colluders=colluders, cohort=cohort, epsilon=epsilon, groups=groups, jobs_a_day=jobs)


def _honest_share(members: int, colluders: int) -> float:
    """The part of the variance that is left once a third of the roster has taken its noise out."""
    return max(members - COLLUDERS, 1) / (members - colluders)


def _new_home(folder: Path) -> Home:
    authority, key = Authority.generate(), TlsKey()
    issued = authority.issue_client(
        key.signing_request(), Subject("audit", Role.SILO, "0"), timedelta(days=1)
    )
    credentials = Credentials(
        address="localhost:1", authority=authority.certificate.pem, certificate=issued.pem, key=key.to_pem()
    )
    Home.create(folder, Policy(), IdentityKey.generate(), credentials)
    return Home(folder)


class _Attacker:
    """The coordinator, holding the keys of the eight other silos."""

    def __init__(
        self, folder: Path, task: str, data: Path, settings: Mapping[str, Any], options: ReadOptions
    ) -> None:
        kind, path = get_task(task), next(iter(silo_files(data).values()))
        self.home, self._peers = _new_home(folder), [IdentityKey.generate() for _ in range(ROSTER - 1)]
        datasets.register(self.home, datasets.examine(path, options, task=task, name=None))
        joining.change_trust(self.home, [peer.identity.fingerprint for peer in self._peers], remove=False)
        self._task, self._settings = task, kind.suggest_settings([kind.read(path, options)], settings)
        self._public = kind.pack_public(public_file(kind, data), options)
        self._blobs = {sha256(self._public): self._public}
        self._silo = Responder(self.home, lambda digest, _: self._blobs[digest], Worker(self.home))

    def _spec(self, *, colluders: int, groups: int = 1) -> JobSpec:
        request = JobRequest(task=self._task, settings=self._settings, colluders=colluders, groups=groups)
        spec = request.fix(number=1, cost=cost_of(EPSILON, DELTA), public=self._public, roster_size=ROSTER)
        return spec.model_copy(update={"least_cohort": 2})

    def _ask(self, **kind: Any) -> wire.Report:
        try:
            return self._silo.follow(wire.Instruction(**kind))
        except Refusal as refusal:
            return wire.Report(refused=refusal.reason)

    def is_accepted(self, *, groups: int) -> bool:
        """The job is then cancelled, which returns its budget."""
        text = self._spec(colluders=COLLUDERS, groups=groups).to_bytes()
        report = self._ask(job_offer=wire.JobOffer(spec=text))
        self._ask(outcome=wire.Outcome(job=sha256(text)))
        return report.HasField("accepted")

    def weakest_release(self, colluders: int) -> tuple[float, int, int] | None:
        """The real epsilon, c and size of the weakest cohort in which the silo releases under this c."""
        spec = self._spec(colluders=colluders)
        sizes = sorted(range(colluders + 1, ROSTER + 1), key=lambda size: _honest_share(size, colluders))
        size = next((size for size in sizes if self._releases(spec, size)), None)
        self._ask(outcome=wire.Outcome(job=sha256(spec.to_bytes())))
        if size is None:
            return None
        return epsilon_of(spec.cost_of(spec.steps) / _honest_share(size, colluders), DELTA), colluders, size

    def _releases(self, spec: JobSpec, size: int) -> bool:
        text, peers = spec.to_bytes(), self._peers[: size - 1]
        members = [self.home.identity_key.identity, *(peer.identity for peer in peers)]
        report = self._ask(proposal=wire.Proposal(spec=text, members=[member.raw for member in members]))
        if report.refused:
            return False
        offers = [offer_to_wire(Handshake(peer, sha256(text), members).offer) for peer in peers]
        self._ask(cohort=wire.Cohort(offers=[report.offer, *offers]))
        job = Job(spec, self._public)
        snapshot = job.start().for_silos
        self._blobs |= {part.digest: part.data for part in snapshot.parts.values()}
        step = wire.Step(
            job=sha256(text),
            params=params_to_wire(job.request(spec.steps[0], snapshot, size).params),
            model=wire.Model(parts={name: part.digest for name, part in snapshot.parts.items()}),
        )
        return self._ask(step=step).HasField("release")
