"""Runs pytest in a network of its own, which has only loopback."""

import shutil
import socket
import subprocess
import sys

import pytest

_ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--mount"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "-"),
]


def run_isolated(*arguments):
    if not shutil.which("unshare") or subprocess.run([*_ISOLATED, "true"]).returncode:
        pytest.skip("needs network namespaces, and ip")
    command = [*_ISOLATED, sys.executable, "-m", "pytest", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def check_isolated():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it by run_isolated"
