"""Renders the chart, and makes pods of a RayCluster as KubeRay does."""

import json
import subprocess
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from cluster.sizing import parse_size

REPOSITORY = Path(__file__).resolve().parents[2]
CHART = REPOSITORY / "infra" / "chart"
Manifest = dict[str, Any]
_RAY_IS_UP = {"httpGet": {"path": "/api/healthz", "port": 52365}, "periodSeconds": 5}


def render(release: str, values: Manifest) -> list[Manifest]:
    command = ["helm", "template", release, CHART, "--kube-version=1.34.0", "--values=-"]
    return parse(subprocess.check_output(command, input=json.dumps(values), text=True))


def parse(text: str) -> list[Manifest]:
    return list(filter(None, yaml.safe_load_all(text)))


def of_kind(manifests: list[Manifest], kind: str) -> list[Manifest]:
    return [each for each in manifests if each["kind"] == kind]


def ray_pods(cluster: Manifest) -> Iterator[tuple[Manifest, int]]:
    """Each group's pod, and how many of it to keep. The head is first."""
    name, spec = cluster["metadata"]["name"], deepcopy(cluster["spec"])
    secret = {"name": spec["authOptions"].get("secretName", name), "key": "auth_token"}
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod, is_head = group["template"], "groupName" not in group
        pod.setdefault("metadata", {}).setdefault("labels", {}).update(
            {
                "ray.io/cluster": name,
                "ray.io/node-type": "head" if is_head else "worker",
                "ray.io/group": group.get("groupName", "head"),
            }
        )
        container = pod["spec"]["containers"][0]
        limits = container["resources"]["limits"]
        address = "127.0.0.1:6379" if is_head else f"{name}-head-svc:6379"
        flags = {
            "num-cpus": limits["cpu"],
            "memory": parse_size(limits["memory"]),
            "metrics-export-port": 8080,
            "dashboard-agent-listen-port": 52365,
            **({"dashboard-host": "0.0.0.0"} if is_head else {"address": address}),
            **group["rayStartParams"],
        }
        start = ["ray start --block", *["--head"] * is_head, *(f"--{n}={flags[n]}" for n in flags)]
        container["command"] = ["/bin/bash", "-c", "--", " ".join(start)]
        container.setdefault("readinessProbe", _RAY_IS_UP)
        added = [
            {"name": "RAY_ADDRESS", "value": address},
            {"name": "RAY_AUTH_MODE", "value": "token"},
            {"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": secret}},
        ]
        own = {each["name"] for each in container["env"]}
        container["env"] = container["env"] + [each for each in added if each["name"] not in own]
        yield pod, group.get("replicas", 1)
