import kubernetes_validate
import pytest

from monitoring.manifests import LEAST_VALUES, helm, only, pod_of, render, rules

pytestmark = pytest.mark.monitoring

PEERS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "watchers"}}}]
HUB = [{"ipBlock": {"cidr": "192.0.2.7/32"}}]
BOTH = {
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "state": {"storageClass": "fast"},
    "image": {"repository": "fedkg", "pullSecrets": [{"name": "registry"}]},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
}
EVERYTHING = {
    "coordinator": BOTH
    | {
        "otherNames": ["192.0.2.7"],
        "service": {"type": "LoadBalancer"},
        "networkPolicy": {"metricsFrom": PEERS},
    },
    "silo": BOTH
    | {
        "gpu": {"count": 1},
        "ranks": 2,
        "trust": ["south=0000"],
        "policy": {"hours": ["22:00-06:00"], "timezone": "Europe/Paris", "epsilon_total": 6.5},
        "serve": {"enabled": True, "tokenSecret": "token"},
        "networkPolicy": {"coordinator": HUB, "metricsFrom": PEERS, "serveFrom": PEERS},
    },
}
each_side = pytest.mark.parametrize("side", LEAST_VALUES)


@each_side
@pytest.mark.parametrize("everything", [False, True])
def test_a_chart_lints_and_renders_valid_confined_objects(side, everything):
    values = EVERYTHING[side] if everything else {}
    helm("lint", side, LEAST_VALUES[side] | values, "--strict")
    objects = render(side, **values)
    for each in objects:
        # The Prometheus Operator's kinds are not in Kubernetes' schemas.
        if each["apiVersion"] != "monitoring.coreos.com/v1":
            kubernetes_validate.validate(each, "1.33", strict=True)
    pod, claims = pod_of(objects), only(objects, "StatefulSet")["spec"]["volumeClaimTemplates"]
    volumes = {volume["name"] for volume in pod["volumes"]} | {claim["metadata"]["name"] for claim in claims}
    assert pod["securityContext"]["runAsNonRoot"]
    assert {"startupProbe", "livenessProbe", "readinessProbe"} <= pod["containers"][0].keys()
    for container in pod["initContainers"] + pod["containers"]:
        assert {"state"} <= {mount["name"] for mount in container["volumeMounts"]} <= volumes
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["limits"]["memory"]


@pytest.mark.parametrize(
    ("side", "name"), [(side, name) for side in LEAST_VALUES for name in LEAST_VALUES[side]]
)
def test_a_missing_value_is_named(side, name):
    values = {key: value for key, value in LEAST_VALUES[side].items() if key != name}
    assert f"set {name}" in helm("template", side, values, "north", succeeds=False)


@each_side
def test_the_service_monitor_reaches_real_ports_under_the_names_that_the_rules_expect(side):
    objects = render(side, **EVERYTHING[side])
    monitor = only(objects, "ServiceMonitor")["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    services = [o for o in objects if o["kind"] == "Service" and wanted <= o["metadata"]["labels"].items()]
    targets = {port["name"]: port["targetPort"] for service in services for port in service["spec"]["ports"]}
    opened = {port["name"] for container in pod_of(objects)["containers"] for port in container["ports"]}
    for endpoint in monitor["endpoints"]:
        assert targets[endpoint["port"]] in opened
        assert endpoint["relabelings"][0]["replacement"] in rules(side)[0]["expr"]
    assert only(objects, "PrometheusRule")["spec"]["groups"][0]["rules"] == rules(side)


def test_a_silo_only_dials_out():
    policy = only(render("silo"), "NetworkPolicy")["spec"]
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    assert "ingress" not in policy
    assert {port["port"] for rule in policy["egress"] for port in rule["ports"]} == {8443, 53}

    policy = only(render("silo", **EVERYTHING["silo"]), "NetworkPolicy")["spec"]
    assert policy["egress"][0]["to"] == HUB
    assert [rule["from"] for rule in policy["ingress"]] == [PEERS, PEERS]


def test_a_load_balancer_does_not_expose_the_coordinators_metrics():
    services = [
        o["spec"] for o in render("coordinator", **EVERYTHING["coordinator"]) if o["kind"] == "Service"
    ]
    [balanced] = [service for service in services if service.get("type") == "LoadBalancer"]
    assert [port["targetPort"] for port in balanced["ports"]] == ["grpc"]


def test_only_the_agent_asks_for_the_gpu_and_policy_values_keep_their_types():
    pod = pod_of(render("silo", **EVERYTHING["silo"]))
    containers = pod["initContainers"] + pod["containers"]
    assert [each["name"] for each in containers if "nvidia.com/gpu" in each["resources"]["limits"]] == [
        "agent"
    ]
    expected = ["epsilon_total=6.5", 'hours=["22:00-06:00"]', "timezone=Europe/Paris"]
    assert containers[0]["args"][-3:] == [f"--policy={line}" for line in expected]
