import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Chromium calls its makers whatever it is told, so it gets a network with only loopback.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def test_the_console_in_a_browser():
    if not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs network namespaces, and ip")
    command = [*ISOLATED, sys.executable, "-m", "pytest", Path(__file__).with_name("in_browser.py")]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
