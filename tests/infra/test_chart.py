"""The rendered chart, against the commands that it runs and against Ray's autoscaler."""

import json
import logging
import shlex
import subprocess
from unittest.mock import patch

import pytest
import typer.main
from typer.testing import CliRunner

from cluster.cli import app
from cluster.sizing import parse_size


def parameters(words):
    name, *arguments = words[words.index("latefleet") + 1 :]
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


def serve_parameters(cluster):
    [controller] = cluster["spec"]["headGroupSpec"]["template"]["spec"]["initContainers"]
    return parameters(controller["args"])


def test_the_pods_commands_parse_and_keep_the_users_words(manifests, everything):
    rendered = manifests.render("search", everything)
    [cluster], [job] = (manifests.of_kind(rendered, kind) for kind in ("RayCluster", "CronJob"))
    served = serve_parameters(cluster)
    assert (served["index"], served["device"]) == (everything["index"], "cuda")
    assert served["take_over"] and served["log_requests"] and served["tls_cert"]
    [build] = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert parameters(build["command"])["index"] == everything["index"]
    [coordinator] = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert served["health"].endswith(f":{coordinator['readinessProbe']['grpc']['port']}")
    hook = coordinator["lifecycle"]["preStop"]["exec"]["command"][-1]
    assert parameters(shlex.split(hook))["name"] == served["name"]


def test_rays_autoscaler_reads_the_groups_without_an_error(manifests, everything):
    from ray.autoscaler._private.kuberay import autoscaling_config

    [cluster] = manifests.of_kind(manifests.render("search", everything), "RayCluster")
    cluster["metadata"]["namespace"] = "default"
    with patch.object(autoscaling_config, "logger", spec=logging.Logger) as logger:
        groups = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    assert not logger.error.called and not logger.warning.called
    offered = {name: each["resources"] for name, each in groups["available_node_types"].items()}
    assert offered["coordinator"] == {"CPU": 0, "coordinator": 1, "memory": 4 * 2**30}
    assert offered["worker"] == offered["gpu-builder"] == {"CPU": 8, "GPU": 1, "memory": 2**35}


def test_the_chart_takes_the_values_that_plan_prints(manifests):
    flags = ["--documents=5000000", "--tokens-per-document=780", "--device=cuda", "--json"]
    plan = json.loads(CliRunner().invoke(app, ["plan", *flags]).stdout)
    command = ["helm", "template", manifests.CHART, f"--set=index=gs://b,{plan['chart_values']}"]
    rendered = manifests.parse(subprocess.check_output(command, text=True))
    [cluster] = manifests.of_kind(rendered, "RayCluster")
    counts = [group["replicas"] for group in cluster["spec"]["workerGroupSpecs"]]
    assert counts == [plan["coordinators"], plan["workers"]]
    assert serve_parameters(cluster)["shards"] == plan["shards"]
    [worker] = cluster["spec"]["workerGroupSpecs"][1]["template"]["spec"]["containers"]
    disk = parse_size(worker["resources"]["requests"]["ephemeral-storage"])
    assert 0 <= disk - plan["worker_disk_bytes"] < 2**30


def test_the_pods_have_what_kuberays_operator_looks_for(manifests):
    values = {"index": "/i", "autoscaler": {"enabled": False}}
    [cluster] = manifests.of_kind(manifests.render("search", values), "RayCluster")
    pods = [pod["spec"] for pod, _ in manifests.ray_pods(cluster)]
    assert {pod["restartPolicy"] for pod in pods} == {"Never"}
    for container in (*pods[0]["initContainers"], *pods[0]["containers"]):
        assert {"name": "ray-logs", "mountPath": "/tmp/ray"} in container["volumeMounts"]
    offered = cluster["spec"]["workerGroupSpecs"][0]["rayStartParams"]["resources"]
    [for_the_shell], for_kuberay = shlex.split(offered), offered.strip("'\"` ")
    assert json.loads(for_the_shell) == json.loads(for_kuberay) == {"coordinator": 1}
    for name in ("1st", "my.search", "s" * 47):
        with pytest.raises(subprocess.CalledProcessError):
            manifests.render(name, values)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("fromDisk=true", "set `index`"),
        ("index=/i,shards=2", "shards"),
        ("index=/i,workers.memory=32", "memory"),
        ("index=/i,workers.cpusPerReplica=9", "cpusPerReplica"),
        ("index=/i,workers.cpusPerReplica=1.5", "cpusPerReplica"),
        ("index=/i,build.args={/corpus,--truncate,1000000}", "args"),  # or it would be 1e+06
        ("index=/i,autoscaler.enabled=false,workers.count=1", "need more workers"),
    ],
)
def test_values_that_could_not_serve_are_refused(manifests, values, cause):
    command = ["helm", "template", manifests.CHART, f"--set={values}"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode and cause in finished.stderr
