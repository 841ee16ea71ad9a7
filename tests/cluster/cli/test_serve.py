"""The commands against a real cluster: Ray, two shards and a tiny model."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from latefleet import Client, Document, Unavailable
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.writer import write_index
from tests.support.serving import Serve, latefleet
from tests.support.tiny_model import write_tiny_model
from tests.support.topics import write_topics
from tests.support.waiting import eventually
from tests.support.web import call

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(sys.platform != "linux", reason="inspects processes as Linux shows them"),
]
TEXTS = {
    "bridge": "the toll on the river bridge",
    "upload": "upload part error",
    "search": "search the index",
    "water": "water in the river",
    "odd": "[bold]markup[/bold] \x1b[2J",
}
QUERY = "upload error"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    spec = resolve(str(write_tiny_model(folder / "model")))
    vectors = Encoder(spec).encode_documents(list(TEXTS.values()))
    documents = [Document(name, text, {"n": 2**63 - 1}) for name, text in TEXTS.items()]
    write_index(folder / "index", documents, vectors, encoder=spec.to_json())
    return folder


@pytest.fixture(scope="module")
def server(folder):
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "signal=none"]
    strace += ["-e", "trace=bind,connect,sendto,sendmmsg", "-o", str(folder / "network")]
    works = shutil.which("strace") and subprocess.run([*strace, "true"]).returncode == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    wrapper = strace if works else ()
    flags = ["--shards", "2", "--http", "127.0.0.1:0"]
    with Serve(folder / "index", *flags, wrapper=wrapper, listen=listen) as server:
        [server.url] = json.loads(server.process.stdout.readline())["http"]
        server.target, server.traced = listen, works
        yield server
        # A frozen worker cannot leave by itself.
        server.named("ray::ShardActor")[0].suspend()
        assert server.stop(signal.SIGINT) == 0
        assert not server.leftovers()


@pytest.fixture
def client(server):
    with Client(server.target) as client:
        yield client


def report(*arguments):
    finished = latefleet(*arguments, "--json")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def test_a_cluster_and_its_index_give_the_same_hits(server, folder):
    remote, local = (report("search", t, QUERY, "-k", 3) for t in (server.target, folder / "index"))
    assert [hit["id"] for hit in remote["hits"]] == [hit["id"] for hit in local["hits"]]
    assert remote["hits"][0] == {**local["hits"][0], "score": remote["hits"][0]["score"]}
    assert remote["hits"][0]["score"] == pytest.approx(local["hits"][0]["score"], abs=1e-3)
    assert (len(remote["hits"]), len(remote["trace"]["shards"])) == (3, 2)


def test_text_and_vectors_mix_in_a_batch_and_query_maxlen_is_per_request(client, folder):
    vectors = Encoder(resolve(str(folder / "model"))).encode_queries([QUERY], 40)[0]
    text, given, other = client.search_batch([QUERY, vectors, "river"], query_maxlen=40)
    assert [h.score for h in text.hits] == pytest.approx([h.score for h in given.hits], abs=1e-3)
    assert other.hits != text.hits
    assert (text.trace.query_tokens, client.search(QUERY).trace.query_tokens) == (40, 32)


def test_search_prints_text_as_text_and_a_stage_table(server):
    printed = latefleet("search", server.target, QUERY, "--trace").stdout
    assert "[bold]markup[/bold] \\x1b[2J" in printed
    for row in ("stage .* shard 1", "encode_query", "rescore ", "unaccounted", "vectors_rescored"):
        assert re.search(f"^{row}", printed, re.MULTILINE)


def test_help_and_a_remote_search_import_neither_torch_nor_ray(server):
    for arguments in (["--help"], ["serve", "--help"], ["search", server.target, QUERY]):
        finished = latefleet(*arguments, PYTHONPROFILEIMPORTTIME="1")
        imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
        assert finished.returncode == 0
        assert "typer" in imported
        assert not imported & {"torch", "ray", "numba", "zarr"}


def test_status_shows_shards_that_run_at_full_priority(server, folder):
    status = report("status", server.target)
    assert {**status, "shards": [], "replicas": 0} == report("status", folder / "index")
    assert sum(shard["documents"] for shard in status["shards"]) == len(TEXTS)
    workers = server.named("ray::ShardActor")
    assert {shard["pid"] for shard in status["shards"]} == {worker.pid for worker in workers}
    assert {worker.nice() for worker in workers} == {os.nice(0)}
    assert latefleet("status", server.target).stdout.count(" ready ") == 2


def test_eval_reports_relevance_recall_and_a_run(server, client, tmp_path):
    queries, qrels, run = (tmp_path / name for name in ("queries.tsv", "qrels.txt", "out.run"))
    queries.write_text(f"q1\t{QUERY}\nq2\triver\n")
    second = client.search(QUERY).hits[1].id
    qrels.write_text(f"q1 0 {second} 1\n")
    command = ["eval", server.target, "--queries", queries]
    judged = report(*command, "--qrels", qrels, "--run", run, "--truncate-queries")
    assert (judged["queries"], judged["RR@10"], judged["recall_vs_exhaustive@10"]) == (1, 0.5, None)
    assert judged["nDCG@10"] == pytest.approx(0.6309, abs=1e-4)
    assert 0 < judged["p50_ms"] <= judged["p95_ms"]
    assert run.read_text().splitlines()[1].startswith(f"q1 Q0 {second} 2 ")
    plain = report(*command)
    assert (plain["queries"], plain["recall_vs_exhaustive@10"], plain["RR@10"]) == (2, 1.0, None)


def test_a_mistake_ends_with_one_message_and_status_2(server, folder):
    index = folder / "index"
    for arguments, cause in [
        (["search", server.target, ""], "query is empty"),
        (["search", server.target, "a " * 500], "tokens"),
        (["search", index, QUERY, "-k", "0"], "k must be"),
        (["status", folder / "absent"], "absent"),
        (["serve", index, "--listen", server.target], "in use"),
        (["serve", index, "--detach"], "needs --ray-address"),
        (["scale", server.target], "shards, of replicas"),
        (["scale", server.target, "--shards", "1024", "--replicas", "64"], "no node has room"),
    ]:
        finished = latefleet(*arguments)
        assert (finished.returncode, finished.stdout) == (2, "")
        assert re.fullmatch(f"error: .*{cause}.*\n", finished.stderr)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_searches_by_reflection(server, client):
    def call(method, request):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), server.target, method]
        return json.loads(subprocess.check_output(command))

    reply = call("latefleet.v1.Retrieval/Search", {"query": QUERY, "k": 3})
    assert [hit["id"] for hit in reply["hits"]] == [hit.id for hit in client.search(QUERY, 3).hits]
    assert call("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}


def test_the_example_runs(server):
    example = Path(__file__).resolve().parents[3] / "examples" / "search.py"
    printed = subprocess.check_output([sys.executable, example, server.target, QUERY], text=True)
    assert "upload part error" in printed


def test_a_frozen_shard_is_named_and_replaced(client):
    before = client.search(QUERY).hits
    shard = psutil.Process(client.status().shards[1].pid)
    shard.suspend()
    eventually(lambda: shard.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
    with pytest.raises(Unavailable, match=r"^shard 1 .*no heartbeat"):
        client.search(QUERY, exhaustive=True, timeout=60)
    assert eventually(lambda: client.search(QUERY)).hits == before
    assert "no heartbeat" in client.status().shards[1].last_error
    shard.wait(60)


def test_a_dead_shard_is_named_and_restarted(client):
    before = client.search(QUERY).hits
    pid = client.status().shards[0].pid
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(Unavailable, match=r"^shard 0 "):
        client.search(QUERY)
    assert eventually(lambda: client.search(QUERY)).hits == before
    assert client.status().shards[0].pid != pid


def test_a_dead_coordinator_comes_back_on_its_port(server, client):
    before = client.search(QUERY).hits
    (coordinator,) = server.named("ray::CoordinatorActor")
    coordinator.kill()
    coordinator.wait(30)
    assert eventually(lambda: client.search(QUERY)).hits == before
    assert len(call(server.url, "/api/search?query=upload").json["topk"]) == len(TEXTS)


def is_loopback(host):
    address = ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_server_and_its_ray_listen_and_connect_on_loopback_only(server, folder):
    sockets = [entry for process in server.processes() for entry in process.net_connections()]
    assert sum(entry.status == psutil.CONN_LISTEN for entry in sockets) > 5
    hosts = {end.ip for entry in sockets for end in (entry.laddr, entry.raddr) if end}
    if server.traced:
        calls = (folder / "network").read_text()
        ever = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls)
        assert len(ever) > len(hosts)
        hosts.update(ever)
    assert [host for host in hosts if not is_loopback(host)] == []


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        ("gcs_server", signal.SIGTERM),
        ("raylet", signal.SIGINT),
        ("ray::ShardActor", signal.SIGTERM),
    ],
)
def test_a_signal_during_start_leaves_no_process_or_folder(folder, moment, number):
    with Serve(folder / "index") as server:
        eventually(lambda: server.named(moment))
        assert server.stop(number) == 0
        assert not server.leftovers()
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("moment", ["gcs_server", "ray::ShardActor"])
def test_a_killed_server_leaves_no_process_or_folder(folder, moment):
    with Serve(folder / "index") as server:
        eventually(lambda: server.named(moment))
        server.stop(signal.SIGKILL)
        eventually(lambda: not server.leftovers(), 30)


def test_a_killed_job_leaves_no_worker_nor_its_temporary_files(folder, monkeypatch):
    """`build` and `train` start Ray as this program does."""
    program = """
