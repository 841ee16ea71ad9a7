"""Installs the chart on a real kube-apiserver and etcd, on loopback. No pod runs."""

import json
import os
import secrets
import shutil
import socket
import subprocess
from base64 import b64decode
from contextlib import ExitStack
from pathlib import Path

import pytest

from coordinator.rpc.access import Access
from shard_worker.rpc.secret import self_signed
from tests.support.waiting import eventually

pytestmark = pytest.mark.ci
CUSTOM_KINDS = {
    "RayCluster": "ray.io",
    "PodMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
}


class Api:
    def __init__(self, folder):
        self.environment = os.environ | {"HOME": str(folder), "KUBECONFIG": str(folder / "config")}

    def run(self, *command, given=None, check=True):
        text = None if given is None else json.dumps(given)
        done = subprocess.run(
            command, input=text, env=self.environment, capture_output=True, text=True
        )
        assert not check or not (done.returncode or done.stderr), done.stderr  # nor a warning
        return done

    def create(self, manifest, *flags, check=True):
        command = ["kubectl", "create", "--validate=strict", "-f", "-", *flags]
        return self.run(*command, given=manifest, check=check)

    def get(self, *what):
        return json.loads(self.run("kubectl", "get", *what, "-o", "json").stdout)

    def await_kinds(self):
        """kubectl fails, rather than waits, on a definition that has no conditions yet."""
        command = "kubectl", "wait", "--for=condition=Established", "crd", "--all"
        eventually(lambda: not self.run(*command, check=False).returncode)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    for program in ("etcd", "kube-apiserver", "kubectl"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on PATH")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    port, *others = free_ports(3)
    store, peer = (f"http://127.0.0.1:{each}" for each in others)
    certificate, key = folder / "tls.crt", folder / "tls.key"
    for path, pem in zip((certificate, key), self_signed("localhost"), strict=True):
        path.write_bytes(pem)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    etcd = f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}"
    server = (
        f"--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={port} --endpoint-reconciler-type=none --token-auth-file=tokens "
        "--tls-cert-file=tls.crt --tls-private-key-file=tls.key --authorization-mode=RBAC "
        "--service-account-key-file=tls.crt --service-account-signing-key-file=tls.key "
        "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24"
    )
    cluster = {"server": f"https://localhost:{port}", "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))
    api = Api(folder)
    with ExitStack() as stack:
        for program, flags in (("etcd", etcd), ("kube-apiserver", server)):
            process = subprocess.Popen([program, *flags.split()], cwd=folder)
            stack.enter_context(process)
            stack.callback(process.kill)
        eventually(
            lambda: not api.run("kubectl", "get", "ns", "default", check=False).returncode, 120
        )
        level = "pod-security.kubernetes.io/enforce=restricted"
        api.run("kubectl", "label", "namespace", "default", level)
        for kind, group in CUSTOM_KINDS.items():
            api.create(definition_without_schema(kind, group))
        api.await_kinds()
        yield api


def definition_without_schema(kind, group):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def install(api, manifests, release, values):
    """Helm installs it, and each object and each pod is validated strictly."""
    for manifest in manifests.render(release, values):
        api.create(manifest, "--dry-run=server")
    api.run("helm", "install", release, manifests.CHART, "--values=-", given=values)
    cluster = api.get("raycluster", release)
    pods = [pod for pod, _ in manifests.ray_pods(cluster)]
    if options := cluster["spec"].get("autoscalerOptions"):
        autoscaler = {"name": "autoscaler", "image": "the-heads"}
        pods[0]["spec"]["containers"] += [
            autoscaler | {"securityContext": options["securityContext"]}
        ]
    if values.get("build"):
        pods.append(
            api.get("cronjob", f"{release}-build")["spec"]["jobTemplate"]["spec"]["template"]
        )
    for pod in pods:
        pod |= {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["name"] = "pod"
        api.create(pod, "--dry-run=server")
    return pods


def test_the_defaults_install_at_the_restricted_level_with_secrets_that_last(
    api, manifests, tmp_path
):
    pods = install(api, manifests, "plain", {"index": "s3://bucket/index"})
    del pods[0]["spec"]["securityContext"]["seccompProfile"]
    assert "violates PodSecurity" in api.create(pods[0], "--dry-run=server", check=False).stderr

    def made():
        return api.get("secret", "plain-tokens")["data"] | api.get("secret", "plain-tls")["data"]

    first = made()
    for name, value in first.items():
        (tmp_path / name).write_bytes(b64decode(value))
    access = Access.read(tmp_path / "tokens", tmp_path / "tls.crt", tmp_path / "tls.key", None)
    assert access.is_safe_remotely
    # The autoscaler owns a group's count once it has changed it.
    added = [{"op": "replace", "path": "/spec/workerGroupSpecs/1/replicas", "value": 5}]
    api.run("kubectl", "patch", "raycluster", "plain", "--type=json", "-p", json.dumps(added))
    upgrade = ["--reuse-values", "--force-conflicts", "--set=coordinators.count=3"]
    api.run("helm", "upgrade", "plain", manifests.CHART, *upgrade)
    assert made() == first
    assert api.get("pdb", "plain-coordinator")["spec"]["minAvailable"] == 2


def test_every_option_installs_and_a_build_can_be_started_twice(api, manifests, everything):
    assert len(install(api, manifests, "full", everything)) == 5
    for job in ("first", "second"):
        api.run("kubectl", "create", "job", job, "--from=cronjob/full-build")


def test_the_chart_installs_with_its_optional_parts_off(api, manifests):
    off = {"enabled": False}
    values = {"index": "/i", "tokensSecret": "own", "networkPolicy": False, "tls": off}
    install(api, manifests, "bare", values | {"autoscaler": off, "head": {"storage": off}})
    assert "bare-" not in api.run("kubectl", "get", "secrets,pvc,networkpolicies").stdout


def test_the_cluster_matches_kuberays_own_schema(api, manifests, everything):
    if not (folder := os.environ.get("KUBERAY_CRDS")):
        pytest.skip("KUBERAY_CRDS does not name the folder of KubeRay's CRDs")
    api.run("kubectl", "delete", "crd", "rayclusters.ray.io")
    api.run("kubectl", "create", "-f", Path(folder, "ray.io_rayclusters.yaml"))
    api.await_kinds()
    install(api, manifests, "checked", everything)
    [cluster] = manifests.of_kind(manifests.render("misspelt", everything), "RayCluster")
    cluster["spec"]["workerGroupSpecs"][0]["replica"] = 1
    assert "unknown field" in api.create(cluster, check=False).stderr
