"""Processes that answer in a coordinator's place, and cost little to start, freeze and kill."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from latefleet import Client, LatefleetError, Unavailable
from latefleet.v1 import indexing_pb2, indexing_pb2_grpc, retrieval_pb2, retrieval_pb2_grpc
from latefleet.wire.transport import abort, bind_server

ROOT = Path(__file__).parents[2]


class StandIn(
    retrieval_pb2_grpc.RetrievalServicer, indexing_pb2_grpc.IndexingServicer, grpc.ServerInterceptor
):
    """Each call's text, or first id, is a line of `log`, and says what is to happen."""

    def __init__(self, log, host="127.0.0.1", port=0, tls=None):
        self._log = log
        self.server, self.address = bind_server(host, port, ThreadPoolExecutor(16), self, tls)
        retrieval_pb2_grpc.add_RetrievalServicer_to_server(self, self.server)
        indexing_pb2_grpc.add_IndexingServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self.server)
        self.server.start()

    def intercept_service(self, continuation, details):
        return continuation(details)

    def Search(self, request, context):
        self._obey(request.query, context)
        return retrieval_pb2.SearchResponse(request_id=self.address)

    def Delete(self, request, context):
        self._obey(request.ids[0], context)
        return indexing_pb2.WriteResponse()

    def _obey(self, order, context):
        with open(self._log, "a") as log:
            print(order, file=log)
        match order.split():
            case ["die"]:
                os._exit(1)
            case ["refuse"]:
                abort(context, Unavailable("shard 1 is lost"))
            case ["sleep", seconds]:
                time.sleep(float(seconds))


@contextmanager
def stand_ins(log, hosts=("127.0.0.1", "127.0.0.1"), port=0):
    """Yields their addresses and their processes."""
    command = [sys.executable, "-m", __name__, log, str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, host], cwd=ROOT, **pipes) for host in hosts]
    try:
        yield [each.stdout.readline().strip() for each in processes], processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def search_through(fault, target, query="q", clients=8, after=20, **options):
    """Clients search until each has had `after` answers since `fault`. Returns their errors."""
    errors, warm, is_done = [], threading.Barrier(clients + 1, timeout=60), threading.Event()

    def search(client):
        try:
            client.search(query)
        except LatefleetError as error:
            errors.append(error)

    def keep_searching():
        with Client(target, **options) as client:
            for _ in range(10):
                search(client)
            warm.wait()
            while not is_done.is_set():
                search(client)
            for _ in range(after):
                search(client)

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(keep_searching) for _ in range(clients)]
        try:
            warm.wait()
            fault()
        finally:
            is_done.set()
    for each in running:
        each.result()
    return errors


if __name__ == "__main__":
    stand_in = StandIn(sys.argv[1], sys.argv[3], int(sys.argv[2]))
    print(stand_in.address, flush=True)
    sys.stdin.read()
