"""Jobs in the store. Committing a step's number together with its state is the whole of crash recovery."""

import json
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from fedkg.engine.history import StepRecord
from fedkg.engine.job import Job
from fedkg.engine.snapshot import Part, Snapshot
from fedkg.engine.spec import JobSpec
from fedkg.errors import InputError, StateError
from fedkg.privacy.accounting import guarantee_of, lineage_guarantee
from fedkg.privacy.guarantee import Guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.service import logs
from fedkg.task.earlier import Earlier
from fedkg.task.registry import get_task
from fedkg_coordinator.blobs import Blobs
from fedkg_coordinator.home import Home
from fedkg_coordinator.states import REACHED_FROM, SELF_PAUSED, UNENDED, JobState
from fedkg_crypto.hashing import sha256

_spec_of = lru_cache(maxsize=256)(JobSpec.from_bytes)


@dataclass(frozen=True)
class JobRecord:
    number: int
    hash: bytes
    spec_text: bytes
    task: str
    dataset: str
    public: bytes | None
    """The catalogue's digest, or None once the job's model has been pruned."""
    start_from: int | str | None
    schedule: int | None
    not_before: float
    state: str
    why: str
    changed: float
    next_step: int
    lost: int
    restored: bool
    default_colluders: bool
    """Whether the admin left c to the coordinator."""
    ancestors_text: str | None
    """The numbers of all jobs that it descends from, as JSON. Release 0.1.0 did not record them."""

    @property
    def spec(self) -> JobSpec:
        return _spec_of(self.spec_text)

    @property
    def paused_itself(self) -> bool:
        return self.state == JobState.PAUSED and self.why.startswith(SELF_PAUSED)

    @property
    def cost(self) -> float:
        """Of this job alone, so far. Lost steps count, since their releases may have left."""
        return self.spec.cost_of(self.spec.steps[: self.next_step])

    @property
    def spent(self) -> Guarantee:
        return guarantee_of(self.spec, self.cost)


class Origin(NamedTuple):
    job: JobRecord | None
    why_afresh: str = ""


def lineage_of(jobs: Iterable[JobRecord]) -> Lineage:
    return Lineage.of(Lineage(job.cost, job.spec.colluders) for job in jobs)


def model_guarantee(spec: JobSpec, cost: float, ancestors: Iterable[JobRecord]) -> Guarantee:
    """Of a model that has cost its own job `cost`, and descends from `ancestors`."""
    inherited = lineage_of(ancestors)
    whole = Lineage(cost + inherited.cost, min(spec.colluders, inherited.colluders))
    return lineage_guarantee(whole, delta=spec.delta, unit=get_task(spec.task).unit)


def _check_unpruned(job: JobRecord) -> bytes:
    """The digest of its catalogue."""
    if job.public is None:
        raise InputError(f"the model of job {job.number} has been pruned; see keep_models in the settings")
    return job.public


