"""Installs the chart, or upgrades to it, and then breaks its pods."""

import os
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from kube.callers import ADDRESS, Truth, Writer, searching
from kube.control_plane import ControlPlane
from kube.kubelet import Pod
from kube.manifests import REPOSITORY, of_kind, parse, render
from latefleet import Client, LatefleetError

RELEASE, CLAIM = "search", "latefleet-data"
SHARDS, REPLICAS = 2, 2  # not the chart's initial layout, so that losing the saved one shows
VALUES = {
    "index": "/data/index",
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": CLAIM}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    "coordinators": {"cpu": 1},
    "workers": {"cpu": 2, "cpusPerReplica": 0.25},
}
_PATIENCE_SECONDS = 240
Figures = dict[str, Any]


class Drills:
    def __init__(self, plane: ControlPlane, truth: Truth, dim: int, away_seconds: float) -> None:
        self._plane, self._truth, self._away_seconds = plane, truth, away_seconds
        self._manifests = render(RELEASE, VALUES)
        self._selector = of_kind(self._manifests, "Service")[0]["spec"]["selector"]
        plane.apply(of_kind(self._manifests, "Secret"), REPOSITORY)
        os.environ["LATEFLEET_TOKEN"] = (plane.storage / f"{RELEASE}-tokens/admin").read_text()
        os.environ["LATEFLEET_TLS_CA"] = str(plane.storage / f"{RELEASE}-tls/ca.crt")
        plane.selector = self._selector
        self._writer = Writer(dim)

    def install(self) -> Figures:
        start = time.monotonic()
        self._plane.apply(of_kind(self._manifests, "RayCluster"), REPOSITORY)
        _wait(lambda: len(self._plane.ready(self._selector)) == 2)
        return {"ready_s": round(time.monotonic() - start, 1)}

    def upgrade(self, previous: Path) -> Figures:
        """Serves with the manifests in the checkout `previous`, and follows docs/kubernetes.md."""
        plane, folder = self._plane, previous / "infra/kuberay"
        old = [each for path in folder.glob("*.yaml") for each in parse(path.read_text())]
        for secret in ("tokens", "tls"):
            shutil.copytree(
                plane.storage / f"{RELEASE}-{secret}", plane.storage / f"latefleet-{secret}"
            )
        plane.apply(old, previous)
        plane.selector = of_kind(old, "Service")[0]["spec"]["selector"]
        _wait(lambda: len(plane.ready({"ray.io/cluster": "latefleet"})) == 3)
        [head] = plane.pods(plane.selector)
        [job] = [each for each in old if each["metadata"]["name"] == "latefleet-serve"]
        head.execute(shlex.split(job["spec"]["entrypoint"]))
        self._await_writes()
        with self._under_load() as figures, ExitStack() as restarted:
            with self._writer.paused:
                with searching(previous, self._truth) as before:
                    figures |= self.install()
                    plane.selector = self._selector
                    after = restarted.enter_context(searching(previous, self._truth))
                head.execute(["latefleet", "stop"])
                plane.delete_cluster("latefleet")
            self._await_writes()
        for name in ("searches", "failed", "wrong", "errors"):
            figures[name] += before[name] + after[name]
        return figures

    def scale(self) -> Figures:
        with self._under_load() as figures, Client(ADDRESS) as client:
            client.scale(SHARDS, REPLICAS)
        return figures

    def head(self) -> Figures:
        with self._under_load() as figures:
            before = self._replicas()
            with self._plane.replacing:
                self._pod("head").kill()
                time.sleep(self._away_seconds)
            figures["whole_s"] = self._seconds_until_whole()
            figures["holds"] = self._replicas() == before
        return figures

    def controller(self) -> Figures:
        return self._after(lambda: self._pod("head").signal("controller", signal.SIGKILL))

    def coordinator(self) -> Figures:
        return self._after(lambda: self._pod("coordinator").kill())

    def worker(self) -> Figures:
        return self._after(lambda: self._pod("worker").kill())

    def eviction(self) -> Figures:
        return self._after(lambda: self._pod("coordinator").delete())

    def head_and_volume(self) -> Figures:
        """Ray forgets everything, so every pod is replaced."""

        def lose() -> None:
            with self._plane.replacing:
                others = self._plane.pods({"ray.io/node-type": "worker"})
                self._pod("head").kill()
                time.sleep(1)
                shutil.rmtree(self._plane.storage / f"{RELEASE}-ray-state")
            _wait(lambda: all(pod.has_ended for pod in others))

        return self._after(lose) | {"may_interrupt": True}

    def _after(self, fault: Callable[[], None]) -> Figures:
        with self._under_load() as figures:
            fault()
            figures["whole_s"] = self._seconds_until_whole()
        return figures

    @contextmanager
    def _under_load(self) -> Iterator[Figures]:
        written = len(self._writer.acknowledged)
        with searching(REPOSITORY, self._truth) as figures:
            yield figures
        figures |= {"writes": len(self._writer.acknowledged) - written, "lost": self._writer.lost()}

    def _await_writes(self) -> None:
        written = len(self._writer.acknowledged)
        _wait(lambda: len(self._writer.acknowledged) > written + 3)

    def _pod(self, component: str) -> Pod:
        return self._plane.pods({"app.kubernetes.io/component": component})[0]

    def _replicas(self) -> set[tuple[int, str, int]]:
        with Client(ADDRESS) as client:
            shards = client.status(timeout=10).shards
        return {(each.shard, each.node, each.pid) for each in shards if each.state == "ready"}

    def _seconds_until_whole(self) -> float:
        """Whole means both coordinators, each shard on both workers, and a working controller."""

        def is_whole() -> bool:
            workers = self._plane.ready({"app.kubernetes.io/component": "worker"})
            wanted = {(shard, pod.name) for shard in range(SHARDS) for pod in workers}
            placed = {replica[:2] for replica in self._replicas()}
            has_pods = len(self._plane.ready(self._selector)) == 2 and len(workers) == REPLICAS
            return has_pods and placed == wanted

        start = time.monotonic()
        _wait(is_whole)
        with Client(ADDRESS) as client:  # only the controller answers this
            _wait(lambda: client.scale(replicas=REPLICAS, timeout=_PATIENCE_SECONDS))
        return round(time.monotonic() - start, 1)


def _wait(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(LatefleetError):
            if condition():
                return
        time.sleep(0.5)
    raise TimeoutError(f"the cluster did not recover in {_PATIENCE_SECONDS} s")
