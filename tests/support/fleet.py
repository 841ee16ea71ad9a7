"""A coordinator and its shards on real gRPC ports, in this process and without Ray."""

import json
import threading
from dataclasses import dataclass, replace

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from coordinator.control import Endpoint, Routes
from coordinator.search.encoding import QueryEncoding
from coordinator.search.view import IndexView
from coordinator.server import CoordinatorServer, ServerOptions
from coordinator.telemetry.logs import Log
from latefleet import Client
from latefleet.index.reader import Index
from shard_worker.cache import ShardCache, report
from shard_worker.rpc.secret import Secret
from shard_worker.rpc.service import serve_shard


@dataclass
class Member:
    views: ShardCache
    server: grpc.Server
    endpoint: Endpoint

    @property
    def shard(self):
        return self.views.newest

    def hold(self):
        """Its searches wait until `release` is set. `entered` counts those that have begun."""
        search, self.entered, self.release = self.shard.search_batch, [], threading.Event()

        def held(*arguments):
            self.entered.append(arguments)
            self.release.wait(60)
            return search(*arguments)

        self.shard.search_batch = held


class Fleet:
    def __init__(self, location, shards=2, replicas=1, **options):
        self.location = location
        self.options = ServerOptions(("127.0.0.1", 0), **options)
        self.secret = Secret.make(tls=self.options.access.certificate is not None)
        self._started, self._lines, self.version = [], [], 0
        self.server = self.coordinator(self.options)
        self.lay_out(shards, replicas)
        self.address = self.server.address
        scheme = "https" if self.options.access.certificate else "http"
        self.url = f"{scheme}://{self.report.http_address}"
        self.client = Client(self.address)
        self.channel = grpc.insecure_channel(self.address)

    def coordinator(self, options):
        index = Index.open(self.location)
        view = IndexView.of(index, QueryEncoding(index.dim, index.encoder))
        return CoordinatorServer(view, self.secret, options, Log(hold=True))

    def start(self, shards, number, replica):
        views = ShardCache(Index.open(self.location), number, shards)
        server, address = serve_shard(views, "127.0.0.1", self.secret)
        status = replace(report(views), replica=replica)
        self._started.append(
            Member(views, server, Endpoint(f"m{len(self._started)}", address, status))
        )
        return self._started[-1]

    def lay_out(self, shards, replicas):
        self.members = [[self.start(shards, n, r) for r in range(replicas)] for n in range(shards)]
        return self.route()

    def route(self):
        self.version += 1
        endpoints = tuple(member.endpoint for each in self.members for member in each)
        self.routes = Routes(self.version, len(self.members), len(self.members[0]), endpoints)
        return self.sync(self.routes)

    def sync(self, routes=None, refusals=None):
        self.report = self.server.sync(routes, refusals or {})
        self._lines += self.report.logs
        return self.report

    def log(self):
        self.sync()
        return [json.loads(line) for line in self._lines]

    def healthy(self):
        check = health_pb2_grpc.HealthStub(self.channel).Check
        reply = check(health_pb2.HealthCheckRequest(), timeout=30)
        return reply.status == reply.SERVING

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for member in self._started:
            getattr(member, "release", threading.Event()).set()
        self.client.close()
        self.channel.close()
        self.server.drain()
        for member in self._started:
            member.server.stop(None).wait()
