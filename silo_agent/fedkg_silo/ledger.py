"""The silo's own record of its privacy budget, per data set and across jobs, in mu².

It is the audit log read from the start: a job's acceptance reserves its cost, every release is drawn
from that and flushed before it leaves, and the job's end returns what was never sent.
"""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from fedkg.privacy.lineage import Lineage
from fedkg.storage.journal import BEGINNING, Journal, verified
from fedkg_crypto.hashing import sha256
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.refusal import Refusal

if TYPE_CHECKING:
    from fedkg.privacy.params import ReleaseParams

RELEASE = "release"
# The steps' costs, added one at a time, may round to a little more than the plan's sum.
_ROUNDING = 1 + 1e-9
_DAY = timedelta(days=1)


@dataclass
class Account:
    """One job's part of the ledger."""

    number: int
    dataset: str
    colluders: int
    reserved: float
    accepted: datetime
    drawn: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By group. A unit is in one group, so the job has cost the largest of these."""
    releases: int = 0
    next_step: int = 0
    open: bool = True

    @property
    def spent(self) -> float:
        return max(self.drawn.values(), default=0.0)

    @property
    def committed(self) -> float:
        return self.reserved if self.open else self.spent


@dataclass(frozen=True)
class Receipt:
    """A job whose shared model the silo has received, whether or not it took part."""

    dataset: str
    lineage: Lineage
    """The whole job, and whatever the coordinator declared beyond the jobs that the silo knew of."""
    final: bool
    """False for a model from between rounds."""


class Ledger:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._last = BEGINNING
        self._accounts: dict[bytes, Account] = {}
        self._receipts: dict[bytes, Receipt] = {}
        self._arrivals: list[tuple[datetime, bytes]] = []

    def accounts(self) -> dict[bytes, Account]:
        """By job's hash. Raises if the log is damaged."""
        with self._journal.database.lock:
            for entry in verified(self._journal.entries(after=self._last.number), last=self._last):
                fields = entry.fields
                job = bytes.fromhex(fields.get("job", ""))
                time = datetime.fromisoformat(fields["time"])
                if entry.event in ("accept", "offer", "receive"):
                    self._arrivals.append((time, job))
                if entry.event == "accept":
                    self._accounts[job] = Account(
                        fields["number"], fields["dataset"], fields["colluders"], fields["reserved"], time
                    )
                elif entry.event == RELEASE:
                    account = self._accounts[job]
                    account.drawn[fields["group"]] += fields["cost"]
                    account.releases += 1
                    account.next_step = fields["step"] + 1
                elif entry.event == "close":
                    self._accounts[job].open = False
                elif entry.event == "receive":
                    lineage = Lineage(fields["cost"], fields["colluders"])
                    self._receipts.pop(job, None)
                    self._receipts[job] = Receipt(fields["dataset"], lineage, fields["final"])
                self._last = entry
            return dict(self._accounts)

    def receipts(self, dataset: str) -> dict[bytes, Receipt]:
        """By job's hash, oldest first."""
        with self._journal.database.lock:
            self.accounts()
            return {job: receipt for job, receipt in self._receipts.items() if receipt.dataset == dataset}

    def record_receipt(self, job: bytes, receipt: Receipt) -> None:
        with self._journal.database.transaction():
            if self.receipts(receipt.dataset).get(job) != receipt:
                fields = asdict(receipt.lineage) | {"dataset": receipt.dataset, "final": receipt.final}
                self._journal.append("receive", job=job.hex(), **fields)

    def jobs_in_day_before(self, job: bytes) -> int:
        """How many others arrived in the 24 hours before this job was accepted or, if it was not, now."""
        with self._journal.database.lock:
            account = self.accounts().get(job)
            start = (account.accepted if account else datetime.now(UTC)) - _DAY
            earlier = self._arrivals[: self._arrivals.index((account.accepted, job)) if account else None]
            return len({other for time, other in earlier if time > start} - {job})

    def committed(self, dataset: str) -> float:
        return math.fsum(a.committed for a in self.accounts().values() if a.dataset == dataset)

    def spent(self, dataset: str) -> float:
        with self._journal.database.lock:
            return math.fsum(a.spent for a in self.accounts().values() if a.dataset == dataset)

    def reserve(
        self, job: bytes, *, number: int, dataset: str, colluders: int, cost: float, cap: float
    ) -> None:
        """Does nothing for a job that is already open."""
        with self._journal.database.transaction():
            if job in self.accounts():
                self.open_account(job)
                return
            reserved = cost * _ROUNDING
            if not self.committed(dataset) + reserved <= cap:
                raise Refusal(wire.OVER_TOTAL_CAP)
            self._journal.append(
                "accept",
                job=job.hex(),
                number=number,
                dataset=dataset,
                colluders=colluders,
                reserved=reserved,
            )

    def open_account(self, job: bytes) -> Account:
        account = self.accounts().get(job)
        if account is None or not account.open:
            raise Refusal(wire.JOB_ENDED)
        return account

    def check_affordable(self, job: bytes, params: "ReleaseParams") -> None:
        account = self.open_account(job)
        if params.step < account.next_step:
            raise Refusal(wire.STEP_REPEATED)
        if not account.drawn.get(params.group, 0.0) + params.cost <= account.reserved:
            raise Refusal(wire.OVER_JOB_CAP)

    def draw(self, job: bytes, params: "ReleaseParams", release: memoryview) -> None:
        """When this returns, the release is on disk and may leave."""
        with self._journal.database.transaction():
            self.check_affordable(job, params)
            self._journal.append(
                RELEASE,
                job=job.hex(),
                step=params.step,
                group=params.group,
                cost=params.cost,
                members=params.members,
                bytes=len(release),
                digest=sha256(release).hex(),
            )

    def close(self, job: bytes) -> None:
        with self._journal.database.transaction():
            if (account := self.accounts().get(job)) and account.open:
                self._journal.append("close", job=job.hex())
