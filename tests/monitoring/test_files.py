"""The image, the Compose file, the units and the dashboards pass their own tools' checks."""

import json
import re
import shutil
import sys

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from monitoring.manifests import COMPOSE_FILE, compose, dashboards, dockerfile
from monitoring.rig import BIN, DEPLOY, tool

pytestmark = pytest.mark.monitoring


def test_the_image_lints_and_does_not_run_as_root():
    assert tool("hadolint", DEPLOY / "Dockerfile") == ""
    stages = re.split(r"^FROM ", (DEPLOY / "Dockerfile").read_text(), flags=re.MULTILINE)
    last_users = [users[-1] for stage in stages if (users := re.findall(r"^USER (.*)", stage, re.MULTILINE))]
    assert last_users == ["10001:10001"] * 2
    assert dockerfile("FROM")[-1] == "runtime"


def test_compose_has_no_default_password():
    words = "--env-file", "/dev/null", "--file", COMPOSE_FILE, "config"
    assert "choose a password" in tool("docker-compose", *words, env={"GRAFANA_PASSWORD": ""}, succeeds=False)


def test_compose_publishes_only_grafana_on_loopback_and_grafana_does_not_call_home():
    stack = compose()
    services = stack["services"]
    published = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", [])]
    assert published == [("grafana", "127.0.0.1")]
    open_networks = {name for name, network in stack["networks"].items() if not network.get("internal")}
    assert [name for name, each in services.items() if open_networks & set(each.get("networks", []))] == [
        "grafana"
    ]
    for switch in "REPORTING_ENABLED", "CHECK_FOR_UPDATES", "CHECK_FOR_PLUGIN_UPDATES":
        assert services["grafana"]["environment"][f"GF_ANALYTICS_{switch}"] == "false"


def test_in_compose_only_silos_reach_the_fingerprints_and_each_its_own_state():
    services, users = compose()["services"], {}
    for name, service in services.items():
        for volume in service["volumes"]:
            users.setdefault(volume["source"], set()).add(name)
            assert volume["type"] == "volume" or (DEPLOY / volume["source"]).exists()
    silos = set(services["admin"]["environment"]["SILOS"].split())
    assert len(silos) == 3
    assert users["fingerprints"] == silos
    assert all(users[name] == {name} for name in silos)


def test_the_units_verify_and_are_hardened(tmp_path):
    units = shutil.copytree(DEPLOY / "systemd", tmp_path / "units")
    for service in units.glob("*.service"):
        service.write_text(service.read_text().replace("/opt/fedkg/bin", str(BIN)))
        # The threshold is in tenths, on a scale from 0 to 10. Without the drop-in, each scores about 9.
        tool("systemd-analyze", "security", "--offline=true", "--threshold=15", service)
    # This makes a warning, such as one about an unknown setting, a failure.
    tool(
        "systemd-analyze", "verify", "--recursive-errors=no", *units.glob("*.service"), *units.glob("*.timer")
    )


def test_the_committed_dashboards_are_current(tmp_path):
    tool(sys.executable, DEPLOY / "grafana/build.py", tmp_path)
    built = {file.stem: json.loads(file.read_text()) for file in tmp_path.iterdir()}
    assert built == dashboards(), "run `python deploy/grafana/build.py`"


@pytest.mark.parametrize("name", ["training", "budgets", "silo"])
def test_a_dashboard_fits_grafanas_schema_and_explains_itself(name):
    board = dashboards()[name]
    register_default_plugins()
    # Reading drops whatever the schema does not know.
    assert json.loads(JSONEncoder().encode(Dashboard.from_json(board))) == board
    assert board["templating"]["list"][0]["type"] == "datasource"
    top_row = [panel["title"] for panel in board["panels"] if panel["gridPos"]["y"] == 0]
    assert top_row[:2] == ["Health", "Who must act"]
    for panel in board["panels"]:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        for query in panel["targets"]:
            assert query["datasource"]["uid"] == "${datasource}"
            if "epsilon" in query["expr"]:
                assert all(f"{{{{{label}}}}}" in query["legendFormat"] for label in ("unit", "delta", "c"))
