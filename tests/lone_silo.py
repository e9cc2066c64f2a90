"""A silo after its first job, with no coordinator: its commands and its server as real processes."""

import http.client
import json
import re

import numpy as np

from federations import Federation, wait_for
from fedkg.engine.job import Job
from fedkg.engine.spec import JobRequest
from fedkg.privacy.accounting import cost_of
from fedkg.simulation import private_steps
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg_crypto.hashing import sha256
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, erasure, joining, personal
from fedkg_silo.shared_model import SharedModel
from fedkg_silo.versions import Versions
from stand_ins import StandInCoordinator


def after_a_job(folder, **town):
    """Silo `silo` took no part in the job, and has just fetched its model. It has fitted nothing yet."""
    hub = StandInCoordinator(folder, ["silo", "b", "c"], **town)
    tables = [get_task("poi").read(hub.data / f"silos/{name}.csv") for name in "bc"]
    *_, (_, snapshot, _) = private_steps(hub.job, tables)
    outcome = wire.Outcome(job=hub.hash, spec=hub.text, model=hub.model(snapshot.for_silos.state))
    assert hub.ask("silo", outcome=outcome).HasField("accepted")
    hub.home, hub.file = hub.homes["silo"], hub.data / "silos/silo.csv"
    hub.versions = Versions(hub.home, "poi")
    return hub


def add_rows(hub, user, place, count=12):
    with hub.file.open("a") as file:
        file.writelines(f"{user},2025-02-{day + 1:02}T12:00:00Z,{place},48.5,11.5\n" for day in range(count))


def add_sales(hub, **columns):
    """Registers four stores with two series each as the data set `sales`, and fits its first model."""
    file, days = hub.data / "sales.csv", np.datetime64("2025-01-01") + np.arange(60)
    rows = (
        f"s{series},store{series // 2},{day},{100 * (series + 1) + number % 7}\n"
        for series in range(8)
        for number, day in enumerate(days)
    )
    file.write_text("series_id,store,date,sales\n" + "".join(rows))
    datasets.register(hub.home, datasets.examine(file, ReadOptions(columns=columns), task="sales", name=None))
    request = JobRequest(task="sales", settings={"horizon": 7})
    spec = request.fix(number=2, cost=cost_of(4, 1e-6), public=b"", roster_size=3)
    job = Job(spec, b"")
    SharedModel(sha256(spec.to_bytes()), job, job.start().for_silos.state, final=True).store(hub.home)
    assert personal.catch_up(hub.home, "sales") == 1
    return file


def request_to(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        text = body if isinstance(body, str | None) else json.dumps(body)
        connection.request(
            "POST" if text else "GET", path, text, {"Content-Type": "application/json", **headers}
        )
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.getheader("Model-Version")
    except ConnectionError:
        return None, "", None
    finally:
        connection.close()


def sample(text, name, **labels):
    """A metric's value in a scrape."""
    lines = re.findall(rf"^{name}(\S*) (\S+)$", text, re.MULTILINE)
    [value] = (float(v) for found, v in lines if all(f'{k}="{each}"' in found for k, each in labels.items()))
    return value


class Server:
    def __init__(self, operator, *options):
        self.address = operator.free_address()
        self.process = operator.launch("", ["silo", "serve", "--listen", self.address, *options])
        wait_for(lambda: request_to(self.address, "/health")[0])
        self._token_path = operator.folder / "silo/serve.token"

    def call(self, path, body=None, **headers):
        token = self._token_path.read_text()
        return request_to(self.address, path, body, Authorization=f"Bearer {token}", **headers)

    def answer(self, path, **body):
        status, text, _ = self.call(path, body)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name, **labels):
        return sample(self.call("/metrics")[1], name, **labels)

    def version(self):
        return json.loads(self.call("/health")[1]).get("version")


class Operator(Federation):
    def home(self, name):
        return self.folder

    def command(self, *words):
        """Its exit code and all that it printed. It is forked with torch loaded, which saves seconds."""
        self.log("command").write_text("")
        code = self.launch("command", ["silo", *words]).wait()
        return code, self.log("command").read_text()

    def log(self, name):
        return self.folder / f"{name or 'service'}.log"


def model_server(operator, model, *options):
    """Starts `fedkg serve`. Gives its address and token."""
    address = operator.free_address()
    process = operator.services["serve"] = operator.launch(
        "", ["serve", model, "--listen", address, *options]
    )
    wait_for(lambda: process.poll() is not None or request_to(address, "/health")[0])
    assert process.poll() is None, operator.log("").read_text()
    return address, (operator.folder / "serve.token").read_text()


def after_jobs_of_its_own(folder):
    """Silo `a` has taken part in two jobs at epsilon 4, with other partners in each, and forgotten a user."""
    hub = StandInCoordinator(folder, users=40)
    home = hub.homes["a"]
    named = [f"{name}-partner={hub.homes[name].identity_key.identity.fingerprint}" for name in "bcd"]
    joining.change_trust(home, named, remove=False)
    for number, cohort in enumerate(["abc", "abd"], 1):
        hub.plan(task_settings={"rounds": 1, "steps": 1}, number=number)
        hub.form(cohort)
        assert all(hub.step("a", step.index).HasField("release") for step in hub.job.spec.steps)
        hub.ask("a", outcome=wire.Outcome(job=hub.hash, spec=hub.text, model=hub.model()))
        personal.catch_up(home, "poi")
    erasure.forget(home, None, ["a-user-1"])
    return hub
