"""Submits a build to a Ray cluster of two nodes and a head, into S3, and serves it from there.

    python -m tests.support.job_drill CORPUS MODEL QUERY

On the way the job is detached from and stopped, and a node is lost and two join. A second
build asks for a GPU where there is none, and a third for more nodes than there are.
Run it as the first process of new namespaces. Prints what it saw as JSON.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
from drill.lab import HEAD, JOBS_URL, RAY_ADDRESS, Lab

from latefleet.storage.locations import open_store
from tests.support.s3 import BUCKET, seaweed
from tests.support.waiting import eventually

INDEX = f"s3://{BUCKET}/index"


def drill(lab, corpus, model, query):
    open_store(f"s3://{BUCKET}/in").put(corpus.name, corpus)
    build = ["build", f"s3://{BUCKET}/in/{corpus.name}", "--index", INDEX, "--model", model]
    submit = [*build, "--submit", JOBS_URL]
    seen = {}

    def run(*arguments):
        process = subprocess.Popen(
            ["latefleet", *arguments], env=lab.environment, stderr=subprocess.PIPE, text=True
        )
        return process, process.stderr

    lab.start(workers=0, jobs=True)
    twice = [run(*submit) for _ in range(2)]
    for process, log in twice:
        assert any("waiting for Ray" in line for line in log)
        process.send_signal(signal.SIGINT)
        seen["detached"] = [log.read(), process.wait()]
    seen["demand_without_nodes"] = lab.demands()
    process, log = run(*submit, "--nbits=4")
    seen["another"] = [log.read(), process.wait()]
    [job] = lab.latefleet("jobs", "list", JOBS_URL)["jobs"]
    seen["states"] = [job["state"], lab.latefleet("jobs", "stop", JOBS_URL, job["job"])["state"]]

    on_gpu = ["build", corpus, "--index", lab.folder / "gpu", "--model", model, "--device", "cuda"]
    job = lab.latefleet(*on_gpu, "--submit", JOBS_URL, "--detach")["job"]
    eventually(lambda: "'GPU': 1.0" in lab.demands())
    seen["states"].append(lab.latefleet("jobs", "stop", JOBS_URL, job)["state"])

    lab.add_node()
    job = lab.latefleet(*submit, "--detach")["job"]
    lab.kill(lab.node_of(eventually(lambda: lab.named("BuildWorker.run"))[0].pid))
    lab.add_node()
    lab.add_node()
    with ThreadPoolExecutor() as pool:
        following, nodes = pool.submit(lab.latefleet, "jobs", "follow", JOBS_URL, job), set()
        while not wait([following], timeout=2).done:
            with suppress(psutil.NoSuchProcess, StopIteration):
                nodes.update(lab.node_of(worker.pid) for worker in lab.named("BuildWorker.run"))
    seen["report"], seen["worker_nodes"] = following.result(), len(nodes)

    plain = ["ray", "job", "submit", "--address", JOBS_URL, "--", "latefleet", *build]
    seen["again"] = subprocess.check_output(plain, env=lab.environment, text=True)
    slow = [*plain[:6], sys.executable, "-m", "tests.support.slow_build", lab.folder / "slow", "3"]
    with subprocess.Popen(slow, env=lab.environment, stdout=sys.stderr) as growing:
        eventually(lambda: len(list(lab.folder.glob("slow/nodes/*"))) == 2)
        eventually(lambda: "'CPU': 1.0" in lab.demands())
        lab.add_node()
    seen["grown"] = [growing.returncode, len(list(lab.folder.glob("slow/nodes/*")))]
    serve = ["serve", INDEX, "--shards", 2, "--ray-address", RAY_ADDRESS, "--detach"]
    address = lab.latefleet(*serve, "--listen", "127.0.0.1:0")["address"]
    seen["status"] = lab.latefleet("status", address)
    seen["shard_nodes"] = len({lab.node_of(shard["pid"]) for shard in seen["status"]["shards"]})
    seen["hits"] = lab.latefleet("search", address, query, "-k", 3)["hits"]
    return seen


if __name__ == "__main__":
    assert os.getpid() == 1
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        lab = Lab(Path(folder))
        with seaweed(Path(folder), HEAD) as variables:
            os.environ.update(variables)
            lab.environment |= variables
            try:
                print(json.dumps(drill(lab, Path(sys.argv[1]), *sys.argv[2:])))
            finally:
                lab.kill_all()