import tempfile, time, ray
from cluster.runtime.startup import connect
with connect():
    ray.get(ray.remote(lambda: tempfile.mkdtemp()).remote())
    print("written", flush=True)
    time.sleep(600)
"""
    monkeypatch.setattr("tests.support.serving.COMMAND", [sys.executable, "-c", program])
    with Serve(folder) as job:
        eventually(lambda: "written" in job.log())
        os.killpg(job.process.pid, signal.SIGKILL)
        eventually(lambda: not job.leftovers(), 30)


@pytest.mark.ci
def test_coordinators_share_a_layout_that_outlasts_a_restart_and_drain_on_sigterm(tmp_path):
    topics, token = write_topics(tmp_path / "index"), "0123456789abcdef"
    (tmp_path / "tokens").write_text(f"admin:{token}")
    (tmp_path / "token").write_text(f"{token}\n")
    flags = ["--coordinators", "2", "--tokens-file", tmp_path / "tokens", "--log-requests"]
    with Serve(topics.index, *flags) as server, ThreadPoolExecutor(1) as thread:
        first, second = json.loads(server.process.stdout.readline())["addresses"]
        assert "needs a token" in latefleet("scale", first, "--shards", 2).stderr
        report("scale", first, "--shards", 2, "--token-file", tmp_path / "token")
        with Client(second, token=token) as client:
            before = client.search(topics.query(3))
            assert len(before.trace.shards) == 2
            shard = psutil.Process(client.status().shards[0].pid)
            shard.suspend()
            running = thread.submit(client.search, topics.query(3))
            time.sleep(0.5)
            server.process.terminate()
            time.sleep(0.5)
            shard.resume()
            assert running.result().hits == before.hits
        assert server.process.wait(60) == 0
        events = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
        assert running.result().request_id in {event.get("request_id") for event in events}
        assert token not in server.log()
    with Serve(topics.index) as server, Client(server.address()) as client:
        assert client.search(topics.query(3)).hits == before.hits
        assert len(client.status().shards) == 2


def test_on_many_cores_several_processes_serve_the_one_address(tmp_path, monkeypatch):
    topics = write_topics(tmp_path / "index")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 8, "memory": 2**34}))
    with Serve(topics.index, "--http", "127.0.0.1:0", "--metrics", "127.0.0.1:0") as server:
        ready = json.loads(server.process.stdout.readline())
        [address], [url], [metrics] = ready["addresses"], ready["http"], ready["metrics"]

        def listeners(address):
            port = int(address.rpartition(":")[2])
            sockets = [s for s in psutil.net_connections("tcp") if s.pid]  # none while it dies
            return {s.pid for s in sockets if s.status == "LISTEN" and s.laddr.port == port}

        first = listeners(address)
        assert first == {each.pid for each in server.named("ray::CoordinatorActor")}
        assert len(first) == 2
        assert "the port is in use" in latefleet("serve", topics.index, "--listen", address).stderr
        os.kill(*listeners(metrics), signal.SIGKILL)
        eventually(lambda: listeners(address) - first, 60)
        report("scale", address, "--shards", 2)
        for _ in range(20):  # each on a new connection
            reply = call(url, "/v1/search", {"vectors": topics.query(3).tolist()})
            assert len(reply.json["trace"]["shards"]) == 2
        with urlopen(f"http://{metrics}/metrics") as page:
            counts = re.findall(r"^lir_requests_total.* (.+)$", page.read().decode(), re.MULTILINE)
        assert sum(map(float, counts)) == 20
        assert server.stop(signal.SIGTERM) == 0
        assert not server.leftovers()


def test_a_shard_that_cannot_load_ends_serve_naming_the_file(tmp_path):
    index = write_topics(tmp_path / "index").index
    damaged = next(path for path in index.rglob("residuals/c/**/*") if path.is_file())
    damaged.write_bytes(damaged.read_bytes()[::-1])
    with Serve(index) as server:
        assert server.process.wait(120) == 2
        assert re.fullmatch(r"loading .*\nerror: .*residuals.*\n", server.log())
        assert not server.leftovers()
