"""Clients that are installed afresh, as their users would. `make test-client` runs these."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.latefleet.client.use_every_method import read_everything
from tests.support.fleet import Fleet
from tests.support.stand_ins import stand_ins
from tests.support.texts import write_texts

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "client" / "pyproject.toml").read_text())["project"]
OLDEST = [each.replace(">=", "==") for each in PROJECT["dependencies"]]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(write_texts(tmp_path_factory.mktemp("texts"))) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def target(fleet, tmp_path_factory):
    """A list whose first coordinator is dead."""
    with stand_ins(tmp_path_factory.mktemp("dead") / "calls", ["127.0.0.1"]) as ([dead], _):
        pass
    return f"{dead},{fleet.address}"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT / "client")
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("pins", [OLDEST, []], ids=["oldest", "newest"])
def test_the_wheel_is_small_and_answers_as_the_whole_package_does(
    wheel, pins, fleet, target, tmp_path
):
    python = tmp_path / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    run(*PIP, "--python", python, "install", wheel, *pins)
    installed = sorted(each.stem for each in tmp_path.glob("lib/*/site-packages/*.dist-info"))
    size = sum(each.lstat().st_size for each in (tmp_path / "lib").rglob("*"))
    print(f"{size / 1e6:.0f} MB:", *installed)
    assert size < 120e6
    assert any(each.startswith("protobuf-5.") for each in installed) == bool(pins)
    program = Path(__file__).with_name("use_every_method.py")
    answers = run(python, "-I", "-W", "error", program, target, cwd=tmp_path)
    assert json.loads(answers) == read_everything(fleet.client)
    for name in ("build", "Searcher"):
        command = [python, "-I", "-c", f"from latefleet import {name}"]
        refusal = subprocess.run(command, capture_output=True, text=True).stderr
        assert "latefleet-client has only the clients" in refusal


def test_a_node_client_made_from_the_protos_searches_and_reports_errors(fleet, target, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(ROOT / "examples" / "node", tmp_path / "examples" / "node")
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)
    query, only = "river caf\u00e9", {"n": {"lt": 9}}
    command = ["node", folder / "search.js", f"ipv4:{target}"]
    assert [*map(json.loads, run(*command, query, json.dumps(only)).splitlines())] == [
        {"id": hit.id, "score": hit.score, "text": hit.passage.text, "metadata": hit.metadata}
        for hit in fleet.client.search(query, 3, filter=only).hits
    ]
    refused = subprocess.run([*command, query, "{"], capture_output=True, text=True)
    assert refused.returncode == 1 and "INVALID_ARGUMENT" in refused.stderr
