"""Stand-ins for KubeRay, which replaces pods, and for the cluster's DNS and one Service."""

import secrets
import socket
import threading
import time
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from kube.kubelet import BRIDGE, NETWORK, Pod, ip
from kube.manifests import Manifest, of_kind, ray_pods

PORT = 50051


class ControlPlane:
    """Use it only inside a network namespace that has no route out."""

    def __init__(self, storage: Path) -> None:
        self.storage = storage
        self.selector: Mapping[str, str] = {}  # of the Service on localhost
        self.replacing = threading.Lock()  # while it is held, no pod is replaced
        self._groups: list[tuple[Manifest, int, Path]] = []
        self._pods: list[Pod] = []
        self._numbers = count(2)
        ip("link set lo up")
        ip(f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge")
        ip(f"address add {NETWORK}.1/24 dev {BRIDGE}")
        ip(f"link set {BRIDGE} up")
        for task in (self._replace_pods, self._serve):
            threading.Thread(target=task, daemon=True).start()

    def apply(self, manifests: list[Manifest], source: Path) -> None:
        for secret in of_kind(manifests, "Secret"):
            data = {key: b64decode(value) for key, value in secret["data"].items()}
            self._store(secret["metadata"]["name"], data)
        for cluster in of_kind(manifests, "RayCluster"):
            name = cluster["spec"]["authOptions"].get("secretName", cluster["metadata"]["name"])
            self._store(name, {"auth_token": secrets.token_hex(32).encode()})
            self._groups += [(pod, replicas, source) for pod, replicas in ray_pods(cluster)]

    def delete_cluster(self, name: str) -> None:
        with self.replacing:
            kept = [g for g in self._groups if g[0]["metadata"]["labels"]["ray.io/cluster"] != name]
            self._groups = kept
        for pod in self.pods({"ray.io/cluster": name}):
            pod.kill()

    def pods(self, selector: Mapping[str, str]) -> list[Pod]:
        return [p for p in self._pods if selector.items() <= p.labels.items() and not p.has_ended]

    def ready(self, selector: Mapping[str, str]) -> list[Pod]:
        return [pod for pod in self.pods(selector) if pod.is_ready and not pod.is_terminating]

    def start_pod(self, manifest: Manifest, source: Path) -> Pod:
        """Each pod has a new address, which the head's Service must then give."""
        pod = Pod(manifest, next(self._numbers), source, self.storage)
        lines = ["127.0.0.1 localhost"]
        for each in (*self.pods({}), pod):
            is_head = each.labels.get("ray.io/node-type") == "head"
            service = f"{each.labels['ray.io/cluster']}-head-svc" if is_head else ""
            lines.append(f"{each.address} {each.name} {service}")
        (self.storage / "hosts").write_text("\n".join(lines) + "\n")
        pod.start()
        self._pods.append(pod)
        return pod

    def _store(self, name: str, data: Mapping[str, bytes]) -> None:
        (self.storage / name).mkdir()
        for key, value in data.items():
            (self.storage / name / key).write_bytes(value)

    def _replace_pods(self) -> None:
        while True:
            time.sleep(0.5)
            with self.replacing:
                for pod in self._pods:
                    if pod.has_ended:
                        pod.kill()
                # One starts at a time, since Ray allows a node only 15 s and they share the cores.
                for manifest, replicas, source in self._groups:
                    is_short = len(self.pods(manifest["metadata"]["labels"])) < replicas
                    if is_short and all(pod.has_started for pod in self.pods({})):
                        self.start_pod(manifest, source)

    def _serve(self) -> None:
        """Gives each new connection to a ready pod, where it stays."""
        listener = socket.create_server(("127.0.0.1", PORT))
        for turn in count():
            caller, _ = listener.accept()
            pods = self.ready(self.selector)
            try:
                server = socket.create_connection((pods[turn % len(pods)].address, PORT), 1)
            except (ZeroDivisionError, OSError):
                caller.close()
                continue
            server.settimeout(None)
            for ends in ((caller, server), (server, caller)):
                threading.Thread(target=_forward, args=ends, daemon=True).start()


def _forward(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
