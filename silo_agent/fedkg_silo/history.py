"""What the audit log says of each job and erasure, for the silo's report."""

from dataclasses import dataclass, field
from typing import Any, Self

from fedkg.privacy.accounting import epsilon_of
from fedkg.storage.journal import BEGINNING, Entry, verified
from fedkg_silo.home import Home
from fedkg_silo.ledger import RELEASE, Account


@dataclass
class PastJob:
    account: Account
    epsilon: float
    partners: set[str] = field(default_factory=set)
    """By the names that the operator had given them. Release 0.1.0 did not record them."""
    cohort_sizes: set[int] = field(default_factory=set)
    bytes: int = 0


@dataclass(frozen=True)
class History:
    jobs: list[PastJob]
    erasures: list[dict[str, Any]]
    head: Entry

    @classmethod
    def of(cls, home: Home) -> Self:
        """Raises if the log is damaged."""
        entries, head = [], BEGINNING
        for head in verified(home.journal.entries()):
            if head.event in ("trust", "partners", "forget", RELEASE):
                entries.append((head.event, head.fields))
        # After the entries, so that a job which a running agent accepts meanwhile is not missing here.
        accounts, delta = home.ledger.accounts(), home.policy.delta
        jobs = {job.hex(): PastJob(each, epsilon_of(each.spent, delta)) for job, each in accounts.items()}
        names: dict[str, str] = {}
        for event, fields in entries:
            if event == "trust":
                names[fields["fingerprint"]] = fields["name"]
            elif event == "partners":
                jobs[fields["job"]].partners.update(names.get(key) or key for key in fields["fingerprints"])
            elif event == RELEASE:
                jobs[fields["job"]].cohort_sizes.add(fields["members"])
                jobs[fields["job"]].bytes += fields["bytes"]
        return cls(list(jobs.values()), [fields for event, fields in entries if event == "forget"], head)
