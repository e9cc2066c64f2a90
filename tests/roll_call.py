"""An independent count of what a silo sent: each person adds 1 to their own element of the total."""

import shutil
from collections import defaultdict

import numpy as np

import fedkg
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.tables.options import ReadOptions
from fedkg_silo import datasets
from fedkg_silo.home import Home
from stand_ins import StandInCoordinator, set_policy

PEOPLE = 400
# A job at epsilon 4 has three steps, each of which takes the largest share that a step may.
STEP = cost_of(4, 1e-6) / 20
JOB = 3 * STEP


def epsilon_for(jobs):
    """A cap that pays for so many jobs."""
    return epsilon_of(jobs * JOB * (1 + 1e-6), 1e-6)


class RollCall(fedkg.Stage):
    @staticmethod
    def encode(prepared, unit, rng):
        """Ids are a letter and the person's number. The other silos' ids are longer, and count as nobody."""
        person = unit.id[1:]
        return {"index": np.array([int(person)]), "value": np.ones(1)} if person.isdigit() else None

    def query(self, context, state):
        return fedkg.Statistic(PEOPLE)

    def apply_update(self, context, step, state, total):
        return state


class RollCallCoordinator(StandInCoordinator):
    """Silo a is under test, with a cap that pays for two jobs. The others accept everything."""

    def __init__(self, folder, clock):
        super().__init__(folder)
        self.folder, self.clock, self.sent = folder, clock, defaultdict(float)
        for name in "bcd":
            set_policy(self.homes[name], epsilon_total=100)
        set_policy(self.homes["a"], epsilon_total=epsilon_for(2), epsilon_per_year=100)
        self.rows, self._files, self._copies = [], {}, 0
        self.add([0], days_ago=1000)
        self.register("poi")

    def add(self, people, days_ago=0):
        moment = self.clock.now().timestamp() - days_ago * 86_400
        self.rows += [(person, np.datetime64(int(moment), "s")) for person in people]
        self.export()

    def remove(self, people):
        self.rows = [row for row in self.rows if row[0] not in people]
        self.export()

    def export(self):
        for path, (column, letter) in self._files.items():
            lines = (f"{letter}{person},{time}Z,place-1,48,11\n" for person, time in self.rows)
            path.write_text(f"{column},timestamp,poi_id,latitude,longitude\n{''.join(lines)}")

    def register(self, name, column="user_id", letter="p", file=None):
        """Another export of the same rows. Another column holds other ids for the same people."""
        path = self.folder / f"{file or name}.csv"
        self._files[path] = column, letter
        self.export()
        options = ReadOptions(columns={"user_id": column})
        datasets.register(self.homes["a"], datasets.examine(path, options, task="poi", name=name))
        for peer in "bcd":
            if name not in self.homes[peer].registry.now().datasets:
                own = shutil.copy(self.data / f"silos/{peer}.csv", self.folder / f"{peer}-{name}.csv")
                datasets.register(
                    self.homes[peer], datasets.examine(own, ReadOptions(), task="poi", name=name)
                )

    def copy_of_a(self):
        """The folder as it is now, as a careless operator would copy it."""
        self._copies += 1
        home, ignore = self.homes["a"], shutil.ignore_patterns("ledger*")
        copy = shutil.copytree(home.folder, self.folder / f"copy-{self._copies}", ignore=ignore)
        with home.database.snapshot() as snapshot:
            (copy / "ledger.sqlite").write_bytes(snapshot.read())
        return copy

    def start_from(self, folder):
        self.homes["a"] = Home(folder)
        self.restart("a")

    def try_to_form(self, names="abc"):
        """Silo a's refusal, or 0."""
        self.cohort = names
        reports = [self.propose(name, self.keys(names)) for name in names]
        if not reports[0].refused:
            cohort = {"offers": [report.offer for report in reports]}
            reports = [self.ask(name, cohort=cohort) for name in names]
        assert not any(report.refused for report in reports[1:])
        return reports[0].refused

    def call(self, index):
        """Takes a step, and gives the people in its total."""
        total = self.total(index, [self.step(name, index) for name in self.cohort])[:PEOPLE]
        people = set(np.flatnonzero(total).tolist())
        assert np.allclose(total[sorted(people)], 1, atol=self.params(index).grid)
        for person in people:
            self.sent[person] += self.params(index).cost
        return people

    def end_all(self):
        for name in self.homes:
            self.end(name)

    def run(self, steps=3, names="abc", **job):
        """A new job from start to end. Gives the people who were in it."""
        self.plan(**job)
        assert self.try_to_form(names) == 0
        called = [self.call(index) for index in range(steps)]
        self.end_all()
        self.clock.advance(0.01)
        assert all(people == called[0] for people in called)
        return called[0]
