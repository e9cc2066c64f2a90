"""The charts' and the units' command lines each finish the same job, on different data.

So whatever differs between the two coordinators' metrics depends on the data, on noise or on timing.
"""

import re
import shutil
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from federations import QUICK, write_town
from fedkg.engine.history import summarise
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator.blobs import Blobs
from fedkg_coordinator.home import Home
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.learning_metrics import learning_metrics
from monitoring.manifests import image_defaults, pod_of, render, unit
from monitoring.rig import BIN, Rig
from monitoring.web import fetch

pytestmark = pytest.mark.monitoring

SILOS = "north", "south"
TOKEN = "a token for this test"
TIMING = re.compile(
    r"process_|\w+_timestamp_seconds|fedkg_member_answer_seconds|fedkg_step_phase_duration_seconds"
    # These are polled.
    r"|fedkg_rpcs_total code=\w+ method=(Exchange|Heartbeat|CheckIn|ListJobs|Describe)"
)


class Pair(Rig):
    def train(self):
        number = self.submit("--least-cohort=2", "--rounds=2", "--set=steps=5", *QUICK)
        self.until_trained(SILOS)
        text = fetch(self.metrics[COORDINATOR], "/metrics")
        hub = Home(self.home(COORDINATOR) / "coordinator")
        released = Jobs(hub, Blobs(hub.database)).history(number)
        return SimpleNamespace(metrics=samples(text_string_to_metric_families(text)), released=released)


class Cluster(Pair):
    def container(self, name, container):
        """The arguments of `execute`. A container sees only the volumes that it mounts."""
        entry_point, environment = image_defaults()
        environment |= {each["name"]: each["value"] for each in container["env"]}
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        moves = self.moves_for(name, mounts.pop("state")) | {"0.0.0.0:8080": self.serving}
        moves |= {
            path: self.folder / "volumes" / name / volume
            for volume, path in mounts.items()
            if volume != "tmp"
        }
        return name, container.get("command", entry_point) + container["args"], environment, moves

    def __exit__(self, *failure):
        # Killing the launcher would leave its ranks behind.
        if SILOS[1] in self.services:
            self.stop(SILOS[1])
        super().__exit__(*failure)

    def initialise(self, name, pod):
        for container in pod["initContainers"]:
            self.complete(*self.container(name, container))

    def run_pod(self, name, pod):
        self.initialise(name, pod)
        main, *others = pod["containers"]
        self.keep_running(*self.container(name, main))
        for other in others:
            self.keep_running(other["name"], *self.container(name, other)[1:])
        path = main["startupProbe"]["httpGet"]["path"]
        self.until(lambda: fetch(self.metrics[name], path), "the start-up probe")

    def install(self):
        """As in docs/deploying.md: install, swap fingerprints, delete the invitation, upgrade."""
        self.serving, values = self.free_address(), {"policy": {"least_cohort": 2}}
        self.run_pod(COORDINATOR, pod_of(render("coordinator", address=self.address)))
        for name in SILOS:
            volumes = self.folder / "volumes" / name
            self.admin("invite", name, "--out", volumes / "invitation/invitation")
            for volume in "data", "token":
                (volumes / volume).mkdir()
            shutil.copy(self.data / f"silos/{name}.csv", volumes / "data/check-ins.csv")
            (volumes / "token/token").write_text(TOKEN)
            self.initialise(name, pod_of(render("silo", name, **values)))
            shutil.rmtree(volumes / "invitation")
        trust = [re.search(rf"^{name}=.*", self.log(name).read_text(), re.MULTILINE)[0] for name in SILOS]
        for ranks, name in enumerate(SILOS, 1):
            serve = {"enabled": name == SILOS[0], "tokenSecret": "token"}
            self.run_pod(name, pod_of(render("silo", name, trust=trust, serve=serve, ranks=ranks, **values)))


class Machines(Pair):
    def command(self, name, service):
        words, environment = unit(service)
        return (
            name,
            words,
            environment,
            self.moves_for(name, environment["FEDKG_HOME"]) | {"/opt/fedkg/bin": BIN},
        )

    def install(self):
        self.run(COORDINATOR, "coordinator", "init", "--address", self.address)
        self.keep_running(*self.command(COORDINATOR, "coordinator"))
        joining = "--task=poi", "--policy=least_cohort=2", "--data"
        self.enrol({name: [*joining, self.data / f"silos/{name}.csv"] for name in SILOS})
        for name in SILOS:
            self.keep_running(*self.command(name, "silo"))


def samples(families):
    return {
        " ".join([sample.name, *(f"{k}={v}" for k, v in sorted(sample.labels.items()))]): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture(scope="module")
def by_helm(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("helm")) as cluster:
        cluster.data = write_town(cluster.folder / "data", SILOS, users=3, visits=5)
        cluster.install()
        run, request = cluster.train(), {"user_id": "north-user-0"}
        signed = {"Authorization": f"Bearer {TOKEN}"}
        run.answer = cluster.until(lambda: fetch(cluster.serving, "/recommend", request, signed), "an answer")

        def counted():
            metrics = fetch(cluster.serving, "/metrics", headers=signed)
            return float(re.search(r"fedkg_serve_request_duration_seconds_count (\S+)", metrics)[1])

        # Requests that came while the model was loading have been counted too.
        before = counted()
        fetch(cluster.serving, "/recommend", request, signed)
        run.answer_without_token = fetch(cluster.serving, "/recommend", request)
        run.requests_counted = counted() - before
    return run


@pytest.fixture(scope="module")
def by_systemd(tmp_path_factory):
    with Machines(tmp_path_factory.mktemp("systemd")) as machines:
        machines.data = write_town(machines.folder / "data", SILOS, users=41, visits=23)
        machines.install()
        run = machines.train()
        machines.complete(*machines.command(SILOS[0], "refresh"))
        run.log = machines.log(SILOS[0]).read_text()
        run.exit_codes = [machines.stop(name) for name in (*SILOS, COORDINATOR)]
    return run


def test_the_charts_finish_a_job_and_serve_its_model(by_helm):
    assert by_helm.metrics["fedkg_job_state dataset=poi state=finished"] == 1
    assert "place-" in by_helm.answer
    assert by_helm.answer_without_token is None
    assert by_helm.requests_counted == 1


def test_the_units_finish_a_job_refresh_its_model_and_stop_cleanly(by_systemd):
    assert by_systemd.metrics["fedkg_job_state dataset=poi state=finished"] == 1
    assert re.search("Version 2 is now in use|The model in use did better", by_systemd.log)
    assert by_systemd.exit_codes == [0, 0, 0]


def test_a_coordinators_metrics_depend_on_data_only_through_releases_and_timing(by_helm, by_systemd):
    others = []
    for run in by_helm, by_systemd:
        released = samples(learning_metrics({"poi": run.released}))
        assert released.items() <= run.metrics.items()
        loss = summarise(run.released)[-1].metrics["loss"]
        assert released["fedkg_job_released_loss dataset=poi stage=recommender"] == loss
        rest = run.metrics.keys() - released.keys()
        others.append({key: run.metrics[key] for key in rest if not TIMING.match(key)})
    assert others[0] == others[1]
    assert others[0]["fedkg_received_bytes_total"] > 0
