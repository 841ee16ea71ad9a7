"""A Ray cluster of several nodes on this machine, each in a network namespace of its own.

The namespaces have no route out, and every process ends with the one that made them.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from bench.server import COMMAND

from cluster.runtime.startup import NO_OUTSIDE_CONTACT

HEAD = "10.77.0.1"
RAY_ADDRESS = f"{HEAD}:6379"
JOBS_URL = "http://127.0.0.1:8265"  # in the head's namespace
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
_NODE = ["--memory=3000000000", "--object-store-memory=80000000", '--resources={"TPU": 0}']


def isolate() -> None:
    """Runs this program again as the first process of new namespaces, unless it is that."""
    if os.getpid() != 1 or set(psutil.net_if_addrs()) != {"lo"}:
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, *sys.argv])


class Lab:
    """Starts, cuts off and kills the nodes, which are known by their numbers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._nodes: dict[int, subprocess.Popen] = {}  # the head is 1
        self._last = 1
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.environment = os.environ | {
            "HOME": str(folder),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # for jobs
            "XDG_CACHE_HOME": str(cache),
            "RAY_TMPDIR": str(folder),
            **NO_OUTSIDE_CONTACT,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
            "HF_HUB_OFFLINE": "1",
        }
        _ip("link set lo up")
        _ip("link add lab type bridge")
        _ip(f"address add {HEAD}/24 dev lab")
        _ip("link set lab up")

    def start(self, workers: int, jobs: bool = False) -> None:
        head = ["--head", f"--node-ip-address={HEAD}", f"--include-dashboard={jobs}"]
        self._nodes[1] = self._launch([*_RAY, *_NODE, *head, "--num-cpus=0"], 1)
        self._await(1)
        for _ in range(workers):  # in turn, since they choose their sockets' names in one folder
            self.add_node()

    @property
    def workers(self) -> int:
        return len(self._nodes) - 1

    def node_of(self, pid: int) -> int:
        ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(node for node, process in self._nodes.items() if process.pid in ancestors)

    def named(self, title: str) -> list[psutil.Process]:
        processes = psutil.process_iter(["cmdline"], ad_value=[])
        return [each for each in processes if title in "".join(each.info["cmdline"][:1])]

    def partition(self, node: int) -> None:
        """Silently drops the node's packets."""
        _ip(f"link set node{node} nomaster")

    def kill(self, node: int) -> None:
        started = self._nodes.pop(node)
        if started.poll() is None:
            root = psutil.Process(started.pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            started.wait()

    def kill_all(self) -> None:
        for node in list(self._nodes):
            self.kill(node)

    def demands(self) -> str:
        """What Ray's autoscaler sees as waiting."""
        command = [*_RAY[:3], "status", f"--address={RAY_ADDRESS}"]
        shown = subprocess.check_output(command, env=self.environment, text=True, timeout=120)
        return shown.partition("Demands:")[2]

    def latefleet(self, *arguments: object) -> Any:
        command = [*COMMAND, *map(str, arguments), "--json"]
        return json.loads(subprocess.check_output(command, env=self.environment, timeout=600))

    def add_node(self) -> None:
        node = self._last = self._last + 1
        address = f"10.77.0.{node}"
        wire = (
            f"ip link set lo up; ip link add eth0 type veth peer name node{node} netns 1; "
            f'ip address add {address}/24 dev eth0; ip link set eth0 up; echo; read _; exec "$@"'
        )
        ray = [*_RAY, *_NODE, f"--address={RAY_ADDRESS}", f"--node-ip-address={address}"]
        shell = ["unshare", "--net", "sh", "-ec", wire, "sh", *ray, "--num-cpus=2"]
        process = self._nodes[node] = self._launch(shell, node)
        self._await(node, "\n")
        _ip(f"link set node{node} master lab up")
        assert process.stdin is not None
        process.stdin.write(b"\n")
        process.stdin.close()
        self._await(node)

    def _launch(self, command: list[str], node: int) -> subprocess.Popen:
        environment = self.environment | {"PYTHONUNBUFFERED": "1"}
        with (self.folder / f"node{node}.log").open("w") as log:
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )

    def _await(self, node: int, text: str = "Ray runtime started") -> None:
        deadline = time.monotonic() + 300
        while text not in (log := (self.folder / f"node{node}.log").read_text()):
            if self._nodes[node].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"node {node} did not start:\n{log}")
            time.sleep(0.1)


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
