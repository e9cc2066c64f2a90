"""What a silo must hear of ended jobs: to return a reservation, and to get the latest shared model."""

from collections.abc import Iterator

from fedkg.task.stage import COORDINATOR_ONLY
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.states import UNENDED
from fedkg_proto import fedkg_pb2 as wire

_MAX_AT_ONCE = 64


def outcomes_for(jobs: Jobs, profile: wire.Profile) -> Iterator[wire.Outcome]:
    """A later outcome for the same job takes the place of an earlier one."""
    for job_hash in profile.open_jobs[:_MAX_AT_ONCE]:
        job = jobs.by_hash(job_hash)
        # A job is unknown if the coordinator was restored from a backup older than it.
        if job is None or job.state not in UNENDED:
            yield wire.Outcome(job=job_hash)
    for dataset in profile.datasets[:_MAX_AT_ONCE]:
        if job := jobs.latest_finished(dataset.task, dataset.name):
            digests = jobs.part_digests(job.number)
            parts = {
                name: digest for name, digest in digests.items() if not name.startswith(COORDINATOR_ONLY)
            }
            yield wire.Outcome(job=job.hash, spec=job.spec_text, model=wire.Model(parts=parts))
