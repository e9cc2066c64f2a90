"""A silo's part in one job: its units, its cohort, and the release of each step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fedkg.engine.job import Job
from fedkg.engine.snapshot import Snapshot
from fedkg.engine.spec import JobSpec
from fedkg.errors import InputError
from fedkg.privacy.accounting import cost_of
from fedkg.privacy.params import ReleaseParams
from fedkg.privacy.release import make_release
from fedkg.service import logs
from fedkg.task.units import Units, UnitSpans
from fedkg_crypto.cohort import Handshake, Offer
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import Identity
from fedkg_crypto.masks import Masks
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, ranks
from fedkg_silo.admission import check_cohort, check_job, paying_period
from fedkg_silo.home import Home
from fedkg_silo.refusal import Refusal, refusing
from fedkg_silo.witness import Witness

Fetch = Callable[[bytes, int | None], bytes]
"""(digest, length if known) -> bytes from the coordinator."""


def open_job(spec: JobSpec, fetch: Fetch) -> Job:
    with refusing(wire.MALFORMED):
        return Job(spec, fetch(bytes.fromhex(spec.public), None))


def receive_model(job: Job, held: Snapshot, model: wire.Model, fetch: Fetch) -> Snapshot:
    enclosed = {sha256(data): data for data in model.enclosed}
    with refusing(wire.BAD_MODEL):
        snapshot = held.updated(
            model.parts, lambda digest, length: enclosed.get(digest) or fetch(digest, length)
        )
        job.bounds.check(snapshot.state, unless_in=held.state)
    return snapshot


class Participation:
    def __init__(self, home: Home, job_hash: bytes, spec: JobSpec, fetch: Fetch, witness: Witness) -> None:
        self._home, self._fetch, self._witness = home, fetch, witness
        self.job_hash = job_hash
        self.job = open_job(spec, fetch)
        with refusing(wire.MALFORMED):
            self.snapshot = self.job.start().for_silos
        self._dataset = home.registry.now().even_if_removed(spec.dataset)
        self._forgotten = home.forgotten.hashes(self._dataset)
        try:
            self.table = datasets.read(home, self._dataset, strict=False)
        except InputError as error:
            # Whether a file can be read may depend on its rows, so the silo answers as if it had none.
            logs.warning("taking part with no users or series", dataset=spec.dataset, cause=str(error))
            self.table = None
        units = Units.none() if self.table is None else self.job.units(self._adopted())
        self._ids = units.ids
        self._population = ranks.population(self.job, self._dataset, units, secret=home.job_secret(job_hash))
        if len(units) > spec.max_units:
            # Only the operator is told, since a refusal would leak.
            logs.warning("more users or series than the job's bound; sums may overflow", bound=spec.max_units)
        self._members: Sequence[Identity] = ()
        self._partners: set[str] = set()
        self._handshake: Handshake | None = None
        self._masks: Masks | None = None
        self._answered = b""
        self._prepared: dict[bytes, memoryview] = {}
        """At most one release, by its request. It has not been paid for, and has not left."""
        self.last_release = memoryview(b"")
        self._admitted_under: tuple[float, int] | None = None
        """The budget cap and the number of restore charges when units were last admitted."""
        self._admit_units()

    def propose(self, members: Sequence[Identity]) -> Offer:
        with refusing(wire.BAD_PARAMS):
            self.job.first_requests(self.snapshot, len(members))
        with refusing(wire.BAD_KEYS):
            tally, seen = self._witness.own_tally(self.job_hash), self._witness.seen(members)
            self._handshake = Handshake(
                self._home.identity_key, self.job_hash, members, tally=tally, seen=seen
            )
        self._members, self._masks, self._answered = members, None, b""
        return self._handshake.offer

    def complete(self, offers: Sequence[Offer]) -> None:
        if self._handshake is None:
            raise Refusal(wire.NO_COHORT)
        with refusing(wire.BAD_KEYS):
            masks = self._handshake.complete(offers)
        try:
            self._witness.observe(offers)
        except Refusal:
            self._handshake = self._masks = None
            raise
        self._masks, self._prepared = masks, {}

    def prepare(self, params: ReleaseParams, model: wire.Model) -> None:
        """The ready phase: make this step's release and hold it back. Nothing is charged."""
        snapshot = self._receive(model)
        self._prepared = {params.request(snapshot.digest): self._make_release(params, snapshot)}
        self.snapshot = snapshot

    def release(self, params: ReleaseParams, model: wire.Model) -> bool:
        """Make `last_release` this step's, and pay for it. False, with no change, for a repeat."""
        snapshot = self._receive(model)
        asked = params.request(snapshot.digest)
        if asked == self._answered:
            return False
        release = self._make_release(params, snapshot)
        self._record_partners()
        self._home.ledger.draw(self.job_hash, params, release)
        self.snapshot, self._answered, self.last_release, self._prepared = snapshot, asked, release, {}
        return True

    def _record_partners(self) -> None:
        """Only for a cohort that gets a release, so that proposals alone cannot fill the log."""
        partners = {member.fingerprint for member in self._members}
        partners.discard(self._home.identity_key.identity.fingerprint)
        if new := partners - self._partners:
            self._home.journal.append("partners", job=self.job_hash.hex(), fingerprints=sorted(new))
            self._partners |= new

    def _receive(self, model: wire.Model) -> Snapshot:
        if self._masks is None:
            raise Refusal(wire.NO_COHORT)
        spec = self.job.spec
        check_job(self._home, self.job_hash, spec)
        check_cohort(self._home, spec, self._members)
        return receive_model(self.job, self.snapshot, model, self._fetch)

    def _make_release(self, params: ReleaseParams, snapshot: Snapshot) -> memoryview:
        assert self._masks
        spec = self.job.spec
        if params.step >= len(spec.steps):
            raise Refusal(wire.BAD_PARAMS, "the step is not in the job's plan")
        with refusing(wire.BAD_PARAMS):
            request = self.job.request(spec.steps[params.step], snapshot, len(self._members))
        if params != request.params:
            raise Refusal(wire.BAD_PARAMS)
        self._home.ledger.check_affordable(self.job_hash, params)
        with refusing(wire.BAD_MODEL):
            self._population.prepare(request.step, request.model.state)
        self._drop_forgotten()
        self._admit_units()
        prepared = self._prepared.get(params.request(snapshot.digest))
        return prepared or make_release(request, self._population, self._masks)

    def _adopted(self) -> Any:
        return self.job.adopt(self._dataset.task, self.table)

    def _admit_units(self) -> None:
        """Counts only the units that can pay. Runs again after a new cap, or a charge for a restore."""
        home = self._home
        cap = cost_of(home.policy.epsilon_total, home.policy.delta)
        if (limits := (cap, len(home.ledger.charges()))) == self._admitted_under:
            return
        period = paying_period(home, self.job.spec)
        spans = UnitSpans.undated([]) if self.table is None else self.job.task.unit_spans(self._adopted())
        admitted = home.balances.admit(
            self.job_hash, spans, self._ids, cap=cap, closed_from=period.start if period else math.inf
        )
        self._population.count_only([admitted.get(unit, False) for unit in self._ids])
        self._admitted_under, self._prepared = limits, {}

    def _drop_forgotten(self) -> None:
        forgotten = self._home.forgotten.hashes(self._dataset)
        if forgotten != self._forgotten and self.table is not None:
            self.table = datasets.without_forgotten(self._home, self._dataset, self.table)
            self._forgotten, self._prepared = forgotten, {}
            self._population.drop({unit for unit in self._ids if self._home.unit_hash(unit) in forgotten})
