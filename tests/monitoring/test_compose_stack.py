"""The Compose stack's command lines train a healthy job under a real Prometheus. Then a job goes wrong."""

import re
import signal
import time
from types import SimpleNamespace

import pytest

from federations import QUICK
from fedkg_cli.federation import COORDINATOR
from monitoring.manifests import compose, dashboards, image_defaults, unit
from monitoring.prometheus import Prometheus
from monitoring.rig import BIN, DEPLOY, ROOT, Rig, tool
from monitoring.web import fetch

pytestmark = pytest.mark.monitoring

SERVING, KILLED = "university", "harbour"


class Stack(Rig):
    def __init__(self, folder):
        super().__init__(folder)
        self.described, self.serving = compose()["services"], self.free_address()
        self.silos = self.described["admin"]["environment"]["SILOS"].split()

    def command(self, service):
        """The arguments of `execute`. A service sees only the volumes that it mounts."""
        described, defaults = self.described[service], image_defaults()[1]
        name = service if service in self.silos else COORDINATOR
        moves = self.moves_for(name, defaults["FEDKG_HOME"])
        moves |= {"coordinator:8443": self.address, "/opt/trial": DEPLOY / "compose"}
        for volume in described["volumes"]:
            moves.setdefault(volume["target"], self.folder / volume["source"]).mkdir(exist_ok=True)
        words = described["entrypoint"] + (described.get("command") or [])
        return name, words, defaults | described["environment"], moves

    def up(self):
        """In the order of `depends_on`."""
        self.keep_running(*self.command("coordinator"))
        health_check = self.described["coordinator"]["healthcheck"]["test"][1:]
        port = {"/9464": "/" + self.metrics[COORDINATOR].partition(":")[2]}
        self.until(lambda: self.execute("probe", health_check, {}, port).wait() == 0, "health")
        self.complete(*self.command("admin"))
        for silo in self.silos:
            self.keep_running(*self.command(silo))

    def watch(self):
        targets = {f"{silo}:9465": self.metrics[silo] for silo in self.silos}
        serving = f'{{targets: ["{self.serving}"], labels: {{silo: {SERVING}}}}}'
        token = f'authorization: {{credentials_file: "{self.silo(SERVING).token_path}"}}'
        more = f"  - {{job_name: fedkg-serve, {token}, static_configs: [{serving}]}}\n"
        return Prometheus(self, targets | {"coordinator:9464": self.metrics[COORDINATOR]}, more)

    def serve(self):
        """The stack serves no model, so this is the systemd unit's command line."""
        moves = {
            "/opt/fedkg/bin": BIN,
            "/var/lib/fedkg-silo": self.home(SERVING),
            "127.0.0.1:8080": self.serving,
        }
        self.until((self.home(SERVING) / "enrolled").exists, "enrolment")
        self.keep_running("serve", *unit("serve"), moves)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("compose")) as stack:
        stack.up()
        stack.serve()
        prometheus, began = stack.watch(), time.time()
        stack.until_trained(stack.silos)
        prometheus.until('up{job="fedkg-serve"} == 1')
        signed = {"Authorization": f"Bearer {stack.silo(SERVING).token_path.read_text()}"}
        request = {"user_id": f"{SERVING}-000"}
        stack.until(lambda: fetch(stack.serving, "/recommend", request, signed), "an answer")
        prometheus.until("fedkg_serve_request_duration_seconds_count > 0")
        prometheus.until("count(fedkg_silo_model_created_timestamp_seconds) == 3")
        prometheus.until("count(count by (silo) (fedkg_silo_gain)) == 3")
        # Long enough for the rules to have seen the job's end.
        time.sleep(5)
        healthy = time.time()
        exposed = [fetch(address, "/metrics") for address in stack.metrics.values()]
        exposed.append(fetch(stack.serving, "/metrics", headers=signed))

        catalog = stack.home(COORDINATOR) / "catalog.csv"
        # Enough rounds that the kill falls within the last stage. Between stages it would cost no step.
        choices = "--epsilon=0.05", "--deadline=30", "--rounds=30", *QUICK
        stack.admin("submit", "poi", "--catalog", catalog, *choices)
        stack.wait_for_job(2, lambda job: job.steps_done > 0.4 * job.steps)
        stack.stop(KILLED, signal.SIGKILL)
        prometheus.until('ALERTS{alertname="FedkgSiloDown", alertstate="firing"}')
        sick = time.time()
        yield SimpleNamespace(
            stack=stack, prometheus=prometheus, exposed=exposed, began=began, healthy=healthy, sick=sick
        )


