import shutil
from pathlib import Path

import pytest


@pytest.fixture
def manifests(monkeypatch):
    """The drill's module that renders the chart and makes pods of a RayCluster."""
    if not shutil.which("helm"):
        pytest.skip("helm is not on PATH")
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "scripts")
    from kube import manifests

    return manifests


@pytest.fixture
def everything():
    """Values that turn on each optional part of the chart."""
    return {
        "index": "s3://bucket/it's an index: #1",
        "fromDisk": True,
        "serveArgs": ["--log-requests"],
        "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
        "envFrom": [{"secretRef": {"name": "storage"}}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "service": {"http": True, "type": "LoadBalancer"},
        "workers": {"gpus": 1, "gpuShare": 0.5, "cpusPerReplica": 4},
        "head": {"storage": {"className": "fast"}},
        "build": {"args": ["/data/corpus.jsonl", "--device=cuda"], "gpuWorkers": {"maxCount": 4}},
        "monitoring": {"prometheus": True, "grafana": True},
    }
