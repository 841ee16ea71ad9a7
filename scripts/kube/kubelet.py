"""Runs a pod's containers in namespaces of their own, and probes and restarts them.

This machine's files stand in for the image. Limits and security contexts are not applied, and all
of a pod's containers see all of its volumes.
"""

import os
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from signal import SIGTERM

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from huggingface_hub.constants import HF_HUB_CACHE

from cluster.runtime.startup import NO_OUTSIDE_CONTACT
from kube.manifests import Manifest

BRIDGE, NETWORK = "pods", "10.77.0"
_OWN_FOLDERS = ("proc", "tmp", "var")
_BACK_OFF_SECONDS = 10  # the kubelet's first
_FRESH = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


class Pod:
    def __init__(self, manifest: Manifest, number: int, source: Path, storage: Path) -> None:
        """`source` is the checkout that the image was built from. `storage` has `hosts`, and a
        folder for each Secret and each claim."""
        self.labels, self._spec = manifest["metadata"]["labels"], manifest["spec"]
        self.name, self.address = f"pod{number}", f"{NETWORK}.{number}"
        self.has_started = self.is_ready = self.is_terminating = False
        self._source, self._storage, self._root = source, storage, storage / self.name
        self._sidecars = self._spec.get("initContainers", [])
        [self._main] = self._spec["containers"]
        self._ended = threading.Event()
        self.processes: dict[str, subprocess.Popen] = {}  # by container

    def start(self) -> None:
        self._sandbox = self._make_sandbox()
        for container in (*self._sidecars, self._main):
            self._launch(container)
        for task in (self._probe_main, self._restart_sidecars):
            threading.Thread(target=task, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set() or self.processes[self._main["name"]].poll() is not None

    def execute(self, command: list[str]) -> None:
        """As `kubectl exec` does."""
        if code := self._run(self._main, command).wait():
            raise RuntimeError(f"{shlex.join(command)} ended with {code} in {self.name}")

    def signal(self, container: str, number: int) -> None:
        psutil.Process(self.processes[container].pid).children()[0].send_signal(number)

    def delete(self) -> None:
        """Ends it gracefully, as an eviction does."""
        self.is_terminating = True
        if hook := self._main.get("lifecycle", {}).get("preStop"):
            self._run(self._main, hook["exec"]["command"]).wait()
        self.signal(self._main["name"], SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.processes[self._main["name"]].wait(self._spec["terminationGracePeriodSeconds"])
        self.kill()

    def kill(self) -> None:
        self._ended.set()
        self.is_ready = False
        with suppress(psutil.NoSuchProcess):
            self._sandbox.kill()  # the first process of a namespace takes the others with it

    def _make_sandbox(self) -> psutil.Process:
        root, name = self._root, self.name
        shared = [each for each in Path("/").iterdir() if each.name not in _OWN_FOLDERS]
        paths = [*filter(Path.is_dir, shared), self._source, Path(sys.prefix), _CACHE]
        mounts = {str(each): each for each in paths} | self._volumes()
        for path in (*mounts, *_OWN_FOLDERS, "/latefleet-home"):
            (root / path.lstrip("/")).mkdir(parents=True, exist_ok=True)
        (root / "latefleet-home/ray_bootstrap_config.yaml").write_text("{}")
        steps = [
            *(["mount", "--rbind", source, f"{root}{path}"] for path, source in mounts.items()),
            ["mount", "--bind", self._storage / "hosts", root / "etc/hosts"],
            ["mount", "-t", "proc", "proc", root / "proc"],
            ["hostname", name],
            ["exec", "chroot", root, "sh", "-c", "echo; sleep infinity & wait"],
        ]
        script = "; ".join(shlex.join(map(str, step)) for step in steps)
        namespaces = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child"]
        with (self._storage / f"{name}.log").open("w") as log:
            command = [*namespaces, "sh", "-ec", script]
            outer = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        assert outer.stdout is not None and outer.stdout.readline(), f"{name} did not start"
        [sandbox] = psutil.Process(outer.pid).children()
        ip(f"link add {name} type veth peer name eth0 netns {sandbox.pid}")
        ip(f"link set {name} master {BRIDGE} up")
        inside = f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up"
        command = ["nsenter", f"--target={sandbox.pid}", "--net", "ip", "-batch", "-"]
        subprocess.run(command, input=inside, text=True, check=True)
        return sandbox

    def _volumes(self) -> dict[str, Path]:
        folders = {}
        for volume in self._spec.get("volumes", ()):
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            name = claim or volume.get("secret", {}).get("secretName")
            folders[volume["name"]] = self._storage / (name or f"{self.name}-{volume['name']}")
            if "secret" not in volume:
                folders[volume["name"]].mkdir(exist_ok=True)
        containers = (*self._sidecars, self._main)
        mounts = [mount for each in containers for mount in each.get("volumeMounts", ())]
        return {mount["mountPath"]: folders[mount["name"]] for mount in mounts}

    def _launch(self, container: Manifest) -> None:
        command = [*container["command"], *container.get("args", ())]
        self.processes[container["name"]] = self._run(container, command)

    def _run(self, container: Manifest, command: list[str]) -> subprocess.Popen:
        environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "PYTHONPATH": str(self._source),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "HOME": "/latefleet-home",
            "XDG_CACHE_HOME": str(_CACHE),
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            **NO_OUTSIDE_CONTACT,
        }
        for each in container["env"]:
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            stored = secret and (self._storage / secret["name"] / secret["key"]).read_text()
            environment[each["name"]] = stored or each["value"]
        enter = ["nsenter", f"--target={self._sandbox.pid}", "-n", "-m", "-u", "-p", "-r", "-w"]
        with (self._storage / f"{self.name}-{container['name']}.log").open("a") as log:
            return subprocess.Popen([*enter, *command], env=environment, stdout=log, stderr=log)

    def _restart_sidecars(self) -> None:
        while not self._ended.wait(0.2):
            for sidecar in self._sidecars:
                has_ended = self.processes[sidecar["name"]].poll() is not None
                if has_ended and not self._ended.wait(_BACK_OFF_SECONDS):
                    self._launch(sidecar)

    def _probe_main(self) -> None:
        startup, liveness = (self._main.get(f"{kind}Probe") for kind in ("startup", "liveness"))
        if startup and not any(self._results(startup)):
            self.kill()
        self.has_started = bool(startup)
        threading.Thread(target=self._probe_readiness, daemon=True).start()
        if liveness:
            for _ in self._results(liveness):
                pass
            self.kill()

    def _probe_readiness(self) -> None:
        while not self._ended.is_set():
            for is_up in self._results(self._main["readinessProbe"]):
                self.is_ready |= is_up
                self.has_started |= is_up
            self.is_ready = False

    def _results(self, probe: Manifest) -> Iterator[bool]:
        """Ends when the probe has failed too often in a row, or the pod has ended."""
        failures, pause = 0, probe.get("initialDelaySeconds", 0)
        while failures < probe.get("failureThreshold", 3) and not self._ended.wait(pause):
            is_up = _answers(self.address, probe)
            failures, pause = 0 if is_up else failures + 1, probe.get("periodSeconds", 10)
            yield is_up


def _answers(address: str, probe: Manifest) -> bool:
    timeout = probe.get("timeoutSeconds", 1)
    with suppress(OSError, HTTPException, grpc.RpcError):
        if http := probe.get("httpGet"):
            connection = HTTPConnection(address, http["port"], timeout)
            connection.request("GET", http["path"])
            return connection.getresponse().status < 400
        if tcp := probe.get("tcpSocket"):
            socket.create_connection((address, tcp["port"]), timeout).close()
            return True
        with grpc.insecure_channel(f"{address}:{probe['grpc']['port']}", _FRESH) as channel:
            request = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
            response = health_pb2_grpc.HealthStub(channel).Check(request, timeout)
            return response.status == response.SERVING
    return False


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
