"""Runs the commands of docs/rag.md as one shell script, with tiny models."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from coordinator import Searcher
from tests.support.serving import COMMAND, TWO_CORES
from tests.support.tiny_model import write_tiny_model

ROOT = Path(__file__).parents[1]
STEP_ENDS = "--- the step ends"


def script(replacements):
    page = (ROOT / "docs" / "rag.md").read_text()
    for old, new in replacements.items():
        page = page.replace(old, str(new))
    steps = (
        code if language == "sh" else f"{shlex.join([sys.executable, '-c', code])}\n"
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    )
    return f"echo {STEP_ENDS}\n".join(steps)


@pytest.mark.ci
@pytest.mark.ray
def test_the_page_goes_from_files_to_tenants_a_backup_and_another_model(tmp_path):
    (command := tmp_path / "bin" / "latefleet").parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    command.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        replacements = {
            "127.0.0.1:50051": f"127.0.0.1:{free.getsockname()[1]}",
            "colbert-ir/colbertv2.0": write_tiny_model(tmp_path / "first"),
            "answerdotai/answerai-colbert-small-v1": write_tiny_model(tmp_path / "second", dim=16),
        }
    paths = {"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    shell = subprocess.Popen(
        ["bash", "-ec", script(replacements)],
        cwd=tmp_path,
        env=TWO_CORES | os.environ | paths,
        stdout=(output := tmp_path / "output").open("w"),
        start_new_session=True,
    )
    try:
        assert shell.wait(600) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    _, _, passages, listed, _, _, searched, _ = output.read_text().split(STEP_ENDS)
    assert re.findall(r"^\[(.*?)\]", passages, re.MULTILINE) == ["acme/uploads.md", "acme/tolls.md"]
    assert "send that part again" in passages
    assert re.findall(r'"id": "(.*?)"', listed) == ["acme/uploads.md", "acme/water.md"]
    assert "acme/water.md" in searched
    assert json.loads((tmp_path / "globex.jsonl").read_text())["id"] == "globex/uploads.md"
    served, backup = (
        Searcher.open(tmp_path / name).status() for name in ("rag-index", "rag-backup")
    )
    assert (served.documents, served.dim, backup.documents, backup.dim) == (2, 16, 3, 32)