class Jobs:
    def __init__(self, home: Home, blobs: Blobs) -> None:
        self._home, self._db, self.blobs = home, home.database, blobs

    def _where(self, condition: str, *parameters: object) -> list[JobRecord]:
        return [JobRecord(*row) for row in self._db.run(f"SELECT * FROM jobs WHERE {condition}", *parameters)]

    def get(self, number: int) -> JobRecord:
        if not (found := self._where("number = ?", min(number, 2**62))):
            raise InputError(f"there is no job {number}; `fedkg admin jobs` lists them")
        return found[0]

    def in_states(self, states: Iterable[JobState]) -> list[JobRecord]:
        return self._where(
            "state IN (SELECT value FROM json_each(?)) ORDER BY number", json.dumps(list(states))
        )

    def by_hash(self, job_hash: bytes) -> JobRecord | None:
        return next(iter(self._where("hash = ?", job_hash)), None)

    def latest_finished(self, task: str, dataset: str) -> JobRecord | None:
        condition = "state = ? AND task = ? AND dataset = ? ORDER BY changed DESC LIMIT 1"
        return next(iter(self._where(condition, JobState.FINISHED, task, dataset)), None)

    def origin(self, spec: JobSpec, start_from: int | str | None) -> Origin:
        """What `spec` would start from now. With "latest" it may start afresh; a numbered job must suit."""
        if start_from is None:
            return Origin(None, "no --from was given")
        job = (
            self.get(start_from)
            if isinstance(start_from, int)
            else self.latest_finished(spec.task, spec.dataset)
        )
        if job is None:
            return Origin(None, f"no job on {spec.dataset} has finished")
        _check_unpruned(job)
        if (job.state, job.task) != (JobState.FINISHED, spec.task):
            raise InputError(f"job {job.number} is not a finished {spec.task} job")
        if job.spec.task_version != spec.task_version and not job.spec.earlier_stages:
            why: str | None = "it ran another version of the task"
        else:
            why = get_task(spec.task).cannot_continue(spec.task_settings(), job.spec.task_settings())
        if why is None:
            return Origin(job)
        if isinstance(start_from, int):
            raise InputError(f"cannot start from job {job.number}: {why}")
        return Origin(None, f"the latest job is {job.number}, and {why}")

    def as_earlier(self, record: JobRecord) -> Earlier:
        job = Job(record.spec, self.public(record))
        return job.as_earlier(self.snapshot(record.number).state, self.history(record.number))

    def ancestors(self, job: JobRecord) -> list[JobRecord]:
        """Every job that this one descends from or, where that was not recorded, may descend from."""
        if job.ancestors_text is not None:
            return self._where("number IN (SELECT value FROM json_each(?))", job.ancestors_text)
        found: dict[int, JobRecord] = {}
        unvisited = [job]
        while unvisited:
            for parent in self._possible_parents(unvisited.pop()):
                if parent.number != job.number and parent.number not in found:
                    found[parent.number] = parent
                    unvisited.append(parent)
        return list(found.values())

    def _possible_parents(self, job: JobRecord) -> list[JobRecord]:
        if isinstance(job.start_from, int):
            return [self.get(job.start_from)]
        condition = "state = ? AND task = ? AND dataset = ? AND changed <= ?"
        earlier = self._where(condition, JobState.FINISHED, job.task, job.dataset, job.changed)
        return earlier if job.start_from else []

    def ancestors_if_started_now(self, spec: JobSpec, start_from: int | str | None) -> list[JobRecord]:
        parent = self.origin(spec, start_from).job
        return [parent, *self.ancestors(parent)] if parent else []

    def _ancestors_text(self, spec: JobSpec, start_from: int | str | None) -> str:
        return json.dumps(sorted(job.number for job in self.ancestors_if_started_now(spec, start_from)))

    def revise(self, job: JobRecord, spec: JobSpec) -> bool:
        """Before a job starts: sets its spec, and resolves `latest` again. Whether anything changed."""
        text = job.spec_text if spec.model_dump() == job.spec.model_dump() else spec.to_bytes()
        ancestors = self._ancestors_text(spec, job.start_from)
        if (text, ancestors) == (job.spec_text, job.ancestors_text):
            return False
        with self._db.transaction():
            update = "UPDATE jobs SET hash = ?, spec_text = ?, ancestors_text = ? WHERE number = ?"
            self._db.run(update, sha256(text), text, ancestors, job.number)
            self._home.journal.append(
                "revise", job=job.number, hash=sha256(text).hex(), c=spec.colluders, ancestors=ancestors
            )
        return True

    def next_number(self) -> int:
        return int(self._db.value("SELECT coalesce(max(number), 0) + 1 FROM jobs"))

    def add(
        self,
        spec: JobSpec,
        public: bytes,
        *,
        start_from: int | str | None,
        not_before: float,
        schedule: int | None,
        default_colluders: bool,
        by: str,
    ) -> None:
        text, digest = spec.to_bytes(), bytes.fromhex(spec.public)
        with self._db.transaction():
            self.blobs.put(digest, public)
            self._db.run(
                """INSERT INTO jobs (number, hash, spec_text, task, dataset, public, start_from, schedule,
                   not_before, state, changed, default_colluders, ancestors_text)
                   VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
                *(spec.number, sha256(text), text, spec.task, spec.dataset, digest, start_from, schedule),
                *(not_before, JobState.QUEUED, time.time(), default_colluders),
                self._ancestors_text(spec, start_from),
            )
            self._home.journal.append(
                "submit", job=spec.number, hash=sha256(text).hex(), epsilon=spec.epsilon, by=by
            )

    def move(self, number: int, state: JobState, why: str = "", *, by: str | None = None) -> bool:
        """False if the job cannot go there from where it is, as when an admin got in first."""
        with self._db.transaction():
            job = self.get(number)
            if job.state not in REACHED_FROM[state]:
                return False
            if (job.state, job.why) != (state, why):
                update = "UPDATE jobs SET state = ?, why = ?, changed = ? WHERE number = ?"
                self._db.run(update, state, why, time.time(), number)
                self._home.journal.append(state.value, job=number, why=why, by=by, step=job.next_step)
                logs.info(f"job {state}", job=number, why=why)
            if state not in UNENDED:
                self._prune()
        return True

    def pause_itself(self, number: int, why: str) -> None:
        self.move(number, JobState.PAUSED, SELF_PAUSED + why)

    def resumed_at(self, number: int) -> int:
        """The step that was next when the job was last resumed, or 0."""
        query = """SELECT max(json_extract(body, '$.step')) FROM journal
                   WHERE event = ? AND json_extract(body, '$.job') = ?"""
        return int(self._db.value(query, JobState.QUEUED, number) or 0)

    def lost_steps(self, number: int, *, since: int = 0) -> list[int]:
        rows = self._db.run("SELECT number FROM steps WHERE job = ? AND number >= ? AND lost", number, since)
        return [index for (index,) in rows]

    def _prune(self) -> None:
        ended = sorted(self.in_states(set(JobState) - UNENDED), key=lambda job: -job.changed)
        wanted = {job.start_from for job in self.in_states(UNENDED)}
        for job in ended[self._home.settings.keep_models :]:
            if job.public and job.number not in wanted and job != self.latest_finished(job.task, job.dataset):
                self._db.run("UPDATE jobs SET public = NULL WHERE number = ?", job.number)
                self._db.run("DELETE FROM parts WHERE job = ?", job.number)
                self._db.run("DELETE FROM steps WHERE job = ? AND NOT lost", job.number)
        self.blobs.drop_unused()

    def public(self, job: JobRecord) -> bytes:
        return self.blobs.get(_check_unpruned(job))

    def part_digests(self, number: int) -> dict[str, bytes]:
        return dict(map(tuple, self._db.run("SELECT name, digest FROM parts WHERE job = ?", number)))

    def holding(self, digest: bytes) -> list[tuple[JobRecord, str]]:
        """The jobs whose models have this part, each with the part's name."""
        rows = self._db.run("SELECT job, name FROM parts WHERE digest = ?", digest)
        return [(self.get(number), name) for number, name in rows]

    def snapshot(self, number: int) -> Snapshot:
        """Empty until the job has started."""
        with self._db.lock:
            return Snapshot({n: Part.unpack(self.blobs.get(d)) for n, d in self.part_digests(number).items()})

    def keep_state(self, number: int, snapshot: Snapshot) -> None:
        with self._db.transaction():
            stored = self.part_digests(number)
            for name in stored.keys() - snapshot.parts.keys():
                self._db.run("DELETE FROM parts WHERE job = ? AND name = ?", number, name)
            for name, part in snapshot.parts.items():
                if stored.get(name) != part.digest:
                    self.blobs.put(part.digest, part.data)
                    self._db.run("REPLACE INTO parts VALUES (?, ?, ?)", number, name, part.digest)
            self.blobs.drop_unused()

    def commit(
        self,
        number: int,
        record: StepRecord,
        snapshot: Snapshot,
        members: Collection[str],
        *,
        pause: str = "",
    ) -> None:
        """`pause` is why the job pauses itself after this step. A crash must not come between the two."""
        with self._db.transaction():
            self.keep_state(number, snapshot)
            self._db.run(
                "INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?)",
                *(number, record.index, record.stage, record.round, record.lost, json.dumps(record.metrics)),
            )
            self._db.run(
                "UPDATE jobs SET next_step = ?, lost = lost + ?, changed = ? WHERE number = ?",
                *(record.index + 1, record.lost, time.time(), number),
            )
            for silo in members:
                self._db.run(
                    """UPDATE attendance SET steps = steps + 1,
                       identity = (SELECT identity FROM members WHERE name = silo)
                       WHERE job = ? AND silo = ?""",
                    *(number, silo),
                )
            if pause:
                self.pause_itself(number, pause)

    def history(self, number: int) -> list[StepRecord]:
        rows = self._db.run("SELECT number, stage, round, lost, readings FROM steps WHERE job = ?", number)
        try:
            return [
                StepRecord(index, stage, round_, bool(lost), json.loads(r))
                for index, stage, round_, lost, r in rows
            ]
        except ValueError:
            raise StateError(f"{self._db.description} is damaged in the steps of job {number}") from None

    def note_attendance(self, number: int, members: Collection[str], absences: Mapping[str, str]) -> None:
        """Records a new cohort, and why anyone who was offered the job is not in it."""
        with self._db.transaction():
            known = {silo: absence for silo, _, absence in self.attendance(number)}
            for silo in members:
                self._db.run("INSERT OR IGNORE INTO attendance (job, silo) VALUES (?, ?)", number, silo)
            news = {silo: why for silo, why in absences.items() if known.get(silo) != why}
            for silo, why in news.items():
                self._db.run(
                    "INSERT INTO attendance VALUES (?, ?, 0, ?, NULL) ON CONFLICT DO UPDATE SET absence = ?",
                    *(number, silo, why, why),
                )
            if members or news:
                self._home.journal.append("cohort", job=number, members=sorted(members), absent=news)

    def attendance(self, number: int) -> list[tuple[str, int, str]]:
        rows = self._db.run("SELECT silo, steps, absence FROM attendance WHERE job = ?", number)
        return [(silo, steps, absence) for silo, steps, absence in rows]

    def contributors(self, number: int) -> list[tuple[str, int, bytes]]:
        """The silos whose releases are in the job's model: name, steps and the key that each then had."""
        rows = self._db.run("SELECT silo, steps, identity FROM attendance WHERE job = ? AND steps", number)
        return [(silo, steps, identity) for silo, steps, identity in rows]
