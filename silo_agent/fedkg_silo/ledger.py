"""The silo's public record of jobs, in mu². It holds nothing about any unit, so answers may depend on it.

It is the audit log read from the start: a job's acceptance reserves its cost, every release is drawn
from that and flushed before it leaves, and the job's end returns what was never sent. What each unit has
paid is in `balances.py`.
"""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from fedkg.engine.periods import Period
from fedkg.privacy.lineage import Lineage
from fedkg.storage.journal import BEGINNING, Journal, verified
from fedkg_crypto.hashing import sha256
from fedkg_crypto.tally import MARK_BYTES
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.id_space import IdSpace
from fedkg_silo.refusal import Refusal

if TYPE_CHECKING:
    from fedkg.privacy.params import ReleaseParams

RELEASE = "release"
# The steps' costs, added one at a time, may round to a little more than the plan's sum.
ROUNDING = 1 + 1e-9
YEAR_S = 365 * 86_400
_DAY = timedelta(days=1)


def now() -> float:
    return datetime.now(UTC).timestamp()


@dataclass
class Account:
    """One job's part of the ledger."""

    number: int
    space: IdSpace
    colluders: int
    reserved: float
    accepted: datetime
    period: Period | None = None
    per_period: bool = False
    """Whether it was paid from its period's budget, and not from the units' own."""
    from_format_1: bool = False
    """It has no record of whom it read."""
    drawn: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By group. A unit is in one group, so the job has cost the largest of these."""
    releases: int = 0
    next_step: int = 0
    last_release: float = -math.inf
    signed: bool = False
    """Whether the silo has offered a key for it, which puts it in the running total."""
    open: bool = True

    @property
    def dataset(self) -> str:
        return self.space.dataset

    @property
    def spent(self) -> float:
        return max(self.drawn.values(), default=0.0)

    @property
    def committed(self) -> float:
        return self.reserved if self.open else self.spent

    @property
    def until(self) -> float:
        """The last moment at which it can have read or sent anything."""
        return math.inf if self.open else self.last_release


@dataclass(frozen=True)
class Charge:
    """What another copy of this silo may have spent, on any data set and any unit that existed by `time`."""

    time: float
    cost: float
    second_copy: bool
    """Whether that copy was running at the same time as this one."""


@dataclass(frozen=True)
class Receipt:
    """A job whose shared model the silo has received, whether or not it took part."""

    dataset: str
    lineage: Lineage
    """The whole job, and whatever the coordinator declared beyond the jobs that the silo knew of."""
    final: bool
    """False for a model from between rounds."""


@dataclass
class Record:
    """The log, replayed."""

    accounts: dict[bytes, Account] = field(default_factory=dict)
    receipts: dict[bytes, Receipt] = field(default_factory=dict)
    arrivals: list[tuple[datetime, bytes]] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)
    registrations: dict[str, dict[str, Any]] = field(default_factory=dict)
    looked: dict[str, float] = field(default_factory=dict)
    """By data set: when its units were last noted or, before that, when it was registered."""
    total: float = 0.0
    """The running total that the silo signs."""
    totals: dict[bytes, float] = field(default_factory=dict)
    """By mark, oldest first: the tallies that this copy has signed or been charged for."""
    covered: set[bytes] = field(default_factory=set)
    """The marks of earlier tallies that those charges included."""
    last_signed: dict[str, Any] | None = None
    location: str = ""
    balances_digest: str = ""
    balances_since: float = math.inf
    """When the silo began to keep a balance for each unit."""
    highest_cap: float = 0.0
    """That any unit was admitted under."""

    def apply(self, event: str, fields: dict[str, Any]) -> None:
        job, moment = bytes.fromhex(fields.get("job", "")), datetime.fromisoformat(fields["time"])
        time = moment.timestamp()
        if event in ("accept", "offer", "receive"):
            self.arrivals.append((moment, job))
        if event == RELEASE:
            account = self.accounts[job]
            account.drawn[fields["group"]] += fields["cost"]
            account.releases += 1
            account.next_step, account.last_release = fields["step"] + 1, max(account.last_release, time)
        elif event == "accept":
            self._accept(job, moment, fields)
        elif event == "close":
            self.accounts[job].open = False
        elif event == "forfeit":
            account = self.accounts[job]
            account.drawn[0], account.last_release, account.open = account.reserved, time, False
        elif event == "receive":
            self.receipts.pop(job, None)
            lineage = Lineage(fields["cost"], fields["colluders"])
            self.receipts[job] = Receipt(fields["dataset"], lineage, fields["final"])
        elif event == "register":
            self.registrations[fields["dataset"]] = fields
            self.looked.setdefault(fields["dataset"], time)
        elif event == "sign":
            self.accounts[job].signed, self.last_signed = True, fields
            self.total = self.totals[bytes.fromhex(fields["marks"][0])] = fields["total"]
        elif event == "charge":
            mark, *earlier = map(bytes.fromhex, fields["marks"])
            self.charges.append(Charge(time, fields["cost"], fields["second_copy"]))
            self.total += fields["cost"]
            self.totals[mark], self.last_signed = fields["total"], None
            self.covered.update(earlier)
        elif event == "locate":
            self.location = fields["location"]
        elif event == "balances":
            self.balances_digest, self.balances_since = fields["digest"], min(self.balances_since, time)
            self.looked[fields["dataset"]] = time
            self.highest_cap = max(self.highest_cap, fields["cap"])

    def _accept(self, job: bytes, moment: datetime, fields: dict[str, Any]) -> None:
        name = fields["dataset"]
        if from_format_1 := "column" not in fields:
            registration = self.registrations[name]
            space = IdSpace.of(name, registration["task"], registration["options"])
            # Every copy of the ledger gives it the same mark, so a restore is not charged for it twice.
            self.total = self.totals[job[:MARK_BYTES]] = self.total + fields["reserved"]
        else:
            space = IdSpace(name, fields["kind"], fields["column"])
        self.accounts[job] = Account(
            fields["number"],
            space,
            fields["colluders"],
            fields["reserved"],
            moment,
            period=Period.parse(fields["period"]) if fields.get("period") else None,
            per_period=fields.get("per_period", False),
            from_format_1=from_format_1,
            signed=from_format_1,
        )


class Ledger:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._last = BEGINNING
        self._record = Record()

    def record(self) -> Record:
        """Up to date, and only for use under the database's lock. Raises if the log is damaged."""
        with self._journal.database.lock:
            for entry in verified(self._journal.entries(after=self._last.number), last=self._last):
                self._record.apply(entry.event, entry.fields)
                self._last = entry
            return self._record

    def accounts(self) -> dict[bytes, Account]:
        """By job's hash."""
        with self._journal.database.lock:
            return dict(self.record().accounts)

    def accounts_on(self, space: IdSpace) -> list[Account]:
        """The jobs that may have read this data set's units, under any name."""
        return [account for account in self.accounts().values() if account.space.overlaps(space)]

    def charges(self) -> list[Charge]:
        with self._journal.database.lock:
            return list(self.record().charges)

    def receipts(self, dataset: str) -> dict[bytes, Receipt]:
        """By job's hash, oldest first."""
        with self._journal.database.lock:
            return {job: each for job, each in self.record().receipts.items() if each.dataset == dataset}

    def record_receipt(self, job: bytes, receipt: Receipt) -> None:
        with self._journal.database.transaction():
            if self.receipts(receipt.dataset).get(job) != receipt:
                fields = asdict(receipt.lineage) | {"dataset": receipt.dataset, "final": receipt.final}
                self._journal.append("receive", job=job.hex(), **fields)

    def jobs_in_day_before(self, job: bytes) -> int:
        """How many others arrived in the 24 hours before this job was accepted or, if it was not, now."""
        with self._journal.database.lock:
            account, arrivals = self.record().accounts.get(job), self._record.arrivals
            start = (account.accepted if account else datetime.now(UTC)) - _DAY
            earlier = arrivals[: arrivals.index((account.accepted, job)) if account else None]
            return len({other for time, other in earlier if time > start} - {job})

    def committed(self, dataset: str) -> float:
        return math.fsum(a.committed for a in self.accounts().values() if a.dataset == dataset)

    def spent(self, dataset: str) -> float:
        with self._journal.database.lock:
            return math.fsum(a.spent for a in self.accounts().values() if a.dataset == dataset)

    def last_year(self, space: IdSpace) -> list[tuple[float, float]]:
        """(expiry, cost) of all that counts against the yearly limit now, soonest first.

        A job counts whole until 365 days after its last release, so no window of that length holds more.
        """
        with self._journal.database.lock:
            costs = [(account.until, account.committed) for account in self.accounts_on(space)]
            costs += [(charge.time, charge.cost) for charge in self.charges()]
        start = now() - YEAR_S
        return sorted((time + YEAR_S, cost) for time, cost in costs if cost and time > start)

    def in_period(self, space: IdSpace, period: Period, *, reserved: bool = True) -> float:
        """What one unit's rows in this period have paid, for the jobs that named a period."""
        with self._journal.database.lock:
            jobs = (a for a in self.accounts_on(space) if a.period and a.period.overlaps(period))
            charges = (charge.cost for charge in self.charges() if charge.time >= period.start)
            return math.fsum([*(a.committed if reserved else a.spent for a in jobs), *charges])

    def whole_history_read_until(self, space: IdSpace) -> float:
        whole = (a.until for a in self.accounts_on(space) if a.period is None)
        return max(whole, default=-math.inf)

    def reserve(
        self,
        job: bytes,
        *,
        number: int,
        space: IdSpace,
        colluders: int,
        cost: float,
        period: str | None = None,
        per_period: bool = False,
    ) -> None:
        """For a job that `check_job` has passed. Does nothing for one that is already open."""
        with self._journal.database.transaction():
            if job in self.accounts():
                self.open_account(job)
                return
            self._journal.append(
                "accept",
                job=job.hex(),
                number=number,
                **asdict(space),
                colluders=colluders,
                reserved=cost * ROUNDING,
                period=period,
                per_period=per_period,
            )

    def open_account(self, job: bytes) -> Account:
        account = self.record().accounts.get(job)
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
        """Charges for a release. When this returns, the charge is on disk and the release may leave."""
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

    def forfeit_open_jobs(self) -> list[int]:
        """Ends the jobs under way as wholly spent, for a copy that cannot know what the original sent."""
        with self._journal.database.transaction():
            under_way = {job: a.number for job, a in self.accounts().items() if a.open and a.signed}
            for job in under_way:
                self._journal.append("forfeit", job=job.hex())
        return list(under_way.values())
