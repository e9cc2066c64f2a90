"""Random histories of jobs, crashes, copies, renames, forgetting, restores and clones.

Each is lived twice, with other people in the file. What was sent is counted from the totals alone.
"""

import os
import random
from collections import Counter

import pytest

from fedkg.privacy.accounting import cost_of
from fedkg.transport.messages import offer_from_wire
from fedkg_proto import fedkg_pb2 as wire
from roll_call import JOB, PEOPLE, RollCallCoordinator, epsilon_for
from stand_ins import set_policy

pytestmark = pytest.mark.promises

CAP = epsilon_for(4)
EVENTS = {"job": 10, "arrive": 5, "leave": 1, "register": 2, "forget": 1, "wait": 2}
EVENTS |= {"crash": 1, "copy": 2, "restore": 2, "clone": 1, "switch": 2}
MID_JOB = {"nothing": 12, "crash": 2, "copy": 1, "restore": 1, "arrive": 1, "forget": 1, "abandon": 1}
COLUMNS = [("user_id", "p"), ("UserID", "p"), ("customer", "p"), ("mail", "m")]


class History:
    def __init__(self, folder, clock, seed, data_seed):
        self.hub, self.clock = RollCallCoordinator(folder, clock), clock
        self.rng, self.data = random.Random(seed), random.Random(data_seed)
        set_policy(self.hub.homes["a"], epsilon_total=CAP, epsilon_per_year=epsilon_for(12))
        self.said, self.copies, self.clones, self.happened = [], [], [], Counter()
        self.next_person, self.forgotten, self.by_user_id = 1, frozenset(), {"poi"}
        ask = self.hub.ask
        self.hub.ask = lambda name, **kind: self.note(name, ask(name, **kind))

    def note(self, name, report):
        """All that silo a says, less what is random."""
        if name == "a":
            status = self.hub.silos["a"].status()
            total = offer_from_wire(report.offer).tally.total if report.HasField("offer") else None
            answer = report.WhichOneof("answer"), report.refused, str(report.accepted), report.ByteSize()
            self.said.append((*answer, total, str(status.datasets), len(status.open_jobs), status.available))
        return report

    def live(self, weights):
        [event] = self.rng.choices(list(weights), weights.values())
        self.happened[event] += 1
        getattr(self, event)()
        return event

    def job(self):
        hub, names = self.hub, self.rng.choice(["abc", "abd", "abcd"])
        dataset = self.rng.choice(sorted(hub.homes["a"].registry.now().datasets))
        hub.plan(dataset=dataset)
        if self.rng.random() < 0.15:
            # The coordinator shows the others this silo's offer, and keeps theirs from it.
            reports = [hub.propose(name, hub.keys(names)) for name in names]
            for name in names[1:] if not reports[0].refused else ():
                hub.ask(name, cohort={"offers": [report.offer for report in reports]})
            return hub.end_all()
        event = "crash"
        for index in range(self.rng.choice([1, 3, 3, 3])):
            if event in ("crash", "restore") and not self.form(names):
                break
            if hub.step("a", index).refused:
                break
            people = hub.call(index)
            assert dataset not in self.by_user_id or not people & self.forgotten
            self.happened["left out"] += bool({person for person, _ in hub.rows} - people)
            if (event := self.live(MID_JOB)) == "abandon":
                return None
        return hub.end_all()

    def form(self, names):
        while (refusal := self.hub.try_to_form(names)) == wire.RECORD_BEHIND:
            self.happened["charged"] += 1
        if refusal == wire.SECOND_COPY:
            self.happened["second copy"] += 1
            self.crash()
        return not refusal

    def arrive(self):
        people = range(self.next_person, self.next_person + self.data.randrange(4))
        self.next_person = people.stop
        # A later export may hold a person again whom an earlier one had lost.
        gone = {self.data.randrange(self.next_person)} - {person for person, _ in self.hub.rows}
        self.hub.add(people, days_ago=self.data.choice([0, 0, 300]))
        self.hub.add(gone, days_ago=2000)

    def leave(self):
        self.hub.remove({self.data.randrange(1, self.next_person + 1)})

    def register(self):
        column, letter = self.rng.choice(COLUMNS)
        name = f"{column.lower().replace('_', '')}-{self.rng.randrange(2)}"
        self.hub.register(name, column, letter, file=f"export-{len(self.said)}-{column}-{name}")
        self.by_user_id |= {name} if letter == "p" else set()

    def forget(self):
        person, home = self.data.randrange(self.next_person), self.hub.homes["a"]
        home.forgotten.add(home.registry.now().dataset("poi"), [f"p{person}"])
        self.forgotten |= {person}

    def wait(self):
        self.clock.advance(self.rng.choice([1, 40, 200]))

    def crash(self):
        self.hub.restart("a")

    def copy(self):
        self.copies.append((self.hub.copy_of_a(), self.forgotten))

    def restore(self):
        if self.copies:
            folder, self.forgotten = self.copies.pop(self.rng.randrange(len(self.copies)))
            self.hub.start_from(folder)

    def clone(self):
        self.clones.append((self.hub.homes["a"], self.hub.silos["a"], self.forgotten))
        self.hub.start_from(self.hub.copy_of_a())

    def switch(self):
        if self.clones:
            self.clones.append((self.hub.homes["a"], self.hub.silos["a"], self.forgotten))
            self.hub.homes["a"], self.hub.silos["a"], self.forgotten = self.clones.pop(0)

    def nothing(self):
        pass

    abandon = nothing


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEDKG_HISTORIES", 3))))
def test_in_any_history_no_user_passes_the_cap_and_no_answer_depends_on_a_balance(
    tmp_path, clock, roll_call, seed
):
    start, lived = clock.moment, []
    for data_seed in 0, 1:
        clock.moment = start
        history = History(tmp_path / str(data_seed), clock, seed, data_seed=f"{seed} {data_seed}")
        # So that the two lives differ even if their random arrivals happen to agree.
        history.hub.add([PEOPLE - 1] * data_seed, days_ago=1000)
        for _ in range(60):
            history.live(EVENTS)
            clock.advance(0.01)
        assert JOB <= max(history.hub.sent.values()) <= cost_of(CAP, 1e-6)
        lived.append(history)
    assert lived[0].said == lived[1].said
    assert lived[0].hub.sent != lived[1].hub.sent and lived[0].happened["left out"]
