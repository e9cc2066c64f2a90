"""The deployment files, as their own tools read them."""

import json
import shlex

import yaml

from monitoring.rig import DEPLOY, tool

COMPOSE_FILE = DEPLOY / "compose/compose.yaml"
LEAST_VALUES = {
    "coordinator": {"image": {"repository": "fedkg"}, "address": "hub.example:8443"},
    "silo": {
        "image": {"repository": "fedkg"},
        "invitationSecret": "invitation",
        "data": {"claim": "tables", "file": "check-ins.csv"},
    },
}


def compose():
    words = "--env-file", "/dev/null", "--file", COMPOSE_FILE, "config", "--format", "json"
    return json.loads(tool("docker-compose", *words, env={"GRAFANA_PASSWORD": "chosen"}))


def helm(verb, side, values, *words, **options):
    words = verb, *words, DEPLOY / f"helm/fedkg-{side}", "--values", "-"
    return tool("helm", *words, stdin=json.dumps(values), env={"KUBECONFIG": "/dev/null"}, **options)


def render(side, release="north", **values):
    return list(
        filter(None, yaml.safe_load_all(helm("template", side, LEAST_VALUES[side] | values, release)))
    )


def only(objects, kind):
    [found] = [each for each in objects if each["kind"] == kind]
    return found


def pod_of(objects):
    return only(objects, "StatefulSet")["spec"]["template"]["spec"]


def dockerfile(instruction):
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{instruction} ")]


def image_defaults():
    """The image's entry point, and fedkg's variables in its environment."""
    [entry_point] = dockerfile("ENTRYPOINT")
    pairs = (word.split("=") for line in dockerfile("ENV") for word in line.split())
    return json.loads(entry_point), {name: value for name, value in pairs if name.startswith("FEDKG_")}


def unit(name):
    """A service's command line and environment."""
    lines = (DEPLOY / f"systemd/fedkg-{name}.service").read_text().splitlines()
    settings = dict(line.split("=", 1) for line in lines if "=" in line)
    return shlex.split(settings["ExecStart"]), dict(
        pair.split("=") for pair in settings["Environment"].split()
    )


def rules(side):
    [group] = yaml.safe_load((DEPLOY / f"prometheus/{side}.rules.yml").read_text())["groups"]
    return group["rules"]


def dashboards():
    return {
        file.stem: json.loads(file.read_text()) for file in sorted(DEPLOY.glob("grafana/dashboards/*.json"))
    }
