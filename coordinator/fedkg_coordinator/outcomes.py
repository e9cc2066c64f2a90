"""Tells a silo which jobs have ended, so that it frees their budget and gets the latest shared model."""

from collections.abc import Iterator

from fedkg.task.stage import COORDINATOR_ONLY
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.sharing import Sharing
from fedkg_coordinator.states import UNENDED
from fedkg_proto import fedkg_pb2 as wire

_MAX_AT_ONCE = 64


def outcomes_for(jobs: Jobs, sharing: Sharing, silo: str, status: wire.SiloStatus) -> Iterator[wire.Outcome]:
    """A later outcome for the same job takes the place of an earlier one."""
    for job_hash in status.open_jobs[:_MAX_AT_ONCE]:
        job = jobs.by_hash(job_hash)
        # A job is unknown if it was revised, or the coordinator was restored from an older backup.
        if job is None or job.state not in UNENDED:
            yield wire.Outcome(job=job_hash)
    for dataset in status.datasets[:_MAX_AT_ONCE]:
        job = jobs.latest_finished(dataset.task, dataset.name)
        if job and sharing.may_have(silo, job.number):
            digests = jobs.part_digests(job.number)
            parts = {
                name: digest for name, digest in digests.items() if not name.startswith(COORDINATOR_ONLY)
            }
            yield wire.Outcome(
                job=job.hash,
                spec=job.spec_text,
                model=wire.Model(parts=parts),
                lineage=sharing.declared_lineage(job),
            )
