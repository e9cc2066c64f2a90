"""One side of the protocol played by the test, so that it can misbehave towards the real other side."""

import os
import threading
import time
from dataclasses import replace
from datetime import timedelta

from federations import write_town
from fedkg.engine.job import Job
from fedkg.engine.spec import JobRequest
from fedkg.errors import FedkgError
from fedkg.privacy.accounting import cost_of
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg.transport.client import Client
from fedkg.transport.credentials import Credentials
from fedkg.transport.messages import params_to_wire
from fedkg_crypto.certificates import Authority, Role, Subject, TlsKey
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import IdentityKey
from fedkg_crypto.secure_sum import RunningSum
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, joining
from fedkg_silo.home import Home
from fedkg_silo.policy import Policy
from fedkg_silo.responder import Responder
from fedkg_silo.worker import Worker


def credentials_from(authority, subject, address="127.0.0.1:1", lifetime=timedelta(hours=1), trusting=None):
    key = TlsKey()
    return Credentials(
        address=address,
        authority=(trusting or authority).certificate.pem,
        certificate=authority.issue_client(key.signing_request(), subject, lifetime).pem,
        key=key.to_pem(),
    )


def settle_in(homes, data):
    """Registers each silo's data, and has them all trust each other."""
    for name, home in homes.items():
        datasets.register(
            home, datasets.examine(data / f"silos/{name}.csv", ReadOptions(), task="poi", name=None)
        )
        joining.change_trust(
            home, [h.identity_key.identity.fingerprint for h in homes.values()], remove=False
        )


def set_policy(home, **changes):
    home.policy_path.write_text(Policy.parse(home.policy.model_dump() | changes).to_toml())


class StandInCoordinator:
    """Talks to real silos' state and logic in memory. Its methods send what an honest one would."""

    def __init__(self, folder, names="abcd", **town):
        self.data = write_town(folder / "data", names, **town)
        self.homes = {}
        for name in names:
            credentials = credentials_from(Authority.generate(), Subject(name, Role.SILO, "1"))
            Home.create(folder / name, Policy(), IdentityKey.generate(), credentials)
            self.homes[name] = Home(folder / name)
        settle_in(self.homes, self.data)
        self.public = get_task("poi").pack_public(self.data / "catalog.csv")
        self.blobs = {sha256(self.public): self.public}
        self.silos, self.workers = {}, {}
        for name in names:
            self.restart(name)
        self.plan()

    def restart(self, name):
        self.homes[name] = home = Home(self.homes[name].folder)
        self.workers[name] = Worker(home)
        self.silos[name] = Responder(home, lambda digest, length: self.blobs[digest], self.workers[name])

    def plan(self, epsilon=4, delta=1e-6, task_settings=(), **changes):
        """A new job. `changes` go into the spec unchecked."""
        request = JobRequest(
            task="poi", epsilon=epsilon, delta=delta, settings=dict(task_settings, stgan=False)
        )
        spec = request.fix(
            number=1, cost=cost_of(epsilon, delta), public=self.public, roster_size=len(self.homes)
        )
        self.text = spec.model_copy(update=changes).to_bytes()
        self.hash = sha256(self.text)
        sizing = {name: changes[name] for name in changes.keys() & {"groups", "max_units"}}
        self.job = Job(spec.model_copy(update=sizing), self.public)
        self.snapshot = self.job.start().for_silos

    def ask(self, name, **kind):
        # Through bytes, as on the wire.
        return self.silos[name].answer(
            wire.Instruction.FromString(wire.Instruction(**kind).SerializeToString())
        )

    def offer(self, name):
        return self.ask(name, job_offer=wire.JobOffer(spec=self.text))

    def keys(self, names):
        return [self.homes[name].identity_key.identity.raw for name in names]

    def propose(self, name, members):
        return self.ask(name, proposal=wire.Proposal(spec=self.text, members=members))

    def form(self, names="abc"):
        self.cohort = names
        offers = [self.propose(name, self.keys(names)).offer for name in names]
        assert all(self.ask(name, cohort=wire.Cohort(offers=offers)).HasField("accepted") for name in names)

    def params(self, index):
        return self.job.request(self.job.spec.steps[index], self.snapshot, len(self.cohort)).params

    def model(self, state=None):
        parts = (self.snapshot.followed_by(state) if state else self.snapshot).parts
        self.blobs |= {part.digest: part.data for part in parts.values()}
        return wire.Model(parts={name: part.digest for name, part in parts.items()})

    def step(self, name, index, state=None, **changes):
        params = params_to_wire(replace(self.params(index), **changes))
        return self.ask(name, step=wire.Step(job=self.hash, params=params, model=self.model(state)))

    def total(self, index, reports):
        params = self.params(index)
        words = RunningSum(params.size, bits=params.bits)
        for report in reports:
            assert report.HasField("release"), report
            words.add(report.release.data)
        return words.total(grid=params.grid)

    def hand_over(self, name, **declared):
        """The job's outcome, with its model. `declared` is the lineage that the coordinator claims."""
        lineage = wire.Lineage(**declared)
        return self.ask(
            name, outcome=wire.Outcome(job=self.hash, spec=self.text, model=self.model(), lineage=lineage)
        )

    def end(self, name):
        return self.ask(name, outcome=wire.Outcome(job=self.hash))


class StandInSilo(threading.Thread):
    """A real silo's logic on a real connection. `tamper` may change each answer, or hold it back."""

    def __init__(self, home):
        super().__init__(daemon=True)
        self.home, self.stopped = home, threading.Event()
        self.tamper = lambda instruction, report: report

    def run(self):
        with Client(self.home.credentials()) as self.client:
            responder = Responder(self.home, self.client.fetch, Worker(self.home))
            session, report = os.urandom(16), wire.Report()
            while not self.stopped.is_set():
                report.session = session
                report.status.CopyFrom(responder.status())
                try:
                    instruction = self.client.call(self.client.stub.Exchange, report, timeout=2)
                    report = self.tamper(instruction, responder.answer(instruction))
                except FedkgError:
                    time.sleep(0.05)