def shown(story, board, title, when, silo=SERVING):
    """The last value under each of a panel's legends."""
    [panel] = [panel for panel in dashboards()[board]["panels"] if panel["title"] == title]
    answers = [story.prometheus.answer(query, when, when, silo) for query in panel["targets"]]
    return {legend: points[-1][1] for answer in answers for legend, points in answer.items()}


@pytest.mark.parametrize("board", ["training", "budgets", "silo"])
def test_every_query_of_every_panel_returns_data(story, board):
    empty = [
        query["expr"]
        for panel in dashboards()[board]["panels"]
        for query in panel["targets"]
        if not story.prometheus.answer(query, story.began, story.healthy, SERVING)
    ]
    assert not empty


def test_the_silo_variable_lists_the_silos(story):
    query = dashboards()["silo"]["templating"]["list"][1]["query"]
    series, label = query.removeprefix("label_values(").removesuffix(")").split(", ")
    assert story.prometheus.ask(f"label/{label}/values", **{"match[]": series}) == sorted(story.stack.silos)


def test_every_service_follows_prometheus_conventions(story):
    assert len(story.exposed) == 5
    for text in story.exposed:
        assert "fedkg_" in text
        assert tool("promtool", "check", "metrics", stdin=text) == ""


def test_every_metric_is_in_the_manual(story):
    exported = set(re.findall(r"^# TYPE (fedkg_\w+)", "".join(story.exposed), re.MULTILINE))
    assert exported == set(re.findall(r"`(fedkg_\w+)`", (ROOT / "docs/monitoring.md").read_text()))


def test_every_series_that_a_rule_reads_exists(story):
    known = set(story.prometheus.ask("label/__name__/values"))
    rules = [rule for group in story.prometheus.ask("rules")["groups"] for rule in group["rules"]]
    assert all(rule["health"] == "ok" for rule in rules)
    assert {name for rule in rules for name in re.findall(r"[\w:]*fedkg_[\w:]+", rule["query"])} <= known


def test_a_healthy_default_job_fires_no_alert(story):
    ever = f'max_over_time(ALERTS{{alertstate="firing"}}[{int(story.healthy - story.began)}s])'
    assert story.prometheus.ask("query", query=ever, time=story.healthy)["result"] == []
    for board in dashboards():
        assert shown(story, board, "Health", story.healthy) == {"": 0}
        assert shown(story, board, "Who must act", story.healthy) == {"Nobody": 0}


def test_the_top_row_tells_a_sick_job_and_says_who_must_act(story):
    assert shown(story, "training", "Health", story.sick) == {"": 2}
    assert shown(story, "training", "Who must act", story.sick).keys() == {
        f"operator of {KILLED}: FedkgSiloDown",
        "admin: FedkgNoiseDrownsSignal",
    }
    assert shown(story, "training", "Job", story.sick).keys() == {"poi: waiting, recommender"}
    assert shown(story, "training", "Silos", story.sick) == {s: s != KILLED for s in story.stack.silos}
    assert shown(story, "training", "Lost steps", story.sick) == {"poi": 1}
    assert shown(story, "silo", "Health", story.sick) == {"": 0}


def test_a_second_start_submits_nothing_and_the_silos_return_clears_its_alert(story):
    stack = story.stack
    stack.admin("cancel", 2)
    stack.complete(*stack.command("admin"))
    assert len(stack.listed(COORDINATOR, "admin", "jobs")) == 2
    stack.keep_running(*stack.command(KILLED))
    story.prometheus.until('absent(ALERTS{alertname="FedkgSiloDown"})')
