"""Damaged files: models' folders, packed catalogues, a silo's state, the coordinator's, and backups.

Opening and using one either works, or fails in a way that the commands explain in one line.
"""

import json
import shutil
from contextlib import closing, suppress

import numpy as np

import fedkg
from fedkg.errors import FedkgError
from fedkg.storage.journal import verified
from fedkg.task.registry import get_task
from fedkg.tasks.poi import serving as poi
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.personal import synthesis
from fedkg.tasks.sales import serving as sales
from fedkg_coordinator import backup, views
from fedkg_coordinator.home import Home as CoordinatorHome
from fedkg_coordinator.server import assemble
from fedkg_coordinator.states import JobState
from fedkg_crypto.errors import SecurityError
from fedkg_silo.budget import budgets, job_costs
from fedkg_silo.home import Home
from fedkg_silo.shared_model import SharedModel
from fuzz.cases import as_bytes, building, edit, edit_tensors
from fuzz.samples import POI_REQUEST, sales_request, unpack_stored_formats


class Target:
    def __init__(self, folder):
        self.stored, self.copy = unpack_stored_formats(folder / "stored"), folder / "copy"
        shutil.rmtree(self.stored / "silo/datasets/poi/models")
        shutil.copy(self.stored / "poi-private/catalog.bin", self.stored)
        CoordinatorHome(self.stored / "coordinator").database.close()  # Empties its write-ahead log.
        self.sound = Home(shutil.copytree(self.stored / "silo", folder / "sound"))
        self.check_ins = get_task("poi").read(self.stored / "poi-data/silos/a.csv")
        self.sales_request = sales.Request.parse(sales_request(fedkg.load(self.stored / "sales-private")))
        self.uses = {
            "catalog.bin": self._match,
            "poi-private": self._recommend,
            "poi-published": self._recommend,
            "sales-private": self._forecast,
            "silo": self._open_silo,
            "coordinator": self._open_coordinator,
            "hub.backup": self._restore,
        }
        names = (str(path.relative_to(self.stored)) for path in self.stored.rglob("*") if path.is_file())
        self.names = sorted(
            n for n in names if n.split("/")[0] in self.uses and not n.endswith((".lock", "-shm"))
        )

    def seeds(self):
        seeds = []
        for name in self.names:
            data = (self.stored / name).read_bytes()
            forms = [edit("$file", [at, 1, "\1"]) for at in (17, len(data) // 2, -60)]
            if name.endswith(".json") and "credentials" not in name:
                forms = [json.loads(data), forms[1]]
            elif name.endswith(".safetensors"):
                forms[1:] = (
                    edit_tensors("$file", fill=9, every=2),
                    edit_tensors("$file", rows=1, dtype="int8"),
                )
            elif name.endswith(".sqlite"):
                forms += [edit("$file", [end - 20, 1, "x"]) for end in range(4096, len(data), 4096)][:20]
            elif name.endswith(".backup"):
                forms += [edit("$file", [at, 1, "x"]) for at in range(-280, -50, 10)]
            seeds += [{"file": name, "bytes": form} for form in forms]
        return seeds

    def check(self, case):
        with building():
            name = self.names[self.names.index(case["file"])]
            data = as_bytes(case["bytes"], {"$file": (self.stored / name).read_bytes()})
        top = name.split("/")[0]
        shutil.rmtree(self.copy, ignore_errors=True)
        self.copy.mkdir()
        if top != name:
            shutil.copytree(self.stored / top, self.copy / top)
        (self.copy / name).write_bytes(data)
        (self.copy / f"{name}-wal").unlink(missing_ok=True)  # Its pages would cover the damage.
        with suppress(FedkgError, SecurityError):
            self.uses[top](self.copy / top)

    def _match(self, path):
        catalog = Catalog.unpack(path.read_bytes())
        assert catalog.pack() == path.read_bytes()
        assert self.check_ins.match(catalog).max() < len(catalog)

    def _recommend(self, folder):
        model = fedkg.load(folder, "poi")
        assert len(poi.answer(model, self.check_ins, poi.Request.parse(POI_REQUEST)).places) == 10
        synthesis.check_generator(model.generator, model.catalog, folder)
        synthesis.sample(model.generator, model.catalog, 1, seed=0, max_length=3)

    def _forecast(self, folder):
        answers = sales.answer(fedkg.load(folder, "sales"), None, self.sales_request).forecasts
        assert np.isfinite([answer.forecast for answer in answers]).all()

    def _open_silo(self, folder):
        """As the agent starts. A ledger that opens must say what it said before."""
        home, sound = Home(folder), self.sound
        with closing(home.database):
            home.database.check()
            assert home.ledger.accounts() == sound.ledger.accounts()
            assert home.registry.now() == sound.registry.now()
            assert home.unit_hash("x") == sound.unit_hash("x")
            assert home.identity_key.identity and home.credentials().own.subject
            assert budgets(home) and job_costs(home)
            shared, before = SharedModel.stored(home, "poi"), SharedModel.stored(sound, "poi")
            assert shared.state.keys() == before.state.keys()
            assert all(tensor.equal(before.state[name]) for name, tensor in shared.state.items())

    def _open_coordinator(self, folder):
        home = CoordinatorHome(folder)
        with closing(home.database):
            home.database.check()
            service = assemble(home).service
            assert home.authority
            list(verified(home.journal.entries()))
            service.roster.silos()
            for job in service.jobs.in_states(JobState):
                views.job_view(service.jobs, job)
                views.released_run(service.jobs, job)
            for schedule in service.schedules.all():
                views.schedule_view(service.planner, schedule)

    def _restore(self, path):
        backup.restore(path, path.with_name("restored"))
        self._open_coordinator(path.with_name("restored"))
