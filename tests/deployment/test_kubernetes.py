"""Helm installs the charts into a real control plane on loopback. It has no node, so pods stay pending."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from federations import Federation, wait_for
from fedkg_crypto.certificates import TlsKey
from monitoring.manifests import LEAST_VALUES
from monitoring.rig import DEPLOY, program, tool
from monitoring.test_charts import EVERYTHING

pytestmark = pytest.mark.deployment


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes = folder, []
        self.environment = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def start(self):
        addresses, token = Federation(self.folder), secrets.token_hex(16)
        api, etcd, peers = (addresses.free_address() for _ in range(3))
        key = TlsKey().private.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        (self.folder / "accounts.key").write_bytes(key)
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.launch(
            "etcd",
            *(f"--{name}-client-urls=http://{etcd}" for name in ("listen", "advertise")),
            *(f"--{name}-peer-urls=http://{peers}" for name in ("listen", "initial-advertise")),
            f"--initial-cluster=default=http://{peers}",
        )
        self.launch(
            "kube-apiserver",
            f"--etcd-servers=http://{etcd}",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            f"--secure-port={api.rpartition(':')[2]}",
            *("--cert-dir=certificates", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-account-{name}-file=accounts.key" for name in ("key", "signing-key")),
            f"--service-account-issuer=https://{api}",
            "--service-cluster-ip-range=192.0.2.0/24",
        )
        server = {"server": f"https://{api}", "certificate-authority": "certificates/apiserver.crt"}
        configuration = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").touch(0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(configuration))
        asking = [program("kubectl"), "get", "--raw=/readyz"]
        environment = os.environ | self.environment
        self.until(lambda: subprocess.run(asking, env=environment, capture_output=True).returncode == 0)
        self.launch(
            "kube-controller-manager",
            *("--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"),
            "--controllers=statefulset,serviceaccount,garbagecollector",
        )

    def launch(self, name, *words):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen([program(name), *words], cwd=self.folder, stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)
        self.processes.append(process)

    def until(self, condition):
        def holds():
            assert all(process.poll() is None for process in self.processes), f"see the logs in {self.folder}"
            return condition()

        return wait_for(holds, timeout=600, pause=1)

    def kubectl(self, *words, **options):
        return tool("kubectl", *words, env=self.environment, **options)

    def helm(self, *words, values=None):
        return tool("helm", *words, stdin=json.dumps(values), env=self.environment)

    def listed(self, namespace, kind):
        return json.loads(self.kubectl("get", kind, "--namespace", namespace, "--output=json"))["items"]

    def restricted_namespace(self, name):
        self.kubectl("create", "namespace", name)
        self.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        self.until(lambda: self.listed(name, "serviceaccounts"))
        return name


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as control_plane:
        control_plane.start()
        yield control_plane


def test_the_restricted_standard_is_enforced(cluster):
    namespace = cluster.restricted_namespace("plain")
    complaint = cluster.kubectl("run", "plain", "--image=fedkg", "--namespace", namespace, succeeds=False)
    assert "violates PodSecurity" in complaint


@pytest.mark.parametrize("side", LEAST_VALUES)
@pytest.mark.parametrize("values", ["least", "all"])
def test_a_chart_installs_and_upgrades_under_the_restricted_standard_and_its_volume_stays(
    cluster, side, values
):
    namespace = cluster.restricted_namespace(f"{side}-{values}")
    # The Prometheus Operator's kinds are not installed.
    more = EVERYTHING[side] | {"monitoring": {"enabled": False}} if values == "all" else {}
    release = "north", DEPLOY / f"helm/fedkg-{side}", "--namespace", namespace

    def images():
        return [pod["spec"]["containers"][0]["image"] for pod in cluster.listed(namespace, "pods")]

    cluster.helm("install", *release, "--values=-", values=LEAST_VALUES[side] | more)
    [first] = cluster.until(images)
    assert first.startswith("fedkg:") and len(cluster.listed(namespace, "networkpolicies")) == 1
    # The pod has never been ready, as after a mistake in the values.
    cluster.helm("upgrade", *release, "--reuse-values", "--set=image.tag=next")
    cluster.until(lambda: images() == ["fedkg:next"])
    cluster.helm("uninstall", "north", "--namespace", namespace)
    cluster.until(lambda: not images())
    [claim] = cluster.listed(namespace, "persistentvolumeclaims")
    assert claim["metadata"]["name"] == "state-north-0" and "deletionTimestamp" not in claim["metadata"]
