"""`build --submit` and `jobs`, against Ray's own Jobs server."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.main
from ray.job_submission import JobStatus

from cluster.build import submission
from cluster.build.submission import Jobs
from cluster.cli import app
from latefleet.api.errors import InvalidArgument

REPOSITORY = Path(__file__).parents[3]
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def test_a_job_gets_the_arguments_as_they_were_typed(monkeypatch, tmp_path):
    sent, build = [], typer.main.get_command(app).commands["build"]
    monkeypatch.setattr(
        sys.modules["cluster.cli.indexing.build"],
        "submit_build",
        lambda url, arguments, *_: sent.extend(arguments),
    )
    monkeypatch.chdir(tmp_path)
    typed = ["a b; $(c)*.csv", "s3://b/k", "--index", "i", "--title-column=", "--text-column=--x"]
    typed += ["--seed=0", "--pool=2", "--skip-bad-rows"]
    build.main([*typed, "--submit", "http://head:8265", "--detach"], standalone_mode=False)
    there = build.make_context("build", shlex.split(shlex.join(sent))).params
    places = {"corpus": [f"{tmp_path}/a b; $(c)*.csv", "s3://b/k"], "index": f"{tmp_path}/i"}
    assert there == build.make_context("build", typed).params | places


def test_a_url_that_holds_credentials_is_never_submitted(monkeypatch):
    build, url = typer.main.get_command(app).commands["build"], "s3://key:secret@b/k"
    monkeypatch.setattr(sys.modules["cluster.cli.indexing.build"], "submit_build", pytest.fail)
    for typed in ([url, "--index", "i"], ["a.csv", "--index", url]):
        with pytest.raises(InvalidArgument, match="go in the environment"):
            build.main([*typed, "--submit", "http://head:8265"], standalone_mode=False)


def test_a_report_that_the_stream_of_logs_leaves_out_is_fetched(monkeypatch):
    states, notes = iter([JobStatus.RUNNING, JobStatus.SUCCEEDED]), []

    async def tail_job_logs(name):
        yield "Committing\n"

    client = SimpleNamespace(
        tail_job_logs=tail_job_logs,
        get_job_info=lambda name: SimpleNamespace(status=next(states), message=""),
        get_job_logs=lambda name: 'Committing\n{"index": "i"}\n',
    )
    monkeypatch.setattr(submission, "jobs_client", lambda url, timeout: client)
    assert Jobs("http://127.0.0.1").follow("job", notes.append) == ({"index": "i"}, None)
    assert notes == ["Committing"]


def test_a_wrong_url_is_explained_and_no_variable_overrides_it():
    with pytest.raises(InvalidArgument, match="http://head:8265"):
        Jobs("head:6379")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = os.environ | {"RAY_ADDRESS": f"{url}/elsewhere", "RAY_AUTH_TOKEN": "any"}
        command = [
            sys.executable,
            "-c",
            "from cluster.cli import main; main()",
            "jobs",
            "list",
            url,
        ]
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 2
    assert f"address: {url}); check the URL" in result.stderr


def run_drill(corpus, model, query):
    if not shutil.which("weed") or subprocess.run([*ISOLATE, "ip", "link"]).returncode:
        pytest.skip("needs SeaweedFS, network namespaces and ip")
    drill = [*ISOLATE, sys.executable, "-m", "tests.support.job_drill", corpus, model, query]
    variables = os.environ | {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / 'scripts'}"}
    finished = subprocess.run(drill, env=variables, capture_output=True, text=True, timeout=1800)
    assert finished.returncode == 0, finished.stderr
    print(finished.stderr, finished.stdout)
    seen = json.loads(finished.stdout)
    assert "detached, and the build goes on" in seen["detached"][0]
    assert "jobs stop" in seen["another"][0]
    assert (seen["detached"][1], seen["another"][1]) == (130, 2)
    assert seen["states"] == ["running", "stopped", "stopped"]
    assert "'CPU': 1.0" in seen["demand_without_nodes"]
    assert seen["grown"] == [0, 3]
    assert seen["report"]["resumed"]
    assert "is up to date" in seen["again"]
    assert seen["shard_nodes"] == 2
    assert seen["status"]["documents"] == seen["report"]["documents"]
    return seen


@pytest.mark.ray
@pytest.mark.ci
def test_a_job_builds_into_s3_and_shards_serve_from_there(texts, model):
    seen = run_drill(texts, model, "river bridge")
    assert (seen["report"]["documents"], len(seen["hits"])) == (23, 3)


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.model
def test_a_job_builds_cranfield(shared):
    corpus = shared / "data" / "cranfield" / "corpus.jsonl"
    query = "experimental investigation of the aerodynamics of a wing in a slipstream"
    seen = run_drill(corpus, "colbert-ir/colbertv2.0", query)
    assert seen["worker_nodes"] == 2
    assert (seen["report"]["documents"], seen["hits"][0]["id"]) == (1400, "1")
