"""Who is given a shared model: only a silo that all who contributed to it, or to its ancestors, trust."""

from fedkg.errors import RefusedError
from fedkg.task.stage import COORDINATOR_ONLY
from fedkg_coordinator.jobs import JobRecord, Jobs, lineage_of
from fedkg_coordinator.roster import Roster
from fedkg_crypto.certificates import Subject
from fedkg_proto import fedkg_pb2 as wire


class Sharing:
    def __init__(self, jobs: Jobs, roster: Roster) -> None:
        self._jobs, self._roster = jobs, roster

    def objectors(self, silo: str, number: int) -> set[str]:
        """The contributors to a job's model that are not known to trust this approved silo."""
        key, statuses, job = self._roster.silos()[silo], self._roster.statuses, self._jobs.get(number)
        found = set()
        for each in job, *self._jobs.ancestors(job):
            contributors = self._jobs.contributors(each.number)
            # A member of every step was trusted by each contributor whenever that one released.
            if (silo, each.next_step - each.lost, key.raw) not in contributors:
                found |= {
                    name
                    for name, _, identity in contributors
                    if identity != key.raw
                    and key.fingerprint not in statuses.get(name, wire.SiloStatus()).trusted
                }
        return found

    def may_have(self, silo: str, number: int) -> bool:
        return silo in self._roster.silos() and not self.objectors(silo, number)

    def check_fetch(self, caller: Subject, digest: bytes) -> None:
        """Catalogues and reports are not parts of a model, so they pass."""
        holders = self._jobs.holding(digest)
        if holders and not any(
            not name.startswith(COORDINATOR_ONLY) and self.may_have(caller.name, job.number)
            for job, name in holders
        ):
            raise RefusedError("a shared model is given only to silos that all its contributors trust")

    def declared_lineage(self, job: JobRecord) -> wire.Lineage:
        lineage = lineage_of(self._jobs.ancestors(job))
        return wire.Lineage(cost=lineage.cost, colluders=lineage.colluders)
